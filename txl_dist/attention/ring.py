"""Attention of one query over a ring buffer, whose keys are in any order."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
