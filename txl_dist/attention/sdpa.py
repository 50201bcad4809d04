"""Attention through torch's fused kernels, with the position term and the mask as their bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.attention.plain import unseen, with_rows


def sdpa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    u: Tensor,
    v_bias: Tensor,
    first_key: Tensor,
    dropout: float,
) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    # Reading rows of K+1 numbers back as rows of K shifts each one place against the last.
    by_distance = ((q + v_bias[:, None]) * q.size(-1) ** -0.5) @ with_rows(r, keys + 1).mT
    position = by_distance.flatten(2)[..., queries:].unflatten(2, (queries, keys))
    bias = position.masked_fill(unseen(first_key, keys), -torch.inf)
    return F.scaled_dot_product_attention((q + u[:, None]).to(k.dtype), k, v, bias, dropout)
