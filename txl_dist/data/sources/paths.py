"""Finds the files in what a user names: files, folders and globs."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from txl_dist.errors import UserError


def find_files(sources: Sequence[str | Path]) -> list[Path]:
    """The files, in the order given; within a folder or a glob, by name and without hidden ones."""
    found: list[Path] = []
    for source in map(os.path.expanduser, map(str, sources)):
        is_name = os.path.exists(source)  # noqa: PTH110 (Path.exists raises on an overlong name)
        matches = [source] if is_name else sorted(glob.glob(source, recursive=True))  # noqa: PTH207
        # With ** a glob matches both a folder and the files in it.
        paths = dict.fromkeys(path for match in matches for path in _files_under(Path(match)))
        if not paths:
            raise UserError(f"There is no file {'in ' * is_name}{source}.")
        found += paths
    return found


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.resolve() in above:  # a link that leads back up
        return []
    visible = (child for child in sorted(path.iterdir()) if not is_hidden([child.name]))
    found = (_files_under(child, (*above, path.resolve())) for child in visible)
    return [file for files in found for file in files if file.is_file()]


def is_hidden(parts: Sequence[str]) -> bool:
    return any(part == "__MACOSX" or (part[0] == "." and part != "..") for part in parts)
