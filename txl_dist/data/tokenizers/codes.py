"""Tokenizers for what is not text. Their sources give them the ids ready made, as bytes."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from txl_dist.data.sources.arrays import ID_DTYPE
from txl_dist.data.tokenizers.base import Tokenizer
from txl_dist.errors import UserError


class IdsTokenizer(Tokenizer):
    """Any integers below `size`, such as a codec's tokens or an image's pixels."""

    kind = "ids"
    metric = "bits_per_token"
    content = "ids"
    dtype: ClassVar[np.dtype] = ID_DTYPE
    blank = 0  # what generation starts from without a prompt

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def encode(self, piece: str | bytes) -> np.ndarray:
        if piece:
            raise UserError(f"This model reads {self.content}, not text. Give ids, or a Path.")
        return super().encode(piece)

    def encode_bytes(self, piece: bytes) -> np.ndarray:
        ids = np.frombuffer(piece, self.dtype)
        if ids.max(initial=0) >= self.size:
            raise UserError(f"The id {ids.max():,} is beyond the vocabulary of {self.size:,}.")
        return ids

    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        return b"%d" % token if previous is None else b" %d" % token

    def settings(self) -> dict[str, Any]:
        return {"size": self.size}

    def pieces(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        return filter(None, blocks)

    @cached_property
    def line_end(self) -> np.ndarray:
        return np.array([self.blank])


class MulawTokenizer(IdsTokenizer):
    """Sound at `sample_rate`: each sample is one of 256 levels, spaced by the mu-law."""

    kind = "mulaw"
    metric = "bpc"
    content = "sound"
    dtype = np.dtype(np.uint8)
    blank = 128

    def __init__(self, sample_rate: int) -> None:
        super().__init__(256)
        self.sample_rate = sample_rate

    def settings(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate}
