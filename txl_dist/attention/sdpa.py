"""Attention through torch's fused kernels, with the position term and the mask as their bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.attention.plain import KeysAndValues, attention_mask, drop, joined, with_rows


def sdpa_attention(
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
    k, v = joined(memory, k, v)
    queries = q.size(2)
    keys = k.size(2)
    rows = keys // 8 * 8 + 8  # more than K, and aligned for tensor cores
    by_distance = ((q + v_bias[:, None]) * q.size(-1) ** -0.5) @ with_rows(r, rows).mT
    # Reading the rows back one number shorter shifts each one place against the last.
    position = by_distance.flatten(2)[..., queries:].unflatten(2, (queries, rows - 1))[..., -keys:]
    bias = position.masked_fill(attention_mask(first_key, keys), -torch.inf)
    q = (q + u[:, None]).to(k.dtype)
    if dropout and seeds is not None:  # torch's kernels accept no mask for their dropout
        weights = ((q * q.size(-1) ** -0.5) @ k.mT + bias).softmax(-1)
        return drop(weights, dropout, seeds) @ v
    return F.scaled_dot_product_attention(q, k, v, bias, dropout)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention by content alone, where groups of query heads share a head of `k` and `v`.

    `visible` is [B, 1, T or 1, K]. With a mask, torch's own `enable_gqa` writes out a GPU's scores.
    """
    if visible.size(2) == 1:  # a group's heads are then just more queries
        grouped = q.reshape(q.size(0), k.size(1), -1, q.size(3))
        return F.scaled_dot_product_attention(grouped, k, v, visible).reshape(q.shape)
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, visible)


def attention_by_distance(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    distances: Tensor,  # [B, T, K]: from each query to each key, or -1 if it is not visible
    dropout: float,
) -> Tensor:
    """For keys in any order. A distance beyond `r` takes the term of its furthest."""
    by_distance = ((q + v_bias[:, None]) * q.size(-1) ** -0.5) @ r.mT
    row = (r.size(1) - 1 - distances).clamp_(0, r.size(1) - 1)
    bias = by_distance.gather(-1, row[:, None].expand(-1, q.size(1), -1, -1))
    bias = bias.masked_fill(distances[:, None] < 0, -torch.inf)
    return F.scaled_dot_product_attention((q + u[:, None]).to(k.dtype), k, v, bias, dropout)
