"""Reads text with frozen weights and compressive memory, keeping keys and values."""

from collections.abc import Iterator

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import positions_for
from txl_dist.model import TransformerXL
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.layer import Context
from txl_dist.model.ops import to_device
from txl_dist.model.transformer import attention_received


class CompressiveStream(Stream):
    """Carries a `Memory` as training does, and compresses whenever a segment is complete."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        tgt_len, mem_len = settings.lengths
        window = (settings.cmem_len or 0) + mem_len + (0 if settings.same_length else tgt_len)
        self._positions = positions_for(model, window, settings.clamp_len)
        super().__init__(model, settings, lanes)

    def _forget(self) -> None:
        self._memory = self._empty_memory()
        layers = zip(self.model.layers, self._memory.rows, strict=True)
        self._begin_segment([layer.project_rows(rows) for layer, rows in layers])

    def _begin_segment(self, remembered: list[Tensor]) -> None:
        pairs = zip(self._positions, remembered, strict=True)
        self._caches = [KeyValueCache(r, rows, free=self.tgt_len) for r, rows in pairs]
        self._inputs = [
            rows.new_empty(self.lanes, self.tgt_len, rows.size(2)) for rows in self._memory.rows
        ]
        keys = self._memory.capacity + self.tgt_len
        self._usage = torch.zeros(len(remembered), self.lanes, keys, device=self.device)
        self._starts = torch.zeros(self.lanes, 0, dtype=torch.bool)  # of the segment so far

    def _chunks(self, length: int) -> Iterator[slice]:
        done = 0
        while done < length:
            size = min(self.tgt_len - self._starts.size(1), length - done)
            yield slice(done, done + size)
            done += size

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        model = self.model
        done = self._starts.size(1)
        self._starts = torch.cat([self._starts, starts], dim=1)
        length = self._starts.size(1)
        marks = to_device(self._starts, self.device)
        first_key = self._memory.first_keys(length, self.settings.same_length, marks)[:, done:]

        *inputs, output = model.forward_cached(tokens, first_key, self._caches)
        for i, (h, cache) in enumerate(zip(inputs, self._caches, strict=True)):
            self._inputs[i][:, done:length] = h
            if model.compress.function == "most_used":
                cache.end -= h.size(1)  # the second pass adds these rows again
                context = Context(first_key, model.u_and_v, cache=cache)
                usage = attention_received(model.layers[i], h, context)
                self._usage[i, :, : cache.end] += usage
        if length == self.tgt_len:
            self._evict(marks)
        return output

    def _evict(self, starts: Tensor) -> None:
        usage = self._usage.unbind() if self.model.compress.function == "most_used" else ()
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
