"""Reads text with frozen weights, keeping keys, values and projected positions.

The training pass projects its whole memory again for every segment. With frozen weights that
work never changes, so here each row is projected once. `tgt_len`, `mem_len` and `same_length`
then only decide each token's first visible key, and text can be fed in chunks of any size.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator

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
    tgt_len, mem_len = settings.lengths
    if settings.sliding:
        return tgt_len
    if settings.cmem_len and model.compress.function == "most_used":
        return sys.maxsize  # which rows stay depends on those that stayed before
    compressed = (settings.cmem_len or 0) * model.compress.rate
    segments = math.ceil(mem_len / tgt_len) + math.ceil(compressed / tgt_len)
    return model.config.n_layer * segments * tgt_len


@torch.inference_mode()
def positions_for(model: TransformerXL, window: int, clamp_len: int | None) -> list[Tensor]:
    """Each layer's `r`, for queries that see at most `window` keys."""
    like, distances = next(model.parameters()), min(window, (clamp_len or window) + 1)
    table = relative_positions(distances, model.config.d_model, None, like.device)
    if distances < window:
        # Taking the same row from all changes no softmax, and leaves clamped distances with none.
        table = table - table[0]
    return [layer.project_positions(table.to(like)).contiguous() for layer in model.layers]


class BaseStream(ABC):
    """Some lanes of text, read in step. Tokens are given in host memory."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        assert not model.training, "cached keys are valid only without dropout"
        self.model, self.settings, self.lanes = model, settings, lanes
        self.tgt_len, self.mem_len = settings.lengths
        self.device = model.device
        self.forget()

    @torch.inference_mode()
    def forget(self) -> None:
        """Starts every lane afresh."""
        self._forget()

    @torch.inference_mode()
    def read(self, tokens: Tensor, starts: Tensor | None = None) -> Tensor:
        """The last layer's output [B, T, d_model] for each lane's next tokens [B, T].

        Attention does not go back past a token that `starts` marks.
        """
        starts = torch.zeros_like(tokens, dtype=torch.bool) if starts is None else starts
        chunks = self._chunks(tokens.size(1))
        return torch.cat([self._read_chunk(tokens[:, at], starts[:, at]) for at in chunks], dim=1)

    @torch.inference_mode()
    def score(self, tokens: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        """Reads the tokens, and gives each target's negative log-likelihood [B, T]."""
        return self.model.softmax(self.read(tokens, starts), targets)

    @torch.inference_mode()
    def predict(self, tokens: Tensor) -> Tensor:
        """Reads the tokens, and gives the next one's log-probabilities [B, vocab_size]."""
        return self.model.softmax.log_probabilities(self.read(tokens)[:, -1])

    def _chunks(self, length: int) -> Iterator[slice]:
        return (slice(start, start + CHUNK) for start in range(0, length, CHUNK))

    @abstractmethod
    def _forget(self) -> None: ...

    @abstractmethod
    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor: ...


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


class Stream(BaseStream):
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
