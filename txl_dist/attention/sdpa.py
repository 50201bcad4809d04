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


def ring_attention(
    q: Tensor,  # [B, H, 1, D]
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    order: Tensor,  # [K]: the index that each row of `k` and `v` would have in text order
) -> Tensor:
    by_distance = ((q + v_bias[:, None]) * q.size(-1) ** -0.5) @ r.mT
    in_text_order = F.pad(by_distance, (k.size(2) - r.size(1), 0))
    too_early = (order < first_key)[:, None, None]
    bias = in_text_order.index_select(-1, order).masked_fill(too_early, -torch.inf)
    return F.scaled_dot_product_attention((q + u[:, None]).to(k.dtype), k, v, bias)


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
    by_distance = ((q + v_bias[:, None]) * q.size(-1) ** -0.5) @ r.flip(1).mT
    index = distances[:, None].expand(-1, q.size(1), -1, -1)
    bias = by_distance.gather(-1, index.clamp(min=0)).masked_fill(index < 0, -torch.inf)
    return F.scaled_dot_product_attention((q + u[:, None]).to(k.dtype), k, v, bias, dropout)
