"""Attention written as the formula. Every other implementation is tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def plain_attention(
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
    key = torch.arange(keys, device=q.device)
    distance = key[-queries:, None] - key

    content = (q + u[:, None]) @ k.mT
    by_distance = (q + v_bias[:, None]) @ with_rows(r, keys).flip(1).mT
    position = by_distance.gather(-1, distance.clamp(min=0).expand_as(content))

    scores = (content + position) * q.size(-1) ** -0.5
    probabilities = scores.masked_fill(unseen(first_key, keys), -torch.inf).softmax(-1)
    return F.dropout(probabilities, dropout) @ v


def unseen(first_key: Tensor, keys: int) -> Tensor:
    """[B, 1, T, K]: true where a key is before a query's first, or after the query."""
    key = torch.arange(keys, device=first_key.device)
    query = key[-first_key.size(1) :, None]
    return ((key < first_key[..., None]) | (key > query))[:, None]


def with_rows(r: Tensor, rows: int) -> Tensor:
    """`r` for distances `rows - 1` down to 0: cut, or padded with zeros at the far end."""
    missing = rows - r.size(1)
    return F.pad(r, (0, 0, missing, 0)) if missing > 0 else r[:, -rows:]
