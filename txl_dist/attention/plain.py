"""Attention written as the formula. Every other implementation is tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.attention.dropout import lane_mask

KeysAndValues = tuple[Tensor, Tensor]


def plain_attention(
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
    return drop(probabilities(q, k, v, r, u, v_bias, first_key), dropout, seeds) @ v


def joined(memory: KeysAndValues | None, k: Tensor, v: Tensor) -> KeysAndValues:
    """The memory's keys and values, followed by the segment's."""
    if memory is None:
        return k, v
    return torch.cat([memory[0], k], dim=2), torch.cat([memory[1], v], dim=2)


def drop(weights: Tensor, rate: float, seeds: Tensor | None) -> Tensor:
    if seeds is None or not rate:
        return F.dropout(weights, rate)
    return weights * lane_mask(seeds, weights.shape, rate) / (1 - rate)


def probabilities(
    q: Tensor, k: Tensor, v: Tensor, r: Tensor, u: Tensor, v_bias: Tensor, first_key: Tensor
) -> Tensor:
    """The attention probabilities, [B, H, T, K]."""
    content = (q + u[:, None]) @ k.mT
    position = position_scores(q + v_bias[:, None], r, k.size(2))
    scores = (content + position) * q.size(-1) ** -0.5
    return scores.masked_fill(attention_mask(first_key, k.size(2)), -torch.inf).softmax(-1)


def position_scores(q: Tensor, r: Tensor, keys: int) -> Tensor:
    """[B, H, T, K]: each query times the row of `r` for its distance to each key."""
    key = torch.arange(keys, device=q.device)
    distance = (key[-q.size(2) :, None] - key).clamp(min=0)
    by_distance = q @ with_rows(r, keys).flip(1).mT
    return by_distance.gather(-1, distance.expand_as(by_distance))


def attention_mask(first_key: Tensor, keys: int) -> Tensor:
    """[B, 1, T, K]: true where a key is before a query's first, or after the query."""
    key = torch.arange(keys, device=first_key.device)
    query = key[-first_key.size(1) :, None]
    return ((key < first_key[..., None]) | (key > query))[:, None]


def with_rows(r: Tensor, rows: int) -> Tensor:
    """`r` for distances `rows - 1` down to 0: cut, or padded with zeros at the far end."""
    missing = rows - r.size(1)
    return F.pad(r, (0, 0, missing, 0)) if missing > 0 else r[:, -rows:]
