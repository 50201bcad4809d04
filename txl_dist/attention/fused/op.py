"""The kernels as torch custom ops, which autograd, `torch.compile` and checkpointing understand."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from txl_dist.attention.fused import kernels

TILE = 64


def quantised_rate(rate: float) -> tuple[int, float]:
    threshold = min(round(rate * 65536), 65535)
    return threshold, 65536 / (65536 - threshold)


def constants(head_width: int) -> dict[str, int]:
    """What a kernel is compiled for. The launch options are reasoned from its spills, not timed."""
    width = max(triton.next_power_of_2(head_width), 16)
    return {
        "D": head_width,
        "WIDTH": width,
        "N": TILE,
        "num_warps": 8 if width > 64 else 4,
        "num_stages": 2,
    }


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    dropout: float,
) -> Tensor:
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, r, u, v_bias))
    # Drawn on the device from torch's generator, so a recomputation drops the same scores.
    seed = torch.randint(2**62, (1,), device=q.device) if dropout else None
    first_key = first_key.to(torch.int32).contiguous()
    out, *_ = _forward(q, k, v, r, u, v_bias, first_key, seed, dropout, keep)
    return out.transpose(1, 2)


def _padded(length: int) -> int:
    return (length + TILE - 1) // TILE * TILE


def _with_dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _outputs(q: Tensor, k: Tensor, keep: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (B, H, T, D), keys = q.shape, _padded(k.size(2))
    queries = _padded(T) if keep else 0
    return (
        q.new_empty(B, T, H, D),
        q.new_empty(B, H, queries, keys),
        q.new_empty(B, H, keys // TILE, queries, dtype=torch.float32),
        q.new_empty(B, H, queries, dtype=torch.float32),
    )


@torch.library.custom_op("txl_dist::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    seed: Tensor | None,
    dropout: float,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v, r = _with_dense_rows(q, k, v, r)
    (B, H, T, D), K, outputs = q.shape, k.size(2), _outputs(q, k, keep)
    drop_below, dropout_scale = quantised_rate(dropout)
    with torch.cuda.device_of(q):  # Triton launches on the current device
        kernels.forward[(B * H * _padded(T) // TILE,)](
            q, k, v, r, u.contiguous(), v_bias.contiguous(), first_key.contiguous(),
            first_key if seed is None else seed, *outputs,
            *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *r.stride()[:2],
            H, T, K, r.size(1), _padded(T), _padded(K), D**-0.5 / math.log(2),
            drop_below, dropout_scale,
            DROPOUT=seed is not None, KEEP=keep, **constants(D),
        )  # fmt: skip
    return outputs


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _outputs(q, k, keep=others[-1])


@torch.library.custom_op("txl_dist::attention_backward", mutates_args=())
def _backward(
    d_out: Tensor, inputs: list[Tensor], outputs: list[Tensor], dropout: float
) -> list[Tensor]:
    q, k, v, r, u, v_bias, first_key = _with_dense_rows(*inputs)
    out, *kept = (x.contiguous() for x in outputs)
    (B, H, T, D), K, P = q.shape, k.size(2), r.size(1)
    d_out, first_key, options = d_out.contiguous(), first_key.contiguous(), constants(D)
    scales, padded = (D**-0.5, quantised_rate(dropout)[1]), (_padded(T), _padded(K))
    mean, tiles = torch.empty_like(kept[-1]), padded[0] // TILE

    d_q, d_k, d_v, d_r, d_u, d_v_bias = gradients = _gradients(inputs)
    d_biases = mean.new_empty(B, H, tiles, 2, options["WIDTH"])
    shift = 2 * TILE - (K - T) % TILE  # column `shift` is distance 0
    d_by_distance = q.new_zeros(H, B * T, shift + K - T + padded[0])
    with torch.cuda.device_of(q):
        kernels.backward_queries[(B * H * tiles,)](
            k, v, r, first_key, out, d_out, *kept, mean, d_q, d_biases, d_by_distance,
            *k.stride()[:3], *v.stride()[:3], *r.stride()[:2],
            B, H, T, K, P, *padded, d_by_distance.size(2), *scales, **options,
        )  # fmt: skip
    q_content, q_position = ((q.transpose(1, 2) + b).to(q.dtype).contiguous() for b in (u, v_bias))
    with torch.cuda.device_of(q):
        kernels.backward_keys[(B * H * padded[1] // TILE,)](
            q_content, v, first_key, d_out, *kept, mean, d_k, d_v,
            *v.stride()[:3], H, T, K, *padded, *scales, **options,
        )  # fmt: skip

    # One product sums over lanes and queries, in a fixed order.
    used = min(P, K)
    by_distance = d_by_distance.mT @ q_position.flatten(0, 1).transpose(0, 1)
    d_r[:, : P - used], d_r[:, P - used :] = 0, by_distance[:, shift : shift + used].flip(1)
    d_u[:], d_v_bias[:] = d_biases.sum((0, 2))[..., :D].unbind(1)
    return gradients


def _gradients(inputs: list[Tensor]) -> list[Tensor]:
    """Empty, and for q, k and v laid out [B, rows, H, D] as the projections want them."""
    by_row = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in inputs[:3]]
    return [*by_row, *(x.new_empty(x.shape) for x in inputs[3:6])]


@_backward.register_fake
def _backward_shapes(d_out: Tensor, inputs: list[Tensor], *others: Any) -> list[Tensor]:
    return _gradients(inputs)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.dropout = inputs[8]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # zeros the size of the kept weights


def _differentiate(ctx: Any, d_out: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    return (*_backward(d_out, saved[:7], saved[7:], ctx.dropout), None, None, None, None)


_forward.register_autograd(_differentiate, setup_context=_remember)
