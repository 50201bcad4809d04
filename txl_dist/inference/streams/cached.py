"""Reads text with frozen weights, keeping keys, values and projected positions.

The training pass projects its whole memory again for every segment. With frozen weights that
work never changes, so here each row is projected once. `tgt_len`, `mem_len` and `same_length`
then only decide each token's first visible key, and text can be fed in chunks of any size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.model import TransformerXL
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.ops import to_device


@torch.inference_mode()
def positions_for(model: TransformerXL, window: int, clamp_len: int | None) -> list[Tensor]:
    """Each layer's `r`, for queries that see at most `window` keys."""
    assert not model.training, "cached keys are valid only without dropout"
    like = next(model.parameters())
    distances = min(window, (clamp_len or window) + 1)
    table = model.position_table(distances, clamp_len)
    if distances < window:
        # Taking the same row from all changes no softmax, and leaves clamped distances with none.
        table = table - table[0]
    return [layer.project_positions(table.to(like)).contiguous() for layer in model.layers]


class CachedStream(Stream):
    """The usual stream, for relative positions without compression."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        tgt_len, mem_len = settings.lengths
        self.window = mem_len + (0 if settings.same_length else tgt_len)  # the most keys seen
        self._positions = positions_for(model, self.window, settings.clamp_len)
        super().__init__(model, settings, lanes)

    def pad(self, padding: Sequence[int]) -> None:
        """Each lane's text will begin only after so many tokens, which it then does not see."""
        assert self.position == 0 and not self.settings.zero_memory
        self._floor = self._origin = torch.tensor(padding)[:, None]

    @torch.inference_mode()
    def select(self, lanes: Tensor) -> None:
        """Goes on with these lanes, as beam search does."""
        self.lanes = len(lanes)
        self._floor = self._floor[lanes]
        self._origin = self._origin[lanes]
        for cache in self.caches:
            cache.select(lanes)

    def first_visible(self, positions: Tensor) -> Tensor:
        """[B, n]: the earliest position that a token at each of these can see."""
        in_segment = (positions - self._origin) % self.tgt_len
        behind = self.mem_len + (-1 if self.settings.same_length else in_segment)
        return (positions - behind).maximum(self._floor)

    def _forget(self) -> None:
        self.position = 0  # tokens read so far
        zeros = self.model.empty_memory(1, self.mem_len * self.settings.zero_memory, 0)
        self._floor = torch.full((self.lanes, 1), -zeros.mem_len)  # where each lane's text begins
        self._origin = torch.zeros_like(self._floor)  # of each lane's first segment
        free = self.window + CHUNK - zeros.mem_len
        self.caches = [
            KeyValueCache(r, layer.project_rows(rows).expand(-1, self.lanes, -1, -1, -1), free)
            for r, layer, rows in zip(self._positions, self.model.layers, zeros.rows, strict=True)
        ]

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1)) + self.position
        floors = positions.where(starts, self._floor).cummax(1).values
        first = self.first_visible(positions).maximum(floors).minimum(positions)  # padding
        self._floor = floors[:, -1:]
        oldest = int(first.min())
        for cache in self.caches:
            cache.keep_newest(self.position - oldest)
        self.position += tokens.size(1)
        first_key = to_device(first - oldest, self.device)
        return self.model.forward_cached(tokens, first_key, self.caches)[-1]
