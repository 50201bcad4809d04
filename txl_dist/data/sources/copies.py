"""Local copies of sources that cannot be read in place: files at URLs, and pipes."""

import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from txl_dist import console
from txl_dist.data import connections
from txl_dist.data.download import copy_to
from txl_dist.data.sources.paths import find_files, is_hidden
from txl_dist.errors import RunError, UserError
from txl_dist.urls import hide, is_http, is_url, public_url


class LocalCopies:
    """Makes the copies in `folder`. `names` has what each is a copy of."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.names: dict[Path, str] = {}
        self._downloaded: dict[str, Path] = {}

    def find_files(self, source: str) -> list[Path]:
        """The files of a path or a URL. In an object store, a URL may be a folder or a glob."""
        if not is_url(source):
            return find_files([source])
        hide(source)
        connections.check_unambiguous(source)
        urls = [source] if is_http(source) else _files_in_store(source)
        return list(map(self._download, urls))

    def rereadable(self, path: Path) -> Path:
        """The file itself, or a copy of a pipe, which can be read only once."""
        if path.is_file():
            return path
        copy = self._new_path(str(path), path.name)
        with path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        return copy

    def _download(self, url: str) -> Path:
        name = public_url(url)
        if url in self._downloaded:
            return self._downloaded[url]
        path = self._downloaded[url] = self._new_path(
            name, PurePosixPath(unquote(urlsplit(name).path)).name
        )
        with console.progress(f"fetching {name}", 0) as bar:
            copy_to(url, path, on_bytes=lambda total: bar.advance(total - bar.done))
        return path

    def _new_path(self, original: str, file_name: str) -> Path:
        ending = re.sub(r"[^\w.]", "_", file_name[-99:], flags=re.ASCII)  # it tells the format
        path = Path(tempfile.mkdtemp(dir=self._folder), f"copy-{ending}")
        self.names[path] = original
        return path


def _files_in_store(url: str) -> list[str]:
    """By name, and without hidden ones."""
    try:
        with connections.object_store(url) as (store, path):
            if store.isfile(path):
                return [url]
            is_glob = any(mark in path for mark in "*[")
            matches = store.glob(path) if is_glob else [path]
            found = [
                file
                for match in sorted(matches)
                for file in sorted(store.find(match))
                if not (
                    file.endswith("/") or is_hidden(PurePosixPath(file).relative_to(match).parts)
                )
            ]
            if not found:
                raise UserError(f"There is no file at {url}.")
            # What comes before the path, such as a login, stays as the user gave it.
            before = url[: url.rfind(path.lstrip("/"))]
            return [before + file.lstrip("/") for file in dict.fromkeys(found)]
    except OSError as error:
        raise RunError(f"{url} could not be listed: {error}.") from None
