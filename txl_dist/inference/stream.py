"""Reads text with frozen weights, keeping keys, values and projected positions.

The training pass projects its whole memory again for every segment. With frozen weights that
work never changes, so here each row is projected once. `tgt_len`, `mem_len` and `same_length`
then only decide each token's first visible key, and text can be fed in chunks of any size.
"""

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.model import TransformerXL
from txl_dist.model.layer import Keys, Layer
from txl_dist.model.positions import relative_positions

CHUNK = 1024  # the most tokens of a lane that are computed at once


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
            self._buffer[:, :, :, :keep] = self._buffer[
                :, :, :, self._end - keep : self._end
            ].clone()
            self._end = keep
        start, self._end = self._end, self._end + new.size(3)
        self._buffer[:, :, :, start : self._end] = new
        return self._buffer[:, :, :, start - keep : self._end]


class Stream:
    """Some lanes of text, read in step. `settings` must have both of its lengths set."""

    @torch.inference_mode()
    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        assert settings.tgt_len is not None and settings.mem_len is not None
        assert not model.training, "cached keys are valid only without dropout"
        self.model, self._same_length = model, settings.same_length
        self._tgt_len, self._mem_len = settings.tgt_len, settings.mem_len
        self._position = 0  # tokens read so far
        like = next(model.parameters())
        self._device = like.device
        self._floor = like.new_zeros(lanes, 1, dtype=torch.long)  # each lane's earliest key

        window = self._mem_len if self._same_length else self._mem_len + self._tgt_len
        self._caches = [_Cache(layer, lanes, window + CHUNK) for layer in model.layers]
        clamped = settings.clamp_len is not None and settings.clamp_len < window
        distances = (settings.clamp_len or 0) + 1 if clamped else window
        table = relative_positions(distances, model.config.d_model, None, like.device).to(like)
        # Taking the same row from all changes no softmax, and leaves clamped distances with none.
        table = table - table[0] if clamped else table
        self._positions = [layer.project_positions(table).contiguous() for layer in model.layers]

    @torch.inference_mode()
    def read(self, tokens: Tensor) -> Tensor:
        """The last layer's output [B, T, d_model] for each lane's next tokens [B, T]."""
        return torch.cat([self._read_chunk(chunk) for chunk in tokens.split(CHUNK, dim=1)], dim=1)

    def _read_chunk(self, tokens: Tensor) -> Tensor:
        first = self._first_visible(torch.arange(tokens.size(1)) + self._position)
        oldest = max(int(first[0]), 0)
        keep = self._position - oldest
        first_key = first.to(self._device, non_blocking=True).maximum(self._floor) - oldest

        h = self.model.embedding(tokens, self._device)
        for layer, cache, r in zip(self.model.layers, self._caches, self._positions, strict=True):
            k, v = cache.extend(layer.project_rows(h), keep)
            h = layer.read(h, Keys(k, v, r, first_key), self.model.u_and_v)
        self._position += tokens.size(1)
        return h

    def _first_visible(self, positions: Tensor) -> Tensor:
        if self._same_length:
            return positions - self._mem_len + 1
        return positions - positions % self._tgt_len - self._mem_len
