"""Random inputs with the strides of a real run, for which the kernels are compiled."""

import torch
from torch import Tensor

from txl_dist.attention.fused.configs import Shape, Variant


def sample_tensors(variant: Variant, shape: Shape, device: torch.device) -> list[Tensor]:
    """q, k, v, r, u and v_bias; then, in training with a memory, the memory's k and v.

    In training they are views of a layer's projections. In inference k, v and r come from caches.
    """
    B, H, T, K = shape
    D = variant.head_width

    def randn(*size: int) -> Tensor:
        return torch.randn(size, device=device).to(variant.dtype)

    def projected(rows: int) -> tuple[Tensor, ...]:
        return randn(B, rows, 2, H, D).permute(2, 0, 3, 1, 4).unbind()

    q = randn(B, T, H, D).transpose(1, 2)
    if not variant.training:
        return [q, *randn(2, H, B, K, D).transpose(1, 2), randn(H, K, D), *randn(2, H, D)]
    memory = projected(K - T) if K > T else ()
    return [q, *projected(T), randn(K, H, D).transpose(0, 1), *randn(2, H, D), *memory]
