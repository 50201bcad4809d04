"""Dropout masks.

In training, a mask is a hash of a seed and the element's place, and needs no generator:

    seed of a lane and a site = derive(derive(the step's seed, lane), site)
    seed of a row             = derive(that, row)
    kept                      = keep_mask(the row's seed, column, rate)

So a lane's masks are the same in any micro-batch, on any device, compiled or not, and in every
implementation of attention. All arithmetic is int32, and wraps.

A model that is called without seeds draws from torch's generator instead, as any module does.
"""

import math

import numpy as np
import torch
from torch import Tensor

# The multipliers of Chris Wellons' public-domain lowbias32 hash, as int32.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)
LEVELS = 1 << 16


def derive(seeds: Tensor, numbers: Tensor | int) -> Tensor:
    """An unrelated seed for each seed and number, broadcast together."""
    bits = _mix(seeds ^ numbers)
    return bits ^ ((bits >> 16) & 0xFFFF)


def row_seeds(seeds: Tensor, *shape: int) -> Tensor:
    """[B] to [B, *shape]: a seed for each of a lane's rows, which are numbered in order."""
    rows = torch.arange(math.prod(shape), dtype=torch.int32, device=seeds.device)
    return derive(seeds[:, None], rows).unflatten(1, shape)


def keep_mask(seeds: Tensor, columns: Tensor, rate: float) -> Tensor:
    """True where an element is kept. `seeds` and `columns` are broadcast together."""
    # The last xor also stops a C++ compiler from assuming that the product cannot overflow.
    return _mix(seeds ^ columns).bitwise_xor_(seeds) >= threshold(rate)


def lane_mask(seeds: Tensor, shape: torch.Size, rate: float) -> Tensor:
    """The mask of a [B, ..., width] tensor, from each lane's seed."""
    columns = torch.arange(shape[-1], dtype=torch.int32, device=seeds.device)
    return keep_mask(row_seeds(seeds, *shape[1:-1])[..., None], columns, rate)


def threshold(rate: float) -> int:
    """The int32 below which a hash drops its element."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def _mix(bits: Tensor) -> Tensor:
    """Hashes in place, so that the high bits depend on all the bits given."""
    bits *= MULTIPLIERS[0]
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    return bits.mul_(MULTIPLIERS[1])


class GeneratorMasks:
    """Masks from torch's generator for a CPU, where torch's own dropout is slow to draw them.

    It takes 16 random bits an element, so the rate is rounded to a multiple of 1/65,536.
    """

    def __init__(self, rate: float) -> None:
        self._threshold = min(round(rate * LEVELS), LEVELS - 1)
        self.scale = LEVELS / (LEVELS - self._threshold)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))

    def keep(self, shape: torch.Size) -> Tensor:
        draws = self._bits.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
        keep = torch.empty(shape.numel(), dtype=torch.bool)
        np.greater_equal(draws, self._threshold, out=keep.numpy())
        return keep.view(shape)
