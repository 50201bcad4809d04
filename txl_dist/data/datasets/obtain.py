"""Gets a dataset's files onto the disk, and tells whether they are the canonical ones."""

import hashlib
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from txl_dist import console, files
from txl_dist.console import log
from txl_dist.data.datasets.catalog import Dataset, Download, Part
from txl_dist.data.download import download
from txl_dist.data.sources.archives import ExpansionLimit, members
from txl_dist.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


class Copy(NamedTuple):
    """A dataset's files on disk, and how they differ from the canonical ones."""

    files: dict[str, list[Path]]  # by role
    flaws: list[str]  # how it differs from the canonical dataset


def download_dataset(dataset: Dataset, folder: Path, mirror: str | None) -> list[Path]:
    return [_download(source, folder, mirror) for source in dataset.downloads]


def _download(source: Download, folder: Path, mirror: str | None) -> Path:
    name = source.url.rpartition("/")[2]
    url = f"{mirror.rstrip('/')}/{name}" if mirror else source.url
    log.info(f"Fetching {url} into {folder}")
    with console.progress(name, source.most_bytes // 2) as bar:
        # An archive may be packed differently: what decides is the files within.
        download(url, folder / name, *source[1:], lambda total: bar.advance(total - bar.done))
    return folder / name


def find_copy(dataset: Dataset, sources: list[Path], scratch: Path) -> Copy:
    """Finds a dataset's files in archives, folders or files. Archives are unpacked in `scratch`."""
    wanted = {name: name for part in dataset.parts.values() for name in part.files}
    wanted |= {part.alias: part.files[0] for part in dataset.parts.values() if part.alias}
    candidates = [path for source in sources for path in _candidates(source, dataset)]
    found: dict[str, Path] = {}
    for path in candidates:
        if path.name in wanted:
            found.setdefault(wanted[path.name], path)
    for archive in (path for path in candidates if path.name.endswith(ARCHIVE_SUFFIXES)):
        missing = {name for name in wanted if wanted[name] not in found}
        for path in unpack(archive, missing, scratch) if missing else ():
            found.setdefault(wanted[path.name], path)
    is_plain_file = sources[0].is_file() and not sources[0].name.endswith(ARCHIVE_SUFFIXES)
    if len(wanted) == 1 and not found and is_plain_file:  # the text, under another name
        found = dict.fromkeys(wanted, sources[0])

    copy = Copy({}, [])
    for role, part in dataset.parts.items():
        copy.files[role] = paths = [found[name] for name in part.files if name in found]
        if not paths:
            where = ", ".join(map(str, sources))
            raise UserError(f"There is no {part.files[0]} in {where}. Add it with another --from.")
        if len(paths) < len(part.files):
            copy.flaws.append(f"it has {len(paths)} of the {len(part.files)} {role} files")
        elif not _is_canonical(paths, part):
            copy.flaws.append(f"{paths[0].name if len(paths) == 1 else role} has another checksum")
    return copy


def _candidates(source: Path, dataset: Dataset) -> list[Path]:
    if not source.exists():
        raise UserError(f"There is no file or folder {source}.")
    if (source / dataset.getdata_folder).is_dir():
        source /= dataset.getdata_folder
    if not source.is_dir():
        return [source]
    return sorted(filter(Path.is_file, source.rglob("*")), key=lambda p: (len(p.parts), p))


def _is_canonical(paths: list[Path], part: Part) -> bool:
    algorithm, expected = part.checksum
    joined = "".join(files.digest(path, algorithm) for path in paths)
    return expected == (
        joined if len(paths) == 1 else hashlib.new(algorithm, joined.encode()).hexdigest()
    )


def unpack(archive: Path, names: Container[str], folder: Path) -> list[Path]:
    """Writes the members with these last names. A member's own path is never used."""
    limit = ExpansionLimit(archive)
    written = []
    log.info(f"Unpacking {archive}")
    for member, stream in members(archive, limit):
        if member.name in names and folder / member.name not in written:
            limit.copy(stream, folder / member.name)
            written.append(folder / member.name)
    return written
