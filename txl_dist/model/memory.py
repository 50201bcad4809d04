"""What a model remembers of the text before the current segment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.model.sinks import Sinks


class Memory(NamedTuple):
    """The recurrent state: each layer's last inputs. It goes into the model and comes out.

    Its size is fixed. The newest rows are at the end, and those not yet filled are never seen.
    In a Compressive Transformer the first `cmem_len` rows are compressed ones:

        [ compressed: cmem_len | memory: mem_len ][ segment: T ]
                   <---------- filled ---------->

    For a `MemoryTransformer` on its own, `filled` counts steps: a compressed row is `rate` of them.

    Example:
        >>> model = MemoryTransformer(ModelConfig(n_layer=2, d_model=32))
        >>> _, memory = model(torch.randn(4, 10, 32), model.empty_memory(lanes=4, mem_len=64))
        >>> first_two_lanes = memory.select([0, 1])
    """

    rows: tuple[Tensor, ...]  # for each layer, [B, cmem_len + mem_len, d_model]
    filled: Tensor  # [B], integers
    cmem_len: int = 0
    sinks: Sinks | None = None  # with `model.sink_len`

    @property
    def capacity(self) -> int:
        return self.rows[0].size(1)

    @property
    def mem_len(self) -> int:
        return self.capacity - self.cmem_len

    def first_keys(self, queries: int, same_length: bool, starts: Tensor | None = None) -> Tensor:
        """[B, queries]: where each query's view of `[memory, segment]` begins.

        `starts` marks the queries that begin a document.
        """
        first = (self.capacity - self.filled)[:, None].expand(-1, queries)
        query = torch.arange(queries, device=first.device)
        if starts is not None:
            first = first.maximum(((query + self.capacity) * starts).cummax(1).values)
        if same_length and self.capacity == 0:
            raise ValueError("same_length needs a memory of at least one row")
        return first.maximum(query + 1) if same_length else first

    def sinks_out_of_memory(self) -> Tensor:
        """[B]: how many of the text's first tokens are no longer among the uncompressed rows."""
        assert self.sinks is not None
        left = self.sinks.age - self.filled.clamp(max=self.mem_len)
        return left.clamp(0, self.sinks.tokens.size(1))

    def with_sinks(self, sink_rows: Sequence[Tensor]) -> "Memory":
        """What a segment sees: those tokens' rows go just before the oldest row that is filled.

        With sinks a b, and dots for rows that are not filled:

            . . g h i    becomes    . . a b g h i
        """
        sink_len = sink_rows[0].size(1)
        count = self.sinks_out_of_memory()
        places = torch.arange(sink_len + self.capacity, device=count.device)
        from_oldest = places - (len(places) - self.filled[:, None])
        index = places.where(from_oldest >= 0, (from_oldest + count[:, None]).clamp(min=0))
        rows = tuple(
            torch.cat([first.to(rest.dtype), rest], 1).take_along_dim(index[..., None], 1)
            for first, rest in zip(sink_rows, self.rows, strict=True)
        )
        return Memory(rows, self.filled + count)

    def in_view(self, length: int, starts: Tensor | None) -> Tensor:
        """[B]: how many rows of `[memory, segment]` are real and in the newest document."""
        return self.capacity + length - self.first_keys(length, False, starts)[:, -1]

    def after(
        self,
        layer_inputs: Sequence[Tensor],
        starts: Tensor | None = None,
        compressed: Sequence[Tensor] = (),
    ) -> "Memory":
        """The memory once a segment has passed through, and `compressed` what it pushed out."""
        length = layer_inputs[0].size(1)
        split = self.cmem_len
        in_view = self.in_view(length, starts)
        rows = [
            _newest(old[:, split:], new) for old, new in zip(self.rows, layer_inputs, strict=True)
        ]
        filled = in_view.clamp(max=self.mem_len)
        if self.cmem_len:
            parts = zip(self.rows, compressed, rows, strict=True)
            rows = [torch.cat([_newest(old[:, :split], new), rest], 1) for old, new, rest in parts]
            # A compressed row counts only if every row that went into it did.
            fresh = (in_view - filled).clamp(max=length) // (length // compressed[0].size(1))
            older = (in_view - filled - length).clamp(min=0)
            filled = filled + (fresh + older).clamp(max=self.cmem_len)
        return Memory(tuple(rows), filled, self.cmem_len, self.sinks)

    def resized(self, mem_len: int, cmem_len: int = 0) -> "Memory":
        def fitted(part: Tensor, length: int) -> Tensor:
            return F.pad(part, (0, 0, length - part.size(1), 0))

        parts = (layer.tensor_split([self.cmem_len], dim=1) for layer in self.rows)
        rows = tuple(torch.cat([fitted(a, cmem_len), fitted(b, mem_len)], 1) for a, b in parts)
        filled = self.filled.clamp(max=min(mem_len, self.mem_len))
        if mem_len <= self.mem_len:  # otherwise unfilled rows now lie between
            filled = filled + (self.filled - self.mem_len).clamp(0, cmem_len)
        return Memory(rows, filled, cmem_len, self.sinks)

    def select(self, rows: Tensor | Sequence[int] | slice) -> "Memory":
        """The memory of some lanes, as for a minibatch. `rows` is any index of the lane axis."""
        index: Any = rows if isinstance(rows, slice) else torch.as_tensor(rows)
        chosen = tuple(layer[index] for layer in self.rows)
        sinks = self.sinks and Sinks(*(part[index] for part in self.sinks))
        return Memory(chosen, self.filled[index], self.cmem_len, sinks)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Memory":
        rows = tuple(layer.to(device, dtype) for layer in self.rows)
        sinks = self.sinks and Sinks(*(part.to(device) for part in self.sinks))
        return self._replace(rows=rows, filled=self.filled.to(device), sinks=sinks)


def _newest(old: Tensor, new: Tensor) -> Tensor:
    """The last rows of `[old, new]`, as many as `old` has."""
    new = new.detach().to(old.dtype)
    keep = old.size(1)
    if new.size(1) == keep:
        return new
    return torch.cat([old[:, new.size(1) :], new[:, max(new.size(1) - keep, 0) :]], dim=1)
