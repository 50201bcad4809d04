"""Compiles the kernels for real GPUs, with none present, and reports what they would use."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from txl_dist.attention.fused.configs import AttentionShape, default_configs, tile_sizes
from txl_dist.attention.fused.launch import sample_launches
from txl_dist.attention.fused.resources import resources
from txl_dist.model.ops import DTYPES

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have, by capability

# Heads, queries and keys, by head width: wt103_base, enwik8_12l, lm1b_24l and enwik8_24l.
SHAPES = {41: (10, 150, 300), 64: (8, 512, 1024), 80: (16, 32, 64), 128: (8, 768, 1536)}
HEAD_WIDTHS = tuple(SHAPES)

# A row's name: the dropout, whether in training, and which of the call's kernels.
_KERNELS = {
    "forward, dropout": (0.1, True, 0),
    "forward": (0.0, True, 0),
    "forward, inference": (0.0, False, 0),
    "backward, queries": (0.0, True, 1),
    "backward, keys": (0.0, True, 2),
    "backward, positions": (0.0, True, 3),
}


def kernel_report(
    capabilities: tuple[int, ...] = tuple(SHARED_BYTES),
    widths: tuple[int, ...] = HEAD_WIDTHS,
    dtypes: tuple[str, ...] = ("bf16", "fp16"),
) -> Iterator[dict[str, Any]]:
    """A row for each kernel in its default configuration, compiled as a run would compile it."""
    for capability, width, dtype, name in product(capabilities, widths, dtypes, _KERNELS):
        dropout, training, index = _KERNELS[name]
        sizes = SHAPES.get(width, SHAPES[64])
        shape = AttentionShape(2, *sizes, width, DTYPES[dtype], dropout, training)
        tile = tile_sizes(width, shape.queries if training else None)[0]
        config = default_configs(shape.variant, tile)[index]
        launch = sample_launches(shape, tile, torch.device("meta"))[index]
        needs = resources(launch, config, capability)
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
