"""Dropout masks for the CPU, where torch's own spends most of its time drawing numbers."""

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16


class DropoutMasks:
    """Draws 16 random bits an element, so the rate is rounded to a multiple of 1/65,536.

    The seed comes from torch's generator: reseeding and activation checkpointing work as usual.
    """

    def __init__(self, rate: float) -> None:
        self._threshold = min(round(rate * LEVELS), LEVELS - 1)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))
        self.scale = LEVELS / (LEVELS - self._threshold)

    def keep(self, shape: torch.Size) -> Tensor:
        """int8: 1 where an element stays, 0 where it is dropped."""
        draws = self._bits.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
        keep = torch.empty(shape.numel(), dtype=torch.int8)
        np.greater_equal(draws, self._threshold, out=keep.numpy().view(bool))
        return keep.view(shape)
