"""The kernels as torch custom ops, which autograd, `torch.compile` and checkpointing understand."""

from typing import Any

import torch
from torch import Tensor

from txl_dist.attention.fused import launch
from txl_dist.attention.fused.configs import KernelConfig, Variant, configs_for
from txl_dist.attention.fused.launch import Inputs, Outputs
from txl_dist.attention.plain import KeysAndValues

# Offsets within a tile are 32-bit, and this leaves room for 128 rows.
ROW_STRIDE_LIMIT = 2**24


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    dropout: float,
    seeds: Tensor | None = None,
    memory: KeysAndValues | None = None,
) -> Tensor:
    """`attend` through the kernels."""
    if memory is None:
        memory = (k.detach()[:, :, :0], v.detach()[:, :, :0])
    tensors = (q, k, v, memory[0].to(k.dtype), memory[1].to(v.dtype), r, u, v_bias)
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if dropout and seeds is None:
        # Drawn on the device from torch's generator, so a recomputation drops the same scores.
        seeds = torch.randint(-(2**31), 2**31, (q.size(0),), device=q.device).to(torch.int32)
    # Passed as an argument, because the tile size decides the shapes that a compiled graph holds.
    configs = configs_for(Variant(q.size(3), q.dtype, dropout > 0, keep))
    numbers = [number for config in configs for number in config]
    out, *_ = _forward(*tensors, first_key.to(torch.int32), seeds, dropout, keep, numbers)
    return out.transpose(1, 2)


def _readable(*tensors: Tensor) -> Inputs:
    """The inputs, copied only where the kernels cannot follow their strides."""
    strided = [
        x if x.stride(-1) == 1 and x.stride(-2) < ROW_STRIDE_LIMIT else x.contiguous()
        for x in tensors[:6]
    ]
    inputs = Inputs(*strided, *(x.contiguous() for x in tensors[6:]))
    if inputs.k_memory.size(2) == 0:
        # An empty tensor's strides are arbitrary, and odd ones would compile to unaligned loads.
        return inputs._replace(k_memory=inputs.k[:, :, :0], v_memory=inputs.v[:, :, :0])
    return inputs


@torch.library.custom_op("txl_dist::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_memory: Tensor,
    v_memory: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    seeds: Tensor | None,
    dropout: float,
    keep: bool,
    configs: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = _readable(q, k, v, k_memory, v_memory, r, u, v_bias, first_key)
    config = KernelConfig(*configs[:3])
    outputs = launch.empty_outputs(inputs, config.tile, keep)
    if seeds is not None:
        seeds = seeds.expand(q.size(0)).contiguous()
    launch.forward(inputs, outputs, seeds, dropout, config)()
    return (*outputs,)


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *tensors, _, _, keep, configs = arguments
    return (*launch.empty_outputs(Inputs(*tensors), configs[0], keep),)


@torch.library.custom_op("txl_dist::attention_backward", mutates_args=())
def _backward(
    d_out: Tensor, given: list[Tensor], results: list[Tensor], dropout: float, configs: list[int]
) -> list[Tensor]:
    inputs = _readable(*given)
    outputs = Outputs(*(x.contiguous() for x in results))
    d_out = d_out.contiguous()
    tile = configs[0]
    d = launch.empty_gradients(inputs, tile)
    launch.backward_queries(inputs, outputs, d_out, d, dropout, KernelConfig(*configs[3:6]))()
    launch.backward_keys(inputs, outputs, d_out, d, dropout, KernelConfig(*configs[6:9]))()

    # One product sums over lanes and queries, in a fixed order.
    q_position = launch.biased_queries(inputs.q, inputs.v_bias)
    by_distance = d.by_distance.mT @ q_position.flatten(0, 1).transpose(0, 1)
    shift = launch.Layout(inputs, tile).shift
    used = min(inputs.r.size(1), inputs.k_memory.size(2) + inputs.k.size(2))
    d_r = inputs.r.new_zeros(inputs.r.shape)
    d_r[:, -used:] = by_distance[:, shift : shift + used].flip(1)

    # q's gradient is a content term plus a position term. Summed, they are u's and v_bias's.
    width = inputs.q.size(3)
    both = d.q_sums[..., :width].sum((0, 2))
    content = d.u_sums[..., :width].sum((0, 2))
    d_u = content.to(inputs.u.dtype)
    d_v_bias = (both - content).to(inputs.v_bias.dtype)
    return [d.q, d.k, d.v, d.k_memory, d.v_memory, d_r, d_u, d_v_bias]


@_backward.register_fake
def _backward_shapes(d_out: Tensor, given: list[Tensor], *others: Any) -> list[Tensor]:
    return [*map(launch.empty_by_row, given[:5]), *(x.new_empty(x.shape) for x in given[5:8])]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _, ctx.dropout, _, ctx.configs = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # zeros the size of the kept weights


def _differentiate(ctx: Any, d_out: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    gradients = _backward(d_out, saved[:9], saved[9:], ctx.dropout, ctx.configs)
    return (*gradients, None, None, None, None, None)


_forward.register_autograd(_differentiate, setup_context=_remember)
