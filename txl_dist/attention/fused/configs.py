"""The kernels' tile sizes, warps and stages, and sample inputs to compile and time them on."""

from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_HEAD = 256  # wider tiles would not fit in shared memory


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


class AttentionShape(NamedTuple):
    """The attention that a run will compute. `keys` counts the memory too."""

    lanes: int
    heads: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    dropout: float = 0.0
    training: bool = False

    @property
    def variant(self) -> Variant:
        return Variant(self.width, self.dtype, self.dropout > 0, self.training)


# For `forward` and the three backward kernels, or in inference for the first alone. They share a
# tile size, because the backward kernels read the forward kernel's tiles.
Configs = tuple[KernelConfig, ...]

tuned: dict[Variant, Configs] = {}


def tile_sizes(head_width: int, queries: int | None = None) -> tuple[int, ...]:
    """The tile sizes that suit a shape, best first. The smaller needs less shared memory."""
    is_short = queries is not None and queries <= 32  # most of a larger tile would be padding
    return (32,) if head_width > 128 or is_short else (64, 32)


def default_configs(variant: Variant, tile: int | None = None) -> Configs:
    """Configurations that fit on sm_80 and sm_90 at the presets' shapes. None was timed.

    Four warps are preferred: eight compute each score of a 64-row tile twice.
    """
    width = variant.head_width
    tile = tile or tile_sizes(width)[0]
    if not variant.training and width < 64 and width % 16:  # rows are unaligned, and four spill
        return (KernelConfig(tile, 8, 2),)
    forward = KernelConfig(tile, 4, 1 if width > 64 else 2)
    backward = KernelConfig(tile, 4, 1 if width > 128 else 2)
    return (forward, backward, backward, backward) if variant.training else (forward,)


def configs_for(variant: Variant) -> Configs:
    """The choice of this process's trial, if there was one, or else the default."""
    return tuned.get(variant) or default_configs(variant)


def sample_tensors(shape: AttentionShape, device: torch.device) -> list[Tensor]:
    """q, k, v, r, u and v_bias; then, in training with a memory, the memory's k and v.

    In training they are views of a layer's projections. In inference k, v and r come from caches.
    """
    B, H, T, K, D, *_ = shape

    def randn(*size: int) -> Tensor:
        return torch.randn(size, device=device).to(shape.dtype)

    def projected(rows: int) -> tuple[Tensor, ...]:
        return randn(B, rows, 2, H, D).permute(2, 0, 3, 1, 4).unbind()

    q = randn(B, T, H, D).transpose(1, 2)
    if not shape.training:
        return [q, *randn(2, H, B, K, D).transpose(1, 2), randn(H, K, D), *randn(2, H, D)]
    memory = projected(K - T) if K > T else ()
    return [q, *projected(T), randn(K, H, D).transpose(0, 1), *randn(2, H, D), *memory]
