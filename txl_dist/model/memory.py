"""What a model remembers of the text before the current segment."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Memory(NamedTuple):
    """Each layer's last inputs. It goes into the model and comes out; the model keeps nothing.

    Its size is fixed. The newest rows are at the end, and those not yet filled are never seen.
    """

    rows: tuple[Tensor, ...]  # for each layer, [B, mem_len, d_model]
    filled: Tensor  # [B], integers

    @property
    def mem_len(self) -> int:
        return self.rows[0].size(1)

    def first_keys(self, queries: int, same_length: bool, starts: Tensor | None = None) -> Tensor:
        """[B, queries]: where each query's view of `[memory, segment]` begins.

        `starts` marks the queries that begin a document.
        """
        first = (self.mem_len - self.filled)[:, None].expand(-1, queries)
        query = torch.arange(queries, device=first.device)
        if starts is not None:
            first = first.maximum(((query + self.mem_len) * starts).cummax(1).values)
        if same_length and self.mem_len == 0:
            raise ValueError("same_length needs a memory of at least one row")
        return first.maximum(query + 1) if same_length else first

    def after(self, layer_inputs: Sequence[Tensor], starts: Tensor | None = None) -> "Memory":
        """The memory once a segment has passed through."""
        length = layer_inputs[0].size(1)

        def newest(old: Tensor, new: Tensor) -> Tensor:
            new = new.detach().to(old.dtype)
            if length == self.mem_len:
                return new
            return torch.cat([old[:, length:], new[:, max(length - self.mem_len, 0) :]], dim=1)

        rows = tuple(map(newest, self.rows, layer_inputs))
        in_view = self.mem_len + length - self.first_keys(length, False, starts)[:, -1]
        return Memory(rows, in_view.clamp(max=self.mem_len))

    def resized(self, mem_len: int) -> "Memory":
        rows = tuple(F.pad(layer, (0, 0, mem_len - self.mem_len, 0)) for layer in self.rows)
        return Memory(rows, self.filled.clamp(max=mem_len))

    def without_non_finite(self) -> "Memory":
        """Empties each lane that holds an infinity or a NaN, which would spoil all later steps."""
        sound = torch.stack([layer.isfinite().flatten(1).all(1) for layer in self.rows]).all(0)
        rows = tuple(layer.where(sound[:, None, None], 0) for layer in self.rows)
        return Memory(rows, self.filled * sound)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Memory":
        return Memory(tuple(layer.to(device, dtype) for layer in self.rows), self.filled.to(device))
