"""The kernels as torch custom ops, which autograd, `torch.compile` and checkpointing understand.

An op only allocates and launches. Sums and casts stay outside, where the compiler can fuse them.
"""

from typing import Any

import torch
from torch import Tensor

from txl_dist.attention.fused import launch
from txl_dist.attention.fused.configs import KernelConfig, Variant, configs_for
from txl_dist.attention.fused.launch import Gradients, Keys, Layout, Outputs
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
    tensors = (q, u, v_bias, k, v, memory[0].to(k.dtype), memory[1].to(v.dtype), r)
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if dropout and seeds is None:
        # Drawn on the device from torch's generator, so a recomputation drops the same scores.
        seeds = torch.randint(-(2**31), 2**31, (q.size(0),), device=q.device).to(torch.int32)
    if seeds is not None:
        seeds = seeds.expand(q.size(0))
    # Passed as an argument, because the tile size decides the shapes that a compiled graph holds.
    configs = configs_for(Variant(q.size(3), q.dtype, dropout > 0, keep))
    numbers = [number for config in configs for number in config]
    first_key = first_key.to(torch.int32)
    out, *_ = torch.ops.txl_dist.attention(*tensors, first_key, seeds, dropout, keep, numbers)
    return out.transpose(1, 2)


def _readable(x: Tensor) -> Tensor:
    """The tensor, copied only if the kernels cannot follow its strides."""
    *_, row, column = x.stride()
    return x if column == 1 and row < ROW_STRIDE_LIMIT else x.contiguous()


def _readable_keys(keys: Keys) -> Keys:
    k, v, k_memory, v_memory, r = map(_readable, keys[:-1])
    if k_memory.size(2) == 0:
        # An empty tensor's strides are arbitrary, and odd ones would compile to unaligned loads.
        k_memory, v_memory = k[:, :, :0], v[:, :, :0]
    return Keys(k, v, k_memory, v_memory, r, keys.first_key.contiguous())


def _configs_from(numbers: list[int]) -> list[KernelConfig]:
    """An op takes only a flat list of integers."""
    return [KernelConfig(*numbers[i : i + 3]) for i in range(0, len(numbers), 3)]


def _forward(q: Tensor, u: Tensor, v_bias: Tensor, *arguments: Any) -> Outputs:
    *tensors, seeds, dropout, keep, numbers = arguments
    config = _configs_from(numbers)[0]
    keys = _readable_keys(Keys(*tensors))
    layout = Layout(q.size(2), keys, config.tile)
    outputs = launch.empty_outputs(q, layout, keep)
    queries = (_readable(q), u.contiguous(), v_bias.contiguous())
    seeds = None if seeds is None else seeds.contiguous()
    with torch.cuda.device_of(q):  # Triton launches on the current device
        launch.forward(*queries, keys, outputs, layout, seeds, dropout)(config)
    return outputs


def _forward_shapes(q: Tensor, u: Tensor, v_bias: Tensor, *arguments: Any) -> Outputs:
    *tensors, _seeds, _dropout, keep, numbers = arguments
    layout = Layout(q.size(2), Keys(*tensors), _configs_from(numbers)[0].tile)
    return launch.empty_outputs(q, layout, keep)


def _backward(
    d_out: Tensor, key_list: list[Tensor], results: list[Tensor], dropout: float, numbers: list[int]
) -> Gradients:
    _, *configs = _configs_from(numbers)
    d_out = d_out.contiguous()
    keys = _readable_keys(Keys(*key_list))
    outputs = Outputs(*(x.contiguous() for x in results))
    layout = Layout(d_out.size(1), keys, configs[0].tile)
    d = launch.empty_gradients(d_out, keys, layout)
    kernels = launch.backward(d_out, keys, outputs, d, layout, dropout)
    with torch.cuda.device_of(d_out):
        for kernel, config in zip(kernels, configs, strict=True):
            kernel(config)
    return d


def _backward_shapes(
    d_out: Tensor, key_list: list[Tensor], results: list[Tensor], dropout: float, numbers: list[int]
) -> Gradients:
    keys = Keys(*key_list)
    layout = Layout(d_out.size(1), keys, _configs_from(numbers)[0].tile)
    return launch.empty_gradients(d_out, keys, layout)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _q, _u, _v_bias, *keys, _seeds, ctx.dropout, _keep, ctx.configs = inputs
    ctx.save_for_backward(*keys, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # zeros the size of the kept weights


def _differentiate(ctx: Any, d_out: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    keys, outputs = saved[: len(Keys._fields)], saved[len(Keys._fields) :]
    backward = torch.ops.txl_dist.attention_backward
    d = Gradients(*backward(d_out, keys, outputs, ctx.dropout, ctx.configs))
    d_q, *d_rows = (x.transpose(1, 2) for x in (d.q, d.k, d.v, d.k_memory, d.v_memory))
    d_u, d_v_bias = (x.sum((0, 2))[:, : d_out.size(3)] for x in (d.u, d.v_bias))
    d_r = d.r.sum(0).to(d_out.dtype).transpose(0, 1)
    return d_q, d_u, d_v_bias, *d_rows, d_r, None, None, None, None, None


# `torch.library.custom_op` would wrap each call in checks that cost as much as the launches.
_OPS = torch.library.Library("txl_dist", "FRAGMENT")
_OPS.define(
    "attention(Tensor q, Tensor u, Tensor v_bias, Tensor k, Tensor v, Tensor k_memory, "
    "Tensor v_memory, Tensor r, Tensor first_key, Tensor? seeds, float dropout, bool keep, "
    f"int[] configs) -> ({', '.join(['Tensor'] * len(Outputs._fields))})"
)
_OPS.define(
    "attention_backward(Tensor d_out, Tensor[] keys, Tensor[] outputs, float dropout, "
    f"int[] configs) -> ({', '.join(['Tensor'] * len(Gradients._fields))})"
)
_OPS.impl("attention", _forward, "CompositeExplicitAutograd")
_OPS.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("txl_dist::attention", _forward_shapes, lib=_OPS)
torch.library.register_fake("txl_dist::attention_backward", _backward_shapes, lib=_OPS)
torch.library.register_autograd(
    "txl_dist::attention", _differentiate, setup_context=_remember, lib=_OPS
)
