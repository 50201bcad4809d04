"""The kernels' tile sizes, warps and stages, and sample inputs to compile and time them on."""

from typing import NamedTuple

import torch
from torch import Tensor


class KernelConfig(NamedTuple):
    """A tile's side, and the warps and pipeline stages of one kernel."""

    tile: int
    warps: int
    stages: int


class Variant(NamedTuple):
    """What the kernels are compiled for. Lengths and batch sizes are not part of it."""

    head_width: int
    dtype: torch.dtype
    dropout: bool
    training: bool


class Shape(NamedTuple):
    """The sizes of a call. `keys` counts the memory too."""

    lanes: int
    heads: int
    queries: int
    keys: int


# For `forward`, `backward_queries` and `backward_keys`, or in inference for the first alone. They
# share a tile size, because the backward kernels read the forward kernel's tiles.
Configs = tuple[KernelConfig, ...]

tuned: dict[Variant, Configs] = {}


def default_configs(variant: Variant) -> Configs:
    """Configurations that do not spill on sm_90 at the presets' shapes. None was timed.

    Four warps are preferred: eight compute each score of a 64-row tile twice.
    """
    width = variant.head_width
    if width > 128:  # larger tiles would not fit in shared memory
        configs: Configs = (KernelConfig(32, 4, 1),) * 3
    elif width > 64:
        configs = (KernelConfig(64, 4, 1), KernelConfig(64, 4, 2), KernelConfig(64, 4, 2))
    elif width % 16 and not variant.training:  # rows are unaligned, and four warps spill
        configs = (KernelConfig(64, 8, 2),)
    else:
        configs = (KernelConfig(64, 4, 2),) * 3
    return configs if variant.training else configs[:1]


def configs_for(variant: Variant) -> Configs:
    """The search's choice in this process, if there was one, or else the default."""
    return tuned.get(variant) or default_configs(variant)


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
