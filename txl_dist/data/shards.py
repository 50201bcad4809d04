"""A shard: a WebDataset tar whose samples are consecutive chunks of one token stream.

A sample has `tokens.npy`, and `starts.npy` with the places in it where a document begins.
In a corpus with prompts it also has `counted.npy`, which is false for their tokens.
"""

import io
import os
import tarfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_dist.errors import DamagedError


class _OpenFile:
    """A file that is read, not mapped: a map of one that is then cut short kills the process."""

    def __init__(self, path: Path, after_read: Callable[[], object]) -> None:
        self._path = path
        self._after_read = after_read
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        self._after_read()
        if len(data) < size:
            raise DamagedError(f"{self._path} has changed: it was cut short while in use.")
        return data


class StoredArray:
    """A `.npy` vector within a file. A slice reads that part."""

    def __init__(self, file: _OpenFile, offset: int) -> None:
        header = io.BytesIO(file.read(offset, 512))  # a tar is padded to blocks of this size
        np.lib.format.read_magic(header)
        (self._length,), _, self._dtype = np.lib.format.read_array_header_1_0(header)
        self._file = file
        self._offset = offset + header.tell()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self._length)
        width = self._dtype.itemsize
        data = self._file.read(self._offset + start * width, (stop - start) * width)
        return np.frombuffer(data, self._dtype)


class Chunk(NamedTuple):
    """Consecutive tokens, and the places in them where a document begins."""

    tokens: Any  # a numpy array or a `StoredArray`
    starts: np.ndarray
    counted: Any = None  # for each token, whether it is outside the prompts, if there are any


def token_dtype(vocab_size: int) -> np.dtype:
    return np.min_scalar_type(max(vocab_size - 1, 0))


def write_shard(path: Path, chunks: list[Chunk], first_key: int) -> None:
    import webdataset  # here, since it imports torch

    # Given a name, WebDataset would read it as a URL. mtime=0 makes the bytes reproducible.
    with path.open("wb") as file, webdataset.TarWriter(file, mtime=0) as tar:
        for key, chunk in enumerate(chunks, first_key):
            sample = {"tokens.npy": chunk.tokens, "starts.npy": chunk.starts}
            sample |= {} if chunk.counted is None else {"counted.npy": chunk.counted}
            tar.write({"__key__": f"{key:08d}", **sample})


def open_shard(path: Path, after_read: Callable[[], object]) -> list[Chunk]:
    """The shard's chunks, whose tokens stay on disk. `after_read` can refuse what was read."""
    file = _OpenFile(path, after_read)
    try:
        with path.open("rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            arrays = {member.name: StoredArray(file, member.offset_data) for member in tar}
        keys = sorted({name.partition(".")[0] for name in arrays})
        return [
            Chunk(
                arrays[f"{key}.tokens.npy"],
                arrays[f"{key}.starts.npy"][:],
                arrays.get(f"{key}.counted.npy"),
            )
            for key in keys
        ]
    except (tarfile.TarError, ValueError, KeyError) as error:
        raise DamagedError(f"{path} is not a shard of tokens: {error}.") from None
