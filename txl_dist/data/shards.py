"""A shard: a WebDataset tar whose samples are consecutive chunks of one token stream.

A sample has `tokens.npy`, and `starts.npy` with the places in it where a document begins.
"""

import io
import mmap
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txl_dist.errors import DamagedError


class Chunk(NamedTuple):
    """Consecutive tokens, and the places in them where a document begins."""

    tokens: np.ndarray
    starts: np.ndarray


def token_dtype(vocab_size: int) -> np.dtype:
    return np.min_scalar_type(max(vocab_size - 1, 0))


def write_shard(path: Path, chunks: list[Chunk], first_key: int) -> None:
    import webdataset  # here, since it imports torch

    # Given a name, WebDataset would read it as a URL. mtime=0 makes the bytes reproducible.
    with path.open("wb") as file, webdataset.TarWriter(file, mtime=0) as tar:
        for key, chunk in enumerate(chunks, first_key):
            sample = {"tokens.npy": chunk.tokens, "starts.npy": chunk.starts}
            tar.write({"__key__": f"{key:08d}", **sample})


def map_shard(path: Path) -> list[Chunk]:
    """The shard's chunks as views of the file: only the pages that are read get loaded."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            arrays = {member.name: _map_array(mapped, member.offset_data) for member in tar}
        keys = sorted({name.partition(".")[0] for name in arrays})
        return [Chunk(arrays[f"{key}.tokens.npy"], arrays[f"{key}.starts.npy"]) for key in keys]
    except (tarfile.TarError, ValueError, KeyError) as error:
        raise DamagedError(f"{path} is not a shard of tokens: {error}.") from None


def _map_array(mapped: mmap.mmap, offset: int) -> np.ndarray:
    header = io.BytesIO(mapped[offset : offset + 512])
    np.lib.format.read_magic(header)
    (length,), _, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(mapped, dtype, length, offset + header.tell())
