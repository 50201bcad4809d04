"""Compares the kernels with the plain implementation, on random inputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from txl_dist.attention.fused import triton_attention
from txl_dist.attention.fused.configs import AttentionShape, sample_tensors
from txl_dist.attention.plain import plain_attention

# The largest error allowed, as a share of the result's norm: a few of the type's roundings.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 5e-3}


def check_kernel(shape: AttentionShape, device: torch.device) -> float:
    """The worst relative error of the output and the gradients. Raises if it is too large."""
    # Two show one lane reading another's. A third gives `backward_positions` a sum over lanes.
    lanes = 3 if shape.training else 2
    tensors = sample_tensors(shape._replace(lanes=lanes), device)
    if not shape.training:  # as with `clamp_len`, the farthest keys have no position term
        tensors[3] = tensors[3][:, shape.keys // 3 :]
    # The first lane's memory is full, and the others' are not yet.
    first_key = torch.arange(lanes, device=device) * ((shape.keys - shape.queries) // 3)
    first_key = first_key[:, None].expand(-1, shape.queries)
    seeds = torch.arange(1, lanes + 1, dtype=torch.int32, device=device)

    def results(attention: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(shape.training) for x in tensors]
        out = attention(*inputs[:6], first_key, shape.dropout, seeds, tuple(inputs[6:]) or None)
        gradients = torch.autograd.grad(out, inputs, out.detach()) if shape.training else ()
        return [out.detach(), *gradients]

    actual = results(triton_attention, shape.dtype)
    pairs = zip(actual, results(plain_attention, torch.float32), strict=True)
    errors = [float((a.float() - b).norm() / (b.norm() + 1e-3)) for a, b in pairs]
    worst = max(math.inf if math.isnan(error) else error for error in errors)
    if worst > TOLERANCE[shape.dtype]:
        raise ArithmeticError(f"it is off by {worst:.2g} of the plain result")
    return worst
