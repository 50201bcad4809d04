"""Cached streams for a view that changes at each segment's end: by compression, or by sinks."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import positions_for
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.layer import Context
from txl_dist.model.ops import to_device
from txl_dist.model.rotary import rotated, rotation
from txl_dist.model.transformer import attention_received


class SegmentStream(Stream):
    """Carries a `Memory` as training does, and caches keys and values within each segment."""

    _caches: list[KeyValueCache]

    @abstractmethod
    def _fill_caches(self) -> Memory:
        """Sets `_caches` for a new segment. Returns the memory as that segment sees it."""

    def _forget(self) -> None:
        self._memory = self._empty_memory()
        self._segments = 0  # that are complete
        self._begin_segment()

    def _begin_segment(self) -> None:
        self._in_view = self._fill_caches()
        self._uncached = self._in_view.capacity - self._caches[0].end  # rows that are still empty
        self._inputs = [
            rows.new_empty(self.lanes, self.tgt_len, rows.size(2)) for rows in self._memory.rows
        ]
        keys = self._in_view.capacity + self.tgt_len
        self._usage = torch.zeros(len(self._caches), self.lanes, keys, device=self.device)
        self._tokens = torch.zeros(self.lanes, 0, dtype=torch.long)  # of the segment so far
        self._starts = self._tokens.bool()

    def _chunks(self, length: int) -> Iterator[slice]:
        done = 0
        while done < length:
            size = min(self.tgt_len - self._starts.size(1), length - done)
            yield slice(done, done + size)
            done += size

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        model = self.model
        done = self._starts.size(1)
        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        self._starts = torch.cat([self._starts, starts], dim=1)
        length = self._starts.size(1)
        marks = to_device(self._starts, self.device)
        first_key = self._in_view.first_keys(length, self.settings.same_length, marks)[:, done:]
        first_key = first_key - self._uncached

        counts_usage = self._memory.cmem_len and model.compress.function == "most_used"
        *inputs, output = model.forward_cached(tokens, first_key, self._caches)
        for i, (h, cache) in enumerate(zip(inputs, self._caches, strict=True)):
            self._inputs[i][:, done:length] = h
            if counts_usage:
                cache.end -= h.size(1)  # the second pass adds these rows again
                context = Context(first_key, model.u_and_v, cache=cache)
                usage = attention_received(model.layers[i], h, context)
                self._usage[i, :, self._uncached : self._uncached + cache.end] += usage
        if length == self.tgt_len:
            by_layer = self._usage.unbind() if counts_usage else ()
            memory, _ = model.remember(self._tokens, self._inputs, self._memory, marks, by_layer)
            self._memory = memory
            self._segments += 1
            self._begin_segment()
        return output


class CompressiveStream(SegmentStream):
    """For relative positions. Only the newly compressed rows need projecting."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        tgt_len, mem_len = settings.lengths
        window = (settings.cmem_len or 0) + mem_len + (0 if settings.same_length else tgt_len)
        self._positions = positions_for(model, window, settings.clamp_len)
        super().__init__(model, settings, lanes)

    def _fill_caches(self) -> Memory:
        split = self._memory.cmem_len
        fresh = min(self.tgt_len // self.model.compress.rate, split)
        caches = []
        for layer, r, rows in zip(
            self.model.layers, self._positions, self._memory.rows, strict=True
        ):
            if self._segments:
                old = self._caches[layer.index].rows
                new = layer.project_rows(rows[:, split - fresh : split])
                parts = [old[:, :, :, fresh:split], new, old[:, :, :, split + self.tgt_len :]]
            else:
                parts = [layer.project_rows(rows)]
            caches.append(KeyValueCache(r, torch.cat(parts, dim=3), free=self.tgt_len))
        self._caches = caches
        return self._memory


class RotaryStream(SegmentStream):
    """For rotary positions. Keys are rotated once for each segment, and not for each token."""

    _sinks: tuple[Tensor, list[Tensor]] | None = None  # the latest tokens, and their rows

    def _fill_caches(self) -> Memory:
        model, memory = self.model, self._memory
        if memory.sinks is not None and self._segments:
            tokens = memory.sinks.tokens
            if self._sinks is None or not torch.equal(self._sinks[0], tokens):
                self._sinks = tokens, model.sink_rows(memory)
            memory = memory.with_sinks(self._sinks[1])
        most_filled = self._segments * (self.tgt_len + model.config.sink_len)
        most_filled += self.mem_len * self.settings.zero_memory
        count = min(memory.capacity, most_filled)
        places = torch.arange(-count, self.tgt_len, device=self.device)
        by = rotation(places + memory.filled[:, None], model.config).to(memory.rows[0].dtype)
        self._caches = []
        for layer, rows in zip(model.layers, memory.rows, strict=True):
            projected = layer.project_rows(rows[:, memory.capacity - count :])
            projected[0] = rotated(projected[0], by[..., :count, :])
            self._caches.append(KeyValueCache(by, projected, self.tgt_len, is_rotated=True))
        return memory
