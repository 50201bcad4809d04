"""Reads text with frozen weights, keeping keys, values and projected positions.

The training pass projects its whole memory again for every segment. With frozen weights that
work never changes, so here each row is projected once. `tgt_len`, `mem_len` and `same_length`
then only decide each token's first visible key, and text can be fed in chunks of any size.
"""

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.model import TransformerXL
from txl_dist.model.layer import Keys, Layer
from txl_dist.model.ops import send
from txl_dist.model.positions import relative_positions


@torch.inference_mode()
def positions_for(model: TransformerXL, window: int, clamp_len: int | None) -> list[Tensor]:
    """Each layer's `r`, for queries that see at most `window` keys."""
    like, distances = next(model.parameters()), min(window, (clamp_len or window) + 1)
    table = relative_positions(distances, model.config.d_model, None, like.device)
    if distances < window:
        # Taking the same row from all changes no softmax, and leaves clamped distances with none.
        table = table - table[0]
    return [layer.project_positions(table.to(like)).contiguous() for layer in model.layers]


class _Cache:
    """One layer's newest keys and values, in a buffer that is compacted when it fills."""

    def __init__(self, layer: Layer, lanes: int, capacity: int) -> None:
        heads, width = layer.config.n_head, layer.config.d_head
        # Stored heads first, as the CPU's attention reads them.
        buffer = layer.query.weight.new_empty(2, heads, lanes, capacity, width)
        self._buffer, self._end = buffer.transpose(1, 2), 0

    def extend(self, new: Tensor, keep: int) -> Tensor:
        """The last `keep` old rows followed by the `new` ones: [2, B, H, keep + n, D]."""
        if self._end + new.size(3) > self._buffer.size(3):
            self._buffer[:, :, :, :keep], self._end = self.newest(keep).clone(), keep
        self._buffer[:, :, :, self._end : self._end + new.size(3)] = new
        self._end += new.size(3)
        return self.newest(keep + new.size(3))

    def newest(self, rows: int) -> Tensor:
        return self._buffer[:, :, :, max(self._end - rows, 0) : self._end]


class CachedStream(Stream):
    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        tgt_len, mem_len = settings.lengths
        self.window = mem_len + (0 if settings.same_length else tgt_len)  # the most keys seen
        self.positions = positions_for(model, self.window, settings.clamp_len)
        super().__init__(model, settings, lanes)

    def kept(self, rows: int) -> list[Tensor]:
        """Each layer's newest keys and values, at most `rows` of them."""
        return [cache.newest(rows) for cache in self._caches]

    def first_visible(self, positions: Tensor) -> Tensor:
        """[B, n]: the earliest position that a token at each of these can see."""
        behind = self.mem_len + (-1 if self.settings.same_length else positions % self.tgt_len)
        return (positions - behind).maximum(self._floor)

    def _forget(self) -> None:
        self.position = 0  # tokens read so far
        zeros = self.model.empty_memory(1, self.mem_len * self.settings.zero_memory, 0)
        self._floor = torch.full((self.lanes, 1), -zeros.mem_len)  # where each lane's text begins
        self._caches = [
            _Cache(layer, self.lanes, self.window + CHUNK) for layer in self.model.layers
        ]
        for layer, cache, rows in zip(self.model.layers, self._caches, zeros.rows, strict=True):
            cache.extend(layer.project_rows(rows), keep=0)

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1)) + self.position
        floors = positions.where(starts, self._floor).cummax(1).values
        first, self._floor = self.first_visible(positions).maximum(floors), floors[:, -1:]
        oldest = int(first.min())
        keep, first_key = self.position - oldest, send(first - oldest, self.device)

        h = self.model.embedding(tokens, self.device)
        for layer, cache, r in zip(self.model.layers, self._caches, self.positions, strict=True):
            k, v = cache.extend(layer.project_rows(h), keep)
            h = layer.read(h, Keys(k, v, r, first_key), self.model.u_and_v)
        self.position += tokens.size(1)
        return h
