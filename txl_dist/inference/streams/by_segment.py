"""Streams for what `CachedStream` cannot do: compression, absolute positions, a sliding window."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.inference.streams.cached import positions_for
from txl_dist.model import TransformerXL
from txl_dist.model.layer import LayerCache
from txl_dist.model.ops import to_device


class _BySegment(Stream):
    """Carries a `Memory` from segment to segment, as training does."""

    def _forget(self) -> None:
        self._memory = self.model.empty_memory(self.lanes, self.mem_len, self.settings.cmem_len)
        self._memory.filled.fill_(self.mem_len * self.settings.zero_memory)
        self._starts = torch.zeros(self.lanes, 0, dtype=torch.bool)  # of the segment so far

    def _chunks(self, length: int) -> Iterator[slice]:
        done = 0
        while done < length:
            size = min(self.tgt_len - self._starts.size(1), length - done)
            yield slice(done, done + size)
            done += size


class _SegmentCache(LayerCache):
    """One layer's keys and values of `[memory, segment]`, with room for the whole segment."""

    def __init__(self, r: Tensor, rows: Tensor) -> None:
        self.r = r
        self.rows = rows
        self.end = 0  # where the next queries' rows end

    def update(self, new: Tensor) -> Tensor:
        self.rows[:, :, :, self.end - new.size(3) : self.end] = new
        return self.rows[:, :, :, : self.end]


class CompressiveStream(_BySegment):
    """Keeps keys and values, and evicts and compresses whenever a segment is complete."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        tgt_len, mem_len = settings.lengths
        window = (settings.cmem_len or 0) + mem_len + (0 if settings.same_length else tgt_len)
        self._positions = positions_for(model, window, settings.clamp_len)
        super().__init__(model, settings, lanes)

    def _forget(self) -> None:
        super()._forget()
        layers = zip(self.model.layers, self._memory.rows, strict=True)
        self._begin_segment([layer.project_rows(rows) for layer, rows in layers])

    def _begin_segment(self, remembered: list[Tensor]) -> None:
        padded = [F.pad(kv, (0, 0, 0, self.tgt_len)) for kv in remembered]
        self._caches = list(map(_SegmentCache, self._positions, padded))
        self._inputs = [
            rows.new_empty(self.lanes, self.tgt_len, rows.size(2)) for rows in self._memory.rows
        ]
        self._usage = [kv.new_zeros(self.lanes, kv.size(3), dtype=torch.float32) for kv in padded]
        self._starts = self._starts[:, :0]

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        model = self.model
        done = self._starts.size(1)
        capacity = self._memory.capacity
        self._starts = torch.cat([self._starts, starts], dim=1)
        length = self._starts.size(1)
        marks = to_device(self._starts, self.device)
        first_key = self._memory.first_keys(length, self.settings.same_length, marks)[:, done:]

        for cache in self._caches:
            cache.end = capacity + length
        *inputs, output = model.forward_cached(tokens, first_key, self._caches)
        for i, (h, cache) in enumerate(zip(inputs, self._caches, strict=True)):
            self._inputs[i][:, done:length] = h
            if model.compress.function == "most_used":
                usage = model.usage(model.layers[i], h, None, None, first_key, cache=cache)
                self._usage[i][:, : cache.end] += usage
        if length == self.tgt_len:
            self._evict(marks)
        return output

    def _evict(self, starts: Tensor) -> None:
        usage = self._usage if self.model.compress.function == "most_used" else ()
        self._memory, _ = self.model.remember(self._inputs, self._memory, starts, usage)
        split = self._memory.cmem_len
        fresh = min(self.tgt_len // self.model.compress.rate, split)
        remembered = []
        for layer, cache, rows in zip(
            self.model.layers, self._caches, self._memory.rows, strict=True
        ):
            kv = cache.rows
            new = layer.project_rows(rows[:, split - fresh : split])
            parts = [kv[:, :, :, fresh:split], new, kv[:, :, :, split + self.tgt_len :]]
            remembered.append(torch.cat(parts, dim=3))
        self._begin_segment(remembered)


class SegmentStream(_BySegment):
    """The stream for absolute positions. They count from a segment's end, so nothing is cached.

    An unfinished segment is computed whole each time, as a short one.
    """

    def _forget(self) -> None:
        super()._forget()
        self._tokens = self._starts.long()

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        self._starts = torch.cat([self._starts, starts], dim=1)
        window = self.settings.same_length
        h, memory, _ = self.model.encode(self._tokens, self._memory, self._starts, window)
        if self._tokens.size(1) == self.tgt_len:
            self._memory = memory
            self._tokens = tokens[:, :0]
            self._starts = starts[:, :0]
        return h[:, -tokens.size(1) :]


class SlidingStream(Stream):
    """The vanilla Transformer's evaluation: each token gets a window of its own, with no memory."""

    def _forget(self) -> None:
        self._tokens = torch.zeros(self.lanes, self.tgt_len - 1, dtype=torch.long)
        self._starts = self._tokens.bool()
        self._is_new = True

    def _chunks(self, length: int) -> Iterator[slice]:
        size = max(4 * CHUNK // (self.lanes * self.tgt_len), 1)
        return (slice(start, start + size) for start in range(0, length, size))

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        count = tokens.size(1)
        tokens = torch.cat([self._tokens, tokens], 1)
        starts = torch.cat([self._starts, starts], 1)
        starts[:, self.tgt_len - 1] |= self._is_new  # hides the padding before the text
        self._tokens = tokens[:, count:]
        self._starts = starts[:, count:]
        self._is_new = False
        tokens, starts = (x.unfold(1, self.tgt_len, 1).flatten(0, 1) for x in (tokens, starts))
        nothing = self.model.empty_memory(len(tokens), 0, 0)
        h, _, _ = self.model.encode(tokens, nothing, starts, clamp_len=self.settings.clamp_len)
        return h[:, -1].unflatten(0, (self.lanes, count))
