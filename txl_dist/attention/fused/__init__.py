"""Attention for GPUs as Triton kernels, which never write a score matrix in fp32."""

from torch import Tensor

from txl_dist.attention.plain import KeysAndValues


def triton_attention(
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
    from txl_dist.attention.fused.op import fused_attention  # only GPU builds of torch bring Triton

    return fused_attention(q, k, v, r, u, v_bias, first_key, dropout, seeds, memory)
