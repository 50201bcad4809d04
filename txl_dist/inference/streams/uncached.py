"""Streams for what cannot be cached. They run the training pass."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from txl_dist.config import EvalConfig
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.sinks import Sinks


class UncachedStream(Stream):
    """For absolute positions, which count from a segment's end, and for a model in training mode.

    Each lane keeps its memory as of its last whole segment, and the tokens since. Those are read
    again with the next call's. Each lane passes over its first `padding` tokens.
    """

    _memory: Memory
    _unfinished: list[Tensor]  # [n, 2] for each lane: its tokens, and which start a document

    def __init__(self, model: TransformerXL, settings: EvalConfig, padding: Sequence[int]) -> None:
        super().__init__(model, settings, len(padding))
        self._padding = list(padding)

    def select(self, lanes: Tensor) -> None:
        """Goes on with these lanes, as beam search does."""
        self.lanes = len(lanes)
        self._padding = [self._padding[lane] for lane in lanes]
        self._unfinished = [self._unfinished[lane] for lane in lanes]
        self._memory = self._memory.select(lanes)

    def _mode(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.model.training else super()._mode()

    def _forget(self) -> None:
        self._memory = self._empty_memory()
        self._unfinished = [torch.zeros(0, 2, dtype=torch.long)] * self.lanes

    def _chunks(self, length: int) -> Iterator[slice]:
        return iter([slice(length)])  # a cut within a segment would move its absolute positions

    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor:
        count = tokens.size(1)
        lanes = zip(self._unfinished, torch.stack([tokens, starts], 2), self._padding, strict=True)
        rows = [torch.cat([earlier, new[skip:]]) for earlier, new, skip in lanes]
        lengths = torch.tensor(list(map(len, rows)))
        # Each row starts at the left, so that its segments start where its text does.
        rate = self.model.compress.rate if self._memory.cmem_len else 1
        whole_groups = torch.zeros(int(lengths.max() + -lengths.max() % rate), 2, dtype=torch.long)
        aligned = pad_sequence([*rows, whole_groups], batch_first=True)[:-1]

        window = (self.settings.same_length, self.settings.clamp_len)
        memory = self._memory
        outputs = []
        for number, segment in enumerate(aligned.split(self.tgt_len, 1), start=1):
            h, memory, _ = self.model.encode(segment[..., 0], memory, segment[..., 1] > 0, *window)
            outputs.append(h)
            self._memory = _where(lengths >= number * self.tgt_len, memory, self._memory)
        self._unfinished = [row[len(row) // self.tgt_len * self.tgt_len :] for row in rows]
        self._padding = [max(skip - count, 0) for skip in self._padding]

        # Each row's last outputs. Those of padding mean nothing.
        places = (lengths[:, None] + torch.arange(-count, 0)).clamp(min=0)
        return torch.cat(outputs, 1)[torch.arange(self.lanes)[:, None], places]


def _where(lanes: Tensor, chosen: Memory, other: Memory) -> Memory:
    if lanes.all():
        return chosen
    lanes = lanes.to(chosen.filled.device)
    pairs = zip(chosen.rows, other.rows, strict=True)
    rows = tuple(a.where(lanes[:, None, None], b) for a, b in pairs)
    if chosen.sinks and other.sinks:
        tokens = chosen.sinks.tokens.where(lanes[:, None], other.sinks.tokens)
        chosen = chosen._replace(
            sinks=Sinks(tokens, chosen.sinks.age.where(lanes, other.sinks.age))
        )
    return chosen._replace(rows=rows, filled=chosen.filled.where(lanes, other.filled))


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
