"""Padding for matrix products. Tensor cores need rows that are multiples of 16 bytes.

The adaptive softmax has sizes that are not, such as a head of 60,003 entries or a tail 20 wide.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.model.ops import Linear

ALIGNMENT = 8  # elements


def needs_alignment(x: Tensor) -> bool:
    """Only in training on a GPU. For one token, copying a weight costs more than its product."""
    return x.is_cuda and torch.is_grad_enabled()


def padded(x: Tensor, rows: bool = False, value: float = 0.0) -> Tensor:
    """`x` with its last axis aligned, and with `rows` also the one before."""
    padding = [amount for size in x.shape[::-1][: 1 + rows] for amount in (0, -size % ALIGNMENT)]
    return F.pad(x, padding, value=value) if any(padding) else x


def aligned_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, computed at aligned sizes."""
    out = F.linear(padded(x), padded(weight, rows=True), None if bias is None else padded(bias))
    return out if out.size(-1) == len(weight) else out[..., : len(weight)]


class AlignedLinear(Linear):
    """A `Linear` that pads its operands where that pays."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if needs_alignment(x):
            return aligned_product(x, self.weight, self.bias)
        return super().forward(x)
