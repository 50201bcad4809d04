"""Streams that must stop at every segment's end: for compression, and for absolute positions."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import positions_for
from txl_dist.model import TransformerXL
from txl_dist.model.layer import Keys
from txl_dist.model.ops import send
from txl_dist.model.transformer import usage_of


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


class CompressiveStream(_BySegment):
    """Keeps keys and values, and evicts and compresses whenever a segment is complete."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        super().__init__(model, settings, lanes)
        window = self._memory.capacity + (0 if settings.same_length else self.tgt_len)
        self._positions = positions_for(model, window, settings.clamp_len)

    def _forget(self) -> None:
        super()._forget()
        layers = zip(self.model.layers, self._memory.rows, strict=True)
        self._begin_segment([layer.project_rows(rows) for layer, rows in layers])

    def _begin_segment(self, remembered: list[Tensor]) -> None:
        self._kv = [F.pad(kv, (0, 0, 0, self.tgt_len)) for kv in remembered]
        self._inputs = [
            rows.new_empty(self.lanes, self.tgt_len, rows.size(2)) for rows in self._memory.rows
        ]
        self._usage = [kv.new_zeros(self.lanes, kv.size(3), dtype=torch.float32) for kv in self._kv]
        self._starts = self._starts[:, :0]

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        model, done, capacity = self.model, self._starts.size(1), self._memory.capacity
        self._starts = torch.cat([self._starts, starts], dim=1)
        length, marks = self._starts.size(1), send(self._starts, self.device)
        first_key = self._memory.first_keys(length, self.settings.same_length, marks)[:, done:]

        h = model.embedding(tokens, self.device)
        for i, layer in enumerate(model.layers):
            self._inputs[i][:, done:length] = h
            self._kv[i][:, :, :, capacity + done : capacity + length] = layer.project_rows(h)
            k, v = self._kv[i][:, :, :, : capacity + length]
            keys = Keys(k, v, self._positions[i], first_key)
            if model.compress.function == "most_used":
                self._usage[i][:, : k.size(2)] += usage_of(layer.operands(h, keys, model.u_and_v))
            h = layer.read(h, keys, model.u_and_v)
        if length == self.tgt_len:
            self._evict(marks)
        return h

    def _evict(self, starts: Tensor) -> None:
        usage = self._usage if self.model.compress.function == "most_used" else ()
        self._memory, _ = self.model.remember(self._inputs, self._memory, starts, usage)
        split = self._memory.cmem_len
        fresh = min(self.tgt_len // self.model.compress.rate, split)
        remembered = []
        for layer, kv, rows in zip(self.model.layers, self._kv, self._memory.rows, strict=True):
            new = layer.project_rows(rows[:, split - fresh : split])
            parts = [kv[:, :, :, fresh:split], new, kv[:, :, :, split + self.tgt_len :]]
            remembered.append(torch.cat(parts, dim=3))
        self._begin_segment(remembered)


class SegmentStream(_BySegment):
    """For absolute positions, which count from a segment's end, so that nothing can be cached.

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
            self._memory, self._tokens, self._starts = memory, tokens[:, :0], starts[:, :0]
        return h[:, -tokens.size(1) :]
