"""Reads text with frozen weights, keeping keys, values and projected positions.

The training pass projects its whole memory again for every segment. With frozen weights that
work never changes, so here each row is projected once. `tgt_len`, `mem_len` and `same_length`
then only decide each token's first visible key, and text can be fed in chunks of any size.
"""

import math

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.model import TransformerXL
from txl_dist.model.layer import Keys, Layer
from txl_dist.model.ops import send
from txl_dist.model.positions import relative_positions

CHUNK = 1024  # the most tokens of a lane that are computed at once


def reach(model: TransformerXL, settings: EvalConfig) -> int:
    """How many tokens before a segment can affect it, rounded up to whole segments."""
    assert settings.tgt_len is not None and settings.mem_len is not None
    segments = math.ceil(settings.mem_len / settings.tgt_len)
    return model.config.n_layer * segments * settings.tgt_len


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
            kept = self._buffer[:, :, :, self._end - keep : self._end].clone()
            self._buffer[:, :, :, :keep], self._end = kept, keep
        start, self._end = self._end, self._end + new.size(3)
        self._buffer[:, :, :, start : self._end] = new
        return self._buffer[:, :, :, start - keep : self._end]

    def newest(self, rows: int) -> Tensor:
        return self._buffer[:, :, :, max(self._end - rows, 0) : self._end]


class Stream:
    """Some lanes of text, read in step. `settings` must have both of its lengths set."""

    @torch.inference_mode()
    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        assert settings.tgt_len is not None and settings.mem_len is not None
        assert not model.training, "cached keys are valid only without dropout"
        self.model, self._settings, self._lanes = model, settings, lanes
        self._tgt_len, self._mem_len = settings.tgt_len, settings.mem_len
        self._like = like = next(model.parameters())

        # The most keys that one query sees.
        self.window = window = (
            self._mem_len if settings.same_length else self._mem_len + self._tgt_len
        )
        self._caches = [_Cache(layer, lanes, window + CHUNK) for layer in model.layers]
        clamped = settings.clamp_len is not None and settings.clamp_len < window
        distances = (settings.clamp_len or 0) + 1 if clamped else window
        table = relative_positions(distances, model.config.d_model, None, like.device)
        # Taking the same row from all changes no softmax, and leaves clamped distances with none.
        table = (table - table[0] if clamped else table).to(like)
        self.positions = [layer.project_positions(table).contiguous() for layer in model.layers]
        self.forget()

    @torch.inference_mode()
    def forget(self) -> None:
        """Starts every lane afresh."""
        self.position = 0  # tokens read so far
        rows = self._mem_len if self._settings.zero_memory else 0
        self._floor = torch.full((self._lanes, 1), -rows)  # each lane's earliest visible position
        zeros = self._like.new_zeros(1, rows, self.model.config.d_model)
        for layer, cache in zip(self.model.layers, self._caches, strict=True):
            cache.extend(layer.project_rows(zeros), keep=0)

    @torch.inference_mode()
    def read(self, tokens: Tensor, starts: Tensor | None = None) -> Tensor:
        """The last layer's output [B, T, d_model] for each lane's next tokens [B, T].

        Attention does not go back past a token that `starts` marks.
        """
        starts = torch.zeros_like(tokens, dtype=torch.bool) if starts is None else starts
        chunks = map(self._read_chunk, tokens.split(CHUNK, dim=1), starts.split(CHUNK, dim=1))
        return torch.cat(list(chunks), dim=1)

    @torch.inference_mode()
    def score(self, tokens: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        """Reads the tokens, and gives each target's negative log-likelihood [B, T]."""
        return self.model.softmax(self.read(tokens, starts), targets)

    @torch.inference_mode()
    def predict(self, tokens: Tensor) -> Tensor:
        """Reads the tokens, and gives the next one's log-probabilities [B, vocab_size]."""
        return self.model.softmax.log_probabilities(self.read(tokens)[:, -1])

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        device, positions = self._like.device, torch.arange(tokens.size(1)) + self.position
        floors = positions.where(starts.cpu(), self._floor).cummax(1).values
        first, self._floor = self.first_visible(positions).maximum(floors), floors[:, -1:]
        oldest = int(first.min())
        keep, first_key = self.position - oldest, send(first - oldest, device)

        h = self.model.embedding(tokens, device)
        for layer, cache, r in zip(self.model.layers, self._caches, self.positions, strict=True):
            k, v = cache.extend(layer.project_rows(h), keep)
            h = layer.read(h, Keys(k, v, r, first_key), self.model.u_and_v)
        self.position += tokens.size(1)
        return h

    def kept(self, rows: int) -> list[Tensor]:
        """Each layer's newest keys and values, at most `rows` of them."""
        return [cache.newest(rows) for cache in self._caches]

    def first_visible(self, positions: Tensor) -> Tensor:
        """[B, n]: the earliest position that a token at each of these can see."""
        behind = self._mem_len + (-1 if self._settings.same_length else positions % self._tgt_len)
        return (positions - behind).maximum(self._floor)
