"""Relative attention: one function, several implementations.

Shapes, here and in `model`:

    B lanes    T queries    K keys (the queries are the last T)    H heads    D head width

    score[i, j] = ((q_i + u) . k_j + (q_i + v_bias) . r[distance from i back to j]) / sqrt(D)

Query i sees the keys from `first_key[i]` up to itself. Unfilled memory, the `same_length`
window and a document's start only move that first key, so no other mask exists.
"""

from typing import NamedTuple

from torch import Tensor

from txl_dist.attention.fused import triton_attention
from txl_dist.attention.plain import KeysAndValues, plain_attention
from txl_dist.attention.sdpa import sdpa_attention
from txl_dist.attention.tiled import tiled_attention

IMPLEMENTATIONS = {
    "plain": plain_attention,
    "tiled": tiled_attention,
    "sdpa": sdpa_attention,
    "triton": triton_attention,
}


class Operands(NamedTuple):
    """The tensors that `attend` takes, for code that passes them on."""

    q: Tensor
    k: Tensor
    v: Tensor
    r: Tensor
    u: Tensor
    v_bias: Tensor
    first_key: Tensor


def attend(
    q: Tensor,  # [B, H, T, D]
    k: Tensor,  # [B, H, K, D]
    v: Tensor,  # [B, H, K, D]
    r: Tensor,  # [H, P, D], for distances P-1 down to 0; greater ones have no position term
    u: Tensor,  # [H, D]
    v_bias: Tensor,  # [H, D]
    first_key: Tensor,  # [B, T], integers
    dropout: float = 0.0,
    implementation: str = "auto",
    seeds: Tensor | None = None,  # [B], int32: decide the dropout, in place of torch's generator
    memory: KeysAndValues | None = None,  # the first of the K rows, if `k` and `v` lack them
) -> Tensor:  # [B, H, T, D]
    if implementation == "auto":  # the commands first try the kernel: see `choose`
        implementation = "tiled" if q.is_cpu else "sdpa"
    return IMPLEMENTATIONS[implementation](q, k, v, r, u, v_bias, first_key, dropout, seeds, memory)
