"""Evaluation without memory, as the paper does for its vanilla baseline."""

from collections.abc import Iterator

import torch
from torch import Tensor

from txl_dist.inference.streams.base import CHUNK, Stream


class SlidingStream(Stream):
    """The vanilla Transformer's evaluation: each token gets a window of its own, with no memory."""

    def _forget(self) -> None:
        self._tokens = torch.zeros(self.lanes, self.tgt_len - 1, dtype=torch.long)
        self._starts, self._is_new = self._tokens.bool(), True

    def _chunks(self, length: int) -> Iterator[slice]:
        size = max(4 * CHUNK // (self.lanes * self.tgt_len), 1)
        return (slice(start, start + size) for start in range(0, length, size))

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        count = tokens.size(1)
        tokens, starts = torch.cat([self._tokens, tokens], 1), torch.cat([self._starts, starts], 1)
        starts[:, self.tgt_len - 1] |= self._is_new  # hides the padding before the text
        self._tokens, self._starts, self._is_new = tokens[:, count:], starts[:, count:], False
        tokens, starts = (x.unfold(1, self.tgt_len, 1).flatten(0, 1) for x in (tokens, starts))
        nothing = self.model.empty_memory(len(tokens), 0, 0)
        h, _, _ = self.model.encode(tokens, nothing, starts, clamp_len=self.settings.clamp_len)
        return h[:, -1].unflatten(0, (self.lanes, count))
