"""A corpus on a web server or in an object store, read through a node's bounded cache."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from txl_dist import files
from txl_dist.cluster.progress import PROGRESS
from txl_dist.data.corpus import CORPUS, Corpus
from txl_dist.data.download import Checksum, download, fetch, partial_download
from txl_dist.data.shards import Chunk
from txl_dist.errors import DamagedError, TxlError, UserError
from txl_dist.urls import is_http


class RemoteCorpus(Corpus):
    """A corpus at a URL. Files are cached by checksum, and the least recently read are evicted."""

    def __init__(self, url: str, cache: Path, cache_bytes: float) -> None:
        super().__init__(url)
        self._cache = cache
        self._cache_bytes = cache_bytes
        cache.mkdir(parents=True, exist_ok=True)
        self._asked: set[str] = set()
        self._wanted: SimpleQueue[str] = SimpleQueue()
        threading.Thread(target=self._fetch_ahead, daemon=True, name="shards").start()

    def expect_readers(self, lanes: int) -> None:
        shards = self.manifest["splits"]["train"]["shards"]
        # Each lane holds the shard that it reads, and the next.
        needed = min(2 * lanes, len(shards)) * self.manifest["files"][shards[0]]["bytes"]
        if needed > self._cache_bytes:
            raise UserError(
                f"This node's {lanes} lanes need {needed / 2**30:.3g} GiB of shards at a time. "
                "Raise data.cache_gib to that or more."
            )

    def shard(self, name: str) -> list[Chunk]:
        with suppress(FileNotFoundError):
            os.utime(self._path(name))
        if name not in self._open or not self._path(name).exists():
            # An open file keeps its disk space, so let go of those that the cache has dropped.
            with self._lock:
                for gone in [other for other in self._open if not self._path(other).exists()]:
                    del self._open[gone]
        self._asked.discard(name)
        return super().shard(name)

    def check_sizes(self, split: str, share: slice = slice(None)) -> None:
        """Asks the server for nothing: a missing shard is reported when it is needed."""

    def will_need(self, name: str) -> None:
        if name not in self._asked and not self._path(name).exists():
            self._asked.add(name)
            self._wanted.put(name)

    def _find(self, location: str | Path) -> tuple[str, dict[str, Any]]:
        url = str(location)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, files.MANIFEST).write_bytes(fetch(_address(url, files.MANIFEST)))
            try:
                manifest = CORPUS.read(Path(scratch))
            except UserError as error:
                raise UserError(str(error).replace(scratch, url.rstrip("/"))) from None
        if not all(re.fullmatch("[0-9a-f]{64}", s["sha256"]) for s in manifest["files"].values()):
            raise DamagedError(f"The manifest at {url} is damaged.")
        return url, manifest

    def _after_read(self, name: str) -> None:
        """Nothing changes a file of the cache."""

    def _verified_file(self, name: str) -> Path:
        digest = self.manifest["files"][name]
        path = self._path(name)
        with _download_lock(path):
            if not path.exists():
                self._make_room(path, digest["bytes"])
            checksum = Checksum("sha256", digest["sha256"])
            url = _address(self.location, name)
            try:
                if not download(url, path, checksum, digest["bytes"], lambda _: PROGRESS.mark()):
                    path.unlink()
                    raise DamagedError(f"{url} does not match the manifest.")
            finally:
                path.with_suffix(".claim").unlink(missing_ok=True)
            os.utime(path)
        return path

    def _make_room(self, path: Path, size: int) -> None:
        """A sparse file claims the space, so that downloads under way count too."""
        with FileLock(self._cache / "eviction.lock"):
            with path.with_suffix(".claim").open("wb") as claim:
                claim.truncate(size)
            entries = []
            # Claims first: a download that ends meanwhile then counts twice, and is not missed.
            for other in chain(self._cache.glob("*.claim"), self._cache.glob("*.shard")):
                with suppress(FileNotFoundError):
                    entries.append((other.stat().st_mtime_ns, other.stat().st_size, other))
            excess = sum(entry[1] for entry in entries) - self._cache_bytes
            for _, freed, other in sorted(entries):
                if excess > 0 and other.stem != path.stem:
                    other.unlink(missing_ok=True)
                    excess -= freed

    def _fetch_ahead(self) -> None:
        while True:
            with suppress(TxlError, OSError):  # the read that needs it will try again, and say so
                self._verified_file(self._wanted.get())

    def _path(self, name: str) -> Path:
        return self._cache / f"{self.manifest['files'][name]['sha256']}.shard"


@contextmanager
def _download_lock(path: Path) -> Iterator[None]:
    """Waits for any other rank that is downloading the file. Its progress counts for this one."""
    lock = FileLock(path.with_suffix(".lock"))
    size = 0
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=0.5)
        with suppress(FileNotFoundError):
            if (now := partial_download(path).stat().st_size) != size:
                size = now
                PROGRESS.mark()
    try:
        yield
    finally:
        lock.release()


def _address(url: str, name: str) -> str:
    folder, mark, query = url.partition("?")  # such as an access token, for every file
    return f"{folder.rstrip('/')}/{quote(name) if is_http(url) else name}{mark}{query}"
