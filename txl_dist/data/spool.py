"""Token ids in a temporary file, so that no text has to fit in memory."""

import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from txl_dist.data.corpus import ArrayTokens
from txl_dist.data.shards import Chunk


class Spool:
    def __init__(self, dtype: np.dtype, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._dtype = dtype
        self._starts = array("q")
        self.length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def start_document(self) -> None:
        if not self._starts or self._starts[-1] < self.length:
            self._starts.append(self.length)

    def append(self, ids: np.ndarray) -> None:
        self._file.write(ids.astype(self._dtype).tobytes())
        self.length += len(ids)

    def read(self, start: int, stop: int) -> Chunk:
        self._file.seek(start * self._dtype.itemsize)
        tokens = np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)
        starts = np.frombuffer(self._starts, np.int64)
        first, last = starts.searchsorted([start, stop])
        return Chunk(tokens, starts[first:last] - start)

    def mapped(self) -> ArrayTokens:
        """Everything written so far. It stays readable after the spool closes."""
        self._file.flush()
        if self.length == 0:
            return ArrayTokens(np.empty(0, self._dtype))
        return ArrayTokens(np.memmap(self._file, self._dtype, "r"), np.array(self._starts))


class Stretch(NamedTuple):
    """The part of a spool that becomes one split."""

    spool: Spool
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def chunks(self, size: int) -> Iterator[Chunk]:
        for start in range(self.start, self.stop, size):
            yield self.spool.read(start, min(start + size, self.stop))
