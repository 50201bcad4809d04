"""The kernels' launches: their buffers, grids and arguments.

A launch is built apart from running it, so that the op, the search and the report of registers
all give Triton the same arguments.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.dropout import threshold
from txl_dist.attention.fused import kernels
from txl_dist.attention.fused.configs import KernelConfig, Shape, Variant, sample_tensors


class Inputs(NamedTuple):
    """The tensors that the kernels read. A missing memory has no rows."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_memory: Tensor
    v_memory: Tensor
    r: Tensor
    u: Tensor
    v_bias: Tensor
    first_key: Tensor


class Outputs(NamedTuple):
    """The forward kernel's results. All but `out` are for the backward pass, and else empty."""

    out: Tensor  # [B, T, H, D]
    kept: Tensor  # [B, H, key tiles, padded T, tile]
    tile_max: Tensor  # [B, H, key tiles, padded T]
    log_sum: Tensor  # [B, H, padded T]


class Gradients(NamedTuple):
    """The backward kernels' results, and the row means that one hands to the other."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_memory: Tensor
    v_memory: Tensor
    q_sums: Tensor  # [B, H, query tiles, padded D]: sums to the gradients of u and v_bias together
    u_sums: Tensor  # [B, H, key tiles, padded D]: sums to the gradient of u
    by_distance: Tensor  # [H, B * T, distances]
    mean: Tensor  # [B, H, padded T]


@dataclass(frozen=True)
class Launch:
    """One kernel with its arguments. Call it to run it."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, int]

    def __call__(self) -> None:
        with torch.cuda.device_of(self.arguments[0]):  # Triton launches on the current device
            self.kernel[(self.programs,)](*self.arguments, **self.constants)


class Layout:
    """How the queries and keys divide into tiles. `kernels` explains the padding of the keys."""

    def __init__(self, inputs: Inputs, tile: int) -> None:
        queries = inputs.q.size(2)
        memory = inputs.k_memory.size(2)
        self.query_tiles = (queries + tile - 1) // tile
        self.segment = (memory + tile - 1) // tile * tile
        self.pad = self.segment - memory
        self.keys = self.segment + inputs.k.size(2)
        self.key_tiles = (self.keys + tile - 1) // tile
        self.padding = (self.pad, self.segment, self.query_tiles * tile, self.key_tiles * tile)
        # Of the gradient by distance: the column of distance 0, and the number of columns.
        self.shift = 2 * tile - (self.keys - queries) % tile
        self.distances = self.shift + self.keys - queries + self.query_tiles * tile


def padded_width(head_width: int) -> int:
    """The power of two that a kernel computes with. A tile product needs at least 16."""
    return max(1 << (head_width - 1).bit_length(), 16)


def empty_outputs(inputs: Inputs, tile: int, keep: bool) -> Outputs:
    q = inputs.q
    B, H, T, D = q.shape
    layout = Layout(inputs, tile)
    queries = layout.query_tiles * tile if keep else 0
    return Outputs(
        q.new_empty(B, T, H, D),
        q.new_empty(B, H, layout.key_tiles, queries, tile),
        q.new_empty(B, H, layout.key_tiles, queries, dtype=torch.float32),
        q.new_empty(B, H, queries, dtype=torch.float32),
    )


def empty_by_row(x: Tensor) -> Tensor:
    """Shaped as `x`, but laid out [B, rows, H, D], as the projections want their gradients."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


def empty_gradients(inputs: Inputs, tile: int) -> Gradients:
    q = inputs.q
    B, H, T, D = q.shape
    layout = Layout(inputs, tile)
    return Gradients(
        q=empty_by_row(q),
        k=empty_by_row(inputs.k),
        v=empty_by_row(inputs.v),
        k_memory=empty_by_row(inputs.k_memory),
        v_memory=empty_by_row(inputs.v_memory),
        q_sums=q.new_empty(B, H, layout.query_tiles, padded_width(D), dtype=torch.float32),
        u_sums=q.new_empty(B, H, layout.key_tiles, padded_width(D), dtype=torch.float32),
        by_distance=q.new_zeros(H, B * T, layout.distances),  # skipped tiles are not written
        mean=q.new_empty(B, H, layout.query_tiles * tile, dtype=torch.float32),
    )


def biased_queries(q: Tensor, bias: Tensor) -> Tensor:
    """[B, T, H, D]: `q + bias`, rounded as in the forward kernel."""
    return (q.transpose(1, 2) + bias).to(q.dtype).contiguous()


def forward(
    inputs: Inputs, outputs: Outputs, seeds: Tensor | None, dropout: float, config: KernelConfig
) -> Launch:
    q, k, v, k_memory, v_memory, r, _, _, first_key = inputs
    B, H, T, D = q.shape
    layout = Layout(inputs, config.tile)
    scratch = (torch.empty_like(outputs.out), torch.empty_like(outputs.out))  # q + u, q + v_bias
    arguments = (
        *inputs, first_key if seeds is None else seeds, *outputs, *scratch,
        *_strides(q, k, v, k_memory, v_memory, r),
        T, layout.keys, r.size(1), *layout.padding,
        D**-0.5 / math.log(2), threshold(dropout), _dropout_scale(dropout), H,
    )  # fmt: skip
    flags = {"DROPOUT": dropout > 0, "KEEP": outputs.kept.numel() > 0}
    programs = B * H * layout.query_tiles
    return Launch(kernels.forward, programs, arguments, constants(D, config) | flags)


def backward_queries(
    inputs: Inputs,
    outputs: Outputs,
    d_out: Tensor,
    d: Gradients,
    dropout: float,
    config: KernelConfig,
) -> Launch:
    q, k, v, k_memory, v_memory, r, _, _, first_key = inputs
    B, H, T, D = q.shape
    layout = Layout(inputs, config.tile)
    arguments = (
        k, v, k_memory, v_memory, r, first_key, outputs.out, d_out, *outputs[1:], d.mean,
        d.q, d.q_sums, d.by_distance, *_strides(k, v, k_memory, v_memory, r),
        B, T, layout.keys, r.size(1), *layout.padding, layout.distances,
        D**-0.5, _dropout_scale(dropout), H,
    )  # fmt: skip
    programs = B * H * layout.query_tiles
    return Launch(kernels.backward_queries, programs, arguments, constants(D, config))


def backward_keys(
    inputs: Inputs,
    outputs: Outputs,
    d_out: Tensor,
    d: Gradients,
    dropout: float,
    config: KernelConfig,
) -> Launch:
    q, k, v, k_memory, v_memory, _, u, _, first_key = inputs
    B, H, T, D = q.shape
    layout = Layout(inputs, config.tile)
    arguments = (
        biased_queries(q, u), k, v, k_memory, v_memory, first_key, d_out, *outputs[1:], d.mean,
        d.k, d.v, d.k_memory, d.v_memory, d.u_sums, *_strides(k, v, k_memory, v_memory),
        T, layout.keys, *layout.padding, D**-0.5, _dropout_scale(dropout), H,
    )  # fmt: skip
    programs = B * H * layout.key_tiles
    return Launch(kernels.backward_keys, programs, arguments, constants(D, config))


def sample_launches(
    variant: Variant, shape: Shape, config: KernelConfig, device: torch.device
) -> list[Launch]:
    """The variant's launches, in order, on random tensors."""
    q, k, v, r, u, v_bias, *memory = sample_tensors(variant, shape, device)
    k_memory, v_memory = memory or (k[:, :, :0], v[:, :, :0])
    first_key = torch.zeros(shape.lanes, shape.queries, dtype=torch.int32, device=device)
    inputs = Inputs(q, k, v, k_memory, v_memory, r, u, v_bias, first_key)
    seeds = torch.arange(shape.lanes, dtype=torch.int32, device=device)
    dropout = 0.1 if variant.dropout else 0.0
    outputs = empty_outputs(inputs, config.tile, variant.training)
    launches = [forward(inputs, outputs, seeds, dropout, config)]
    if variant.training:
        d_out = torch.randn_like(outputs.out)
        rest = (d_out, empty_gradients(inputs, config.tile), dropout, config)
        launches.append(backward_queries(inputs, outputs, *rest))
        launches.append(backward_keys(inputs, outputs, *rest))
    return launches


def constants(head_width: int, config: KernelConfig) -> dict[str, int]:
    """A kernel's compile-time arguments and launch options."""
    return {
        "D": head_width,
        "WIDTH": padded_width(head_width),
        "N": config.tile,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for x in tensors for stride in x.stride()[:-1]]


def _dropout_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
