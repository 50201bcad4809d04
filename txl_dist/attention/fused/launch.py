"""The kernels' launches: their buffers, grids and arguments.

A launch is built apart from running it, so that the op, the autotuner and the report of registers
all give Triton the same arguments.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.dropout import threshold
from txl_dist.attention.fused import kernels
from txl_dist.attention.fused.configs import AttentionShape, KernelConfig, sample_tensors

# `backward_positions` splits the lanes into groups until it has about this many programs.
ENOUGH_PROGRAMS = 256
MOST_COMPILED = 1000  # keys in `_compiled`; in inference, lengths vary from call to call

_compiled: dict[tuple[Any, ...], Any] = {}


class Keys(NamedTuple):
    """What the queries attend to. A missing memory has no rows."""

    k: Tensor
    v: Tensor
    k_memory: Tensor
    v_memory: Tensor
    r: Tensor
    first_key: Tensor


class Outputs(NamedTuple):
    """The forward kernel's results. All but `out` are for the backward pass."""

    out: Tensor  # [B, T, H, D]
    kept: Tensor  # [B, H, key tiles, padded T, tile]; this and the next two are empty in inference
    tile_max: Tensor  # [B, H, key tiles, padded T]
    log_sum: Tensor  # [B, H, padded T]
    q_content: Tensor  # [B, T, H, D]: q + u
    q_position: Tensor  # [B, T, H, D]: q + v_bias


class Gradients(NamedTuple):
    """The backward kernels' results. The last three are partial sums, in fp32."""

    q: Tensor  # [B, rows, H, D], as are the next four, since the projections want that layout
    k: Tensor
    v: Tensor
    k_memory: Tensor
    v_memory: Tensor
    r: Tensor  # [groups of lanes, P, H, D]
    u: Tensor  # [B, H, key tiles, padded D]
    v_bias: Tensor  # [groups of lanes, H, bands, padded D]


class Launch(NamedTuple):
    """One kernel with its arguments. Call it with a configuration of the same tile size."""

    kernel: Any
    programs: int
    tensors: tuple[Tensor, ...]
    numbers: tuple[float, ...]

    def __call__(self, config: KernelConfig) -> None:
        # Triton needs longer to find its compiled kernel than to launch it. This key holds all
        # that it specialises on: the numbers, and each tensor's type and alignment.
        pointers = [(x.dtype, x.data_ptr() % 16) for x in self.tensors]
        key = (self.kernel.fn, config, self.tensors[0].get_device(), self.numbers, *pointers)
        grid = (self.programs, 1, 1)
        if compiled := _compiled.get(key):
            compiled[grid](*self.tensors, *self.numbers)
            return
        if len(_compiled) > MOST_COMPILED:
            _compiled.clear()
        options = {"num_warps": config.warps, "num_stages": config.stages}
        _compiled[key] = self.kernel[grid](*self.tensors, *self.numbers, **options)


class Layout:
    """How the queries and keys divide into tiles. `kernels` explains the padding of the keys."""

    def __init__(self, queries: int, keys: Keys, tile: int) -> None:
        self.lanes, self.heads, rows, self.width = keys.k.shape
        memory = keys.k_memory.size(2)
        self.tile = tile
        self.queries = queries
        self.query_tiles = (queries + tile - 1) // tile
        self.segment = (memory + tile - 1) // tile * tile
        self.pad = self.segment - memory
        self.keys = self.segment + rows
        self.key_tiles = (self.keys + tile - 1) // tile
        self.padded = (self.query_tiles * tile, self.key_tiles * tile)
        self.distances = keys.r.size(1)
        self.bands = (self.distances + (queries - self.keys) % tile + tile - 1) // tile
        # From three lanes up some group has several, so that `check_kernel` covers their sum.
        most_groups = self.lanes if self.lanes < 3 else self.lanes - 1
        self.groups = min(most_groups, ENOUGH_PROGRAMS // (self.heads * self.bands) + 1)
        # A power of two, and at least the 16 that a tile product needs.
        self.padded_width = max(1 << (int(self.width) - 1).bit_length(), 16)
        self.constants = (self.heads, self.width, self.padded_width, tile)


def empty_outputs(q: Tensor, layout: Layout, keep: bool) -> Outputs:
    B, H, T, D = q.shape
    queries = layout.padded[0] if keep else 0
    return Outputs(
        q.new_empty(B, T, H, D),
        q.new_empty(B, H, layout.key_tiles, queries, layout.tile),
        q.new_empty(B, H, layout.key_tiles, queries, dtype=torch.float32),
        q.new_empty(B, H, queries, dtype=torch.float32),
        q.new_empty(B, T, H, D),
        q.new_empty(B, T, H, D),
    )


def empty_gradients(d_out: Tensor, keys: Keys, layout: Layout) -> Gradients:
    B, _, H, D = d_out.shape
    new = d_out.new_empty
    return Gradients(
        new(d_out.shape),
        new(B, keys.k.size(2), H, D),
        new(B, keys.k.size(2), H, D),
        new(B, keys.k_memory.size(2), H, D),
        new(B, keys.k_memory.size(2), H, D),
        new(layout.groups, layout.distances, H, D, dtype=torch.float32),
        new(B, H, layout.key_tiles, layout.padded_width, dtype=torch.float32),
        new(layout.groups, H, layout.bands, layout.padded_width, dtype=torch.float32),
    )


def forward(
    q: Tensor,
    u: Tensor,
    v_bias: Tensor,
    keys: Keys,
    outputs: Outputs,
    layout: Layout,
    seeds: Tensor | None,
    dropout: float,
) -> Launch:
    *rows, r, first_key = keys
    tensors = (q, *rows, r, u, v_bias, first_key, first_key if seeds is None else seeds, *outputs)
    numbers = (
        *_strides([q, *rows, r]),
        layout.queries, layout.keys, layout.distances, layout.pad, layout.segment, *layout.padded,
        layout.width**-0.5 / math.log(2), threshold(dropout), _dropout_scale(dropout),
        *layout.constants, dropout > 0, outputs.kept.numel() > 0,
    )  # fmt: skip
    programs = layout.lanes * layout.heads * layout.query_tiles
    return Launch(kernels.forward, programs, tensors, numbers)


def backward(
    d_out: Tensor, keys: Keys, outputs: Outputs, d: Gradients, layout: Layout, dropout: float
) -> list[Launch]:
    """The launches for the queries, the keys and the positions, which must run in that order."""
    *rows, r, first_key = keys
    out, *weights, q_content, q_position = outputs
    B, T, H, _ = out.shape
    K = layout.keys
    P = layout.distances
    # The first kernel hands these two to the others.
    mean = torch.empty_like(outputs.log_sum)
    d_bands = out.new_empty(B, H, layout.key_tiles + 1, layout.padded[0], layout.tile)

    strides = _strides(rows)
    r_strides = r.stride()[:2]
    rest = (layout.pad, layout.segment, *layout.padded, layout.width**-0.5, _dropout_scale(dropout))
    queries = Launch(
        kernels.backward_queries,
        B * H * layout.query_tiles,
        (*keys, out, d_out, *weights, mean, d.q, d_bands),
        (*strides, *r_strides, T, K, P, *rest, *layout.constants),
    )
    keys_and_values = Launch(
        kernels.backward_keys,
        B * H * layout.key_tiles,
        (q_content, *rows, first_key, d_out, *weights, mean, d.k, d.v, d.k_memory, d.v_memory, d.u),
        (*strides, T, K, *rest, *layout.constants),
    )
    sizes = (B, T, K, P, layout.pad, *layout.padded, layout.bands, layout.groups)
    positions = Launch(
        kernels.backward_positions,
        layout.groups * H * layout.bands,
        (q_position, r, first_key, d_bands, d.r, d.v_bias),
        (*r_strides, *sizes, *layout.constants),
    )
    return [queries, keys_and_values, positions]


def sample_launches(shape: AttentionShape, tile: int, device: torch.device) -> list[Launch]:
    """A call's launches, in order, on random tensors."""
    q, k, v, r, u, v_bias, *memory = sample_tensors(shape, device)
    k_memory, v_memory = memory or (k[:, :, :0], v[:, :, :0])
    first_key = torch.zeros(shape.lanes, shape.queries, dtype=torch.int32, device=device)
    keys = Keys(k, v, k_memory, v_memory, r, first_key)
    layout = Layout(shape.queries, keys, tile)
    seeds = torch.arange(shape.lanes, dtype=torch.int32, device=device)
    outputs = empty_outputs(q, layout, shape.training)
    launches = [forward(q, u, v_bias, keys, outputs, layout, seeds, shape.dropout)]
    if shape.training:
        d_out = torch.randn_like(outputs.out)
        d = empty_gradients(d_out, keys, layout)
        launches += backward(d_out, keys, outputs, d, layout, shape.dropout)
    return launches


def _strides(tensors: Sequence[Tensor]) -> list[int]:
    return [stride for x in tensors for stride in x.stride()[:-1]]


def _dropout_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
