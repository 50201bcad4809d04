"""The kernels' tile sizes, warps and stages: the defaults, and those that a search has chosen."""

from typing import NamedTuple

import torch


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
