"""What each step of an episode can see. It depends on the step's age alone.

A step sees itself and up to `mem_len` steps before it. With compression, a memory that would
overflow first turns its oldest `rate` rows into one. With `mem_len=3`, `rate=2` and `cmem_len=2`:

    step 3 sees          0 1 2 3
    step 4 sees        (01) 2 3 4
    step 5 sees        (01) 2 3 4 5
    step 6 sees   (01) (23) 4 5 6
    step 8 sees   (23) (45) 6 7 8

A call's keys are `[old compressed | newly compressed | memory | segment]`.
"""

import math

import torch
from torch import Tensor

from txl_dist.model.memory import Memory


class Window:
    """The indices and masks for one call of a `MemoryTransformer`, which all layers share."""

    def __init__(self, memory: Memory, reset: Tensor, rate: int) -> None:
        self._mem_len = mem_len = memory.mem_len
        self._cmem_len = cmem_len = memory.cmem_len
        self._rate = rate = rate if cmem_len else 1
        length = reset.size(1)
        step = torch.arange(length, device=reset.device)
        age = step - step.where(reset, -memory.filled[:, None]).cummax(1).values
        compressed, plain = self._rows_at(age)
        self.first_key = mem_len + step - plain
        compressed_after, plain_after = self._rows_at(age + 1)
        self.filled = (compressed_after * rate + plain_after)[:, -1]
        self.distances: Tensor | None = None
        if not cmem_len:
            return

        overflows = (age >= mem_len) & ((age - mem_len) % rate == 0)
        slots = math.ceil(length / rate)
        # The steps that overflow come first. Any others only keep the shapes fixed.
        firsts = overflows.byte().argsort(dim=1, descending=True, stable=True)[:, :slots]
        self._leaving = (firsts[..., None] + torch.arange(rate, device=step.device)).flatten(1)
        self._kept = overflows.sum(1, keepdim=True) + torch.arange(cmem_len, device=step.device)

        end = cmem_len + overflows.cumsum(1) - overflows.long()  # of each step's compressed keys
        back = end[..., None] - torch.arange(cmem_len + slots, device=step.device)
        far = (plain[..., None] + back).where((back > 0) & (back <= compressed[..., None]), -1)
        near = (mem_len + step)[:, None] - torch.arange(mem_len + length, device=step.device)
        near = near.where((near >= 0) & (near <= plain[..., None]), -1)
        self.distances = torch.cat([far, near], dim=2)

    def leaving(self, memory: Tensor, segment: Tensor) -> Tensor:
        """[B, slots, rate, d_model]: the groups of a layer's rows that this call compresses."""
        rows = torch.cat([memory[:, self._cmem_len :], segment], dim=1)
        return rows.take_along_dim(self._leaving[..., None], dim=1).unflatten(1, (-1, self._rate))

    def keys(self, memory: Tensor, compressed: Tensor | None, *segment: Tensor) -> Tensor:
        """Joins rows, or their keys and values, along the axis before the last."""
        old, plain = memory.tensor_split([self._cmem_len], dim=-2)
        parts = [memory] if compressed is None else [old, compressed, plain]
        return torch.cat([*parts, *segment], dim=-2) if parts[1:] or segment else memory

    def kept(self, keys: Tensor) -> Tensor:
        """The part of `keys` that the next memory holds: of [B, K, d] or of [2, B, H, K, D]."""
        plain = keys[..., keys.size(-2) - self._mem_len :, :].detach()
        if not self._cmem_len:
            return plain
        index = self._kept[..., None] if keys.ndim == 3 else self._kept[None, :, None, :, None]
        return torch.cat([keys.detach().take_along_dim(index, dim=-2), plain], dim=-2)

    def _rows_at(self, age: Tensor) -> tuple[Tensor, Tensor]:
        """How many compressed and plain rows the memory has after `age` steps."""
        groups = ((age - self._mem_len).clamp(min=0) + self._rate - 1) // self._rate
        return groups.clamp(max=self._cmem_len), age - groups * self._rate
