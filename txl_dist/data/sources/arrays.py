"""Reads token ids: `.npy` arrays, and files that are nothing but integers of one type."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from txl_dist.errors import UserError

ID_DTYPE = np.dtype("<u4")
MOST_IDS = 1 << 24
IDS_AT_ONCE = 1 << 18
NPY_MARK = b"\x93NUMPY"
# llm.c's files begin with one of these numbers, in a header of 1,024 bytes.
LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}
LLM_C_HEADER = 1024


def rows_of(path: Path, name: str) -> Iterator[Iterator[bytes]]:
    """Each document's ids. A vector is one document; otherwise each row is, flattened."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header can raise nearly anything
        raise UserError(f"{name} is damaged, or is no array of integers: {error}") from None
    if array.dtype.kind not in "iub" or not array.ndim or not array.size:
        raise UserError(
            f"{name} must hold integers, but it is {array.dtype} of shape {list(array.shape)}."
        )
    return (_blocks(row.reshape(-1), name) for row in np.atleast_2d(array))


def headerless_ids(path: Path, name: str, dtype: str) -> Iterator[bytes]:
    """One document of little-endian integers, as nanoGPT and Dolma write it."""
    mark, _version, count = [*np.fromfile(path, "<u4", 3).tolist(), 0, 0, 0][:3]
    declared = LLM_C_TYPES.get(mark)
    offset = LLM_C_HEADER if declared else 0
    kind = np.dtype(declared or dtype).newbyteorder("<")
    size = path.stat().st_size - offset
    if size <= 0 or size % kind.itemsize or (declared and size != count * kind.itemsize):
        raise UserError(f"{name} is cut short, or is not {kind.name}: it has {size:,} bytes.")
    ids = np.memmap(path, kind, "r", offset)
    start = ids[:IDS_AT_ONCE]
    # A wider id's upper half is 0 or, in a large vocabulary, a small number.
    if len(start) > 99 and start[1::2].max() < min(4, start[::2].max() / 8):
        raise UserError(
            f"Every other id in {name} is 0, or nearly, so its integers are wider than --dtype "
            f"{kind.name}. Give uint32 for 32 bits, or save 64-bit ids with np.save."
        )
    return _blocks(ids, name, f" Is it really --dtype {kind.name}?")


def _blocks(row: np.ndarray, name: str, advice: str = "") -> Iterator[bytes]:
    for start in range(0, len(row), IDS_AT_ONCE):
        ids = row[start : start + IDS_AT_ONCE]
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < MOST_IDS:
                raise UserError(
                    f"{name} holds {extreme:,}. Ids go from 0 to {MOST_IDS - 1:,}.{advice}"
                )
        yield ids.astype(ID_DTYPE).tobytes()
