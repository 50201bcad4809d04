"""Finds the documents in what a user names, and reads them in blocks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from txl_dist.errors import UserError

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Document:
    """Its blocks must be read before the next document is asked for."""

    name: str
    blocks: Iterable[bytes]
    encoding: str | None = None


def find_files(sources: Sequence[str | Path]) -> list[Path]:
    for source in sources:
        if not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on an overlong name)
            raise UserError(f"There is no file {source}.")
    return [Path(source) for source in sources]


def read_documents(paths: Iterable[Path], encoding: str | None = None) -> Iterator[Document]:
    for path in paths:
        with path.open("rb") as file:
            yield Document(str(path), iter(partial(file.read, BLOCK_BYTES), b""), encoding)
