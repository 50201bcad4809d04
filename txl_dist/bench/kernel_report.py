"""Compiles the kernels for real GPUs, with none present, and reports what they would use."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from txl_dist.attention.fused.configs import Shape, Variant, default_configs
from txl_dist.attention.fused.launch import sample_launches
from txl_dist.attention.fused.resources import resources
from txl_dist.model.ops import DTYPES

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have, by capability

# By head width: wt103_base, enwik8_12l, lm1b_24l and enwik8_24l.
SHAPES = {
    41: Shape(lanes=2, heads=10, queries=150, keys=300),
    64: Shape(lanes=2, heads=8, queries=512, keys=1024),
    80: Shape(lanes=2, heads=16, queries=32, keys=64),
    128: Shape(lanes=2, heads=8, queries=768, keys=1536),
}
HEAD_WIDTHS = tuple(SHAPES)

# A row's name: whether with dropout, whether in training, and which of the variant's kernels.
_KERNELS = {
    "forward, dropout": (True, True, 0),
    "forward": (False, True, 0),
    "forward, inference": (False, False, 0),
    "backward, queries": (False, True, 1),
    "backward, keys": (False, True, 2),
}


def kernel_report(
    capabilities: tuple[int, ...] = tuple(SHARED_BYTES),
    widths: tuple[int, ...] = HEAD_WIDTHS,
    dtypes: tuple[str, ...] = ("bf16", "fp16"),
) -> Iterator[dict[str, Any]]:
    """A row for each kernel in its default configuration, compiled as a run would compile it."""
    for capability, width, dtype, name in product(capabilities, widths, dtypes, _KERNELS):
        dropout, training, index = _KERNELS[name]
        variant = Variant(width, DTYPES[dtype], dropout, training)
        config = default_configs(variant)[index]
        shape = SHAPES.get(width, SHAPES[64])
        launch = sample_launches(variant, shape, config, torch.device("meta"))[index]
        needs = resources(launch, capability)
        yield {
            "kernel": name,
            "target": f"sm_{capability}",
            "head_width": width,
            "dtype": dtype,
            **config._asdict(),
            "shared_bytes": needs.shared_bytes,
            "fits": needs.shared_bytes <= SHARED_BYTES[capability],
            "registers": needs.registers,
            "spilled_bytes": needs.spilled_bytes,
        }
