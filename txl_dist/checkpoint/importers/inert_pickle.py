"""Reads pickles and `torch.save` files without running anything that they name.

`torch.load(weights_only=True)` cannot read the original code's checkpoints, which are whole
pickled modules. Here nothing is ever imported: a tensor is rebuilt from its bytes, an object of
an expected package becomes a bag of attributes, and any other name is refused.
"""

import io
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from txl_dist.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# What the three code bases leave in their files.
_EXPECTED = re.compile(
    r"(mem_transformer|utils|data_utils|vocabulary|proj_adaptive_softmax|data_parallel|numpy"
    r"|log_uniform_sampler|transformers|pytorch_transformers|pytorch_pretrained_bert|apex"
    r"|torch\.nn|torch\.optim)\..+|torch\.(device|Size|b?float\d+)|argparse\.Namespace"
    r"|collections\.(Counter|defaultdict)|_codecs\.encode|copy_?reg\._reconstructor"
    r"|(builtins|__builtin__)\.(set|frozenset|object|dict|list|int|slice)"
)


class Bag:
    """Stands in for an object, and keeps only its attributes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@dataclass
class _Storage:
    dtype: torch.dtype
    data: Tensor | None = None

    def fill(self, content: bytes) -> None:
        empty = torch.empty(0, dtype=self.dtype)
        self.data = torch.frombuffer(bytearray(content), dtype=self.dtype) if content else empty


@dataclass
class StoredTensor:
    """A view of a storage, whose bytes may come later in the file."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def load(self) -> Tensor:
        data = self.storage.data
        if data is None or torch.Size(self.shape).numel() > data.numel():
            raise ValueError("a tensor is larger than its data")
        return data.as_strided(self.shape, self.strides, self.offset)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full == "collections.OrderedDict":
            return OrderedDict
        if full in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *arguments: StoredTensor(*arguments[:4])
        if full.startswith("torch._utils._rebuild_parameter"):
            return lambda tensor, *rest: tensor
        if full == "torch.nn.parameter.Parameter":  # as torch 0.4 wrote them
            return lambda tensor, *rest: tensor
        if storage := re.fullmatch(r"torch(?:\.cuda)?\.(\w+)Storage", full):
            return _DTYPES[storage[1]]
        if _EXPECTED.fullmatch(full):
            return type("Bag", (Bag,), {})  # a new class, since a pickle can set its attributes
        raise pickle.UnpicklingError(f"it would run {full}, which no checkpoint needs")

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # a class, with its source code beside it
            return reference[1]
        _, dtype, key, _, _, *view = reference
        if any(view):
            raise pickle.UnpicklingError("it holds storage views, from before torch 0.4")
        return self._storages.setdefault(key, _Storage(dtype))


def read_pickle(path: Path) -> Any:
    """The file's content, made of plain values, `Bag`s and `StoredTensor`s."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\3\4"
        file.seek(0)
        try:
            return _read_zip(file) if is_zip else _read_stream(file)
        except Exception as error:  # unpickling can raise anything
            reason = str(error) or type(error).__name__
            raise UserError(f"{path} cannot be read safely: {reason}.") from None


def _read_zip(file: IO[bytes]) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 20 * file.seek(0, 2) + 2**20:
            raise ValueError("it expands far more than weights do")
        root = archive.namelist()[0].partition("/")[0]
        content = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), storages).load()
        for key, storage in storages.items():
            storage.fill(archive.read(f"{root}/data/{key}"))
    return content


def _read_stream(file: IO[bytes]) -> Any:
    """A plain pickle, or torch's older format: five pickles, then each storage's bytes."""
    storages: dict[str, _Storage] = {}
    first = _Unpickler(file, storages).load()
    if first != _LEGACY_MAGIC:
        return first
    _, _, content, keys = (_Unpickler(file, storages).load() for _ in range(4))
    for storage in map(storages.__getitem__, keys):
        size = struct.unpack("<q", file.read(8))[0] * storage.dtype.itemsize
        if len(data := file.read(size)) != size:
            raise EOFError("it is cut short")
        storage.fill(data)
    return content
