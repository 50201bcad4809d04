"""Dropout masks for the CPU, where torch's own spends most of its time drawing numbers."""

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 16


def quantised_rate(rate: float) -> tuple[int, float]:
    """The 16-bit draw below which an element is dropped, and the scale for those that stay."""
    threshold = min(round(rate * LEVELS), LEVELS - 1)
    return threshold, LEVELS / (LEVELS - threshold)


class DropoutMasks:
    """Draws 16 random bits an element, so the rate is rounded to a multiple of 1/65,536.

    The seed comes from torch's generator: reseeding and activation checkpointing work as usual.
    """

    def __init__(self, rate: float) -> None:
        self._threshold, self.scale = quantised_rate(rate)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))

    def keep(self, shape: torch.Size) -> Tensor:
        """int8: 1 where an element stays, 0 where it is dropped."""
        draws = self._bits.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
        keep = torch.empty(shape.numel(), dtype=torch.int8)
        np.greater_equal(draws, self._threshold, out=keep.numpy().view(bool))
        return keep.view(shape)
