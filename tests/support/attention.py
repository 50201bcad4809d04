"""Random inputs for attention, and a comparison with the plain implementation."""

import torch

from txl_dist.attention import plain


def random_inputs(lanes, heads, queries, memory, width, rows_of_r=None, dtype=torch.float64):
    """The six tensors, and first keys that jump about as window and documents would make them."""
    keys = queries + memory
    shapes = [(lanes, queries, heads, width), *[(lanes, keys, heads, width)] * 2]
    q, k, v = (torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes)
    r = torch.randn(heads, rows_of_r or keys, width, dtype=dtype)
    u, v_bias = torch.randn(2, heads, width, dtype=dtype)
    own = torch.arange(memory, keys)
    jumps = (torch.rand(lanes, queries) < 0.05) | (own == memory)
    first_key = (torch.rand(lanes, queries) * (own + 1) * jumps).long().cummax(1).values
    return [tensor.detach().requires_grad_() for tensor in (q, k, v, r, u, v_bias)], first_key


def output_and_gradients(attention, tensors, first_key, dropout=0.0):
    torch.manual_seed(7)
    out = attention(*tensors, first_key, dropout)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return (out, *torch.autograd.grad(out, tensors, d_out))


def dropout_mask(attention, tensors, first_key, dropout):
    """Which probabilities `attention` keeps at these shapes: one-hot values lay them bare."""
    q, k, v, r, u, v_bias = (torch.zeros_like(tensor) for tensor in tensors)
    keys, width, parts = k.size(2), k.size(3), []
    for start in range(0, keys, width):
        one_hot = torch.eye(keys + width)[:keys, start : start + width].to(v).expand_as(v)
        torch.manual_seed(7)
        parts.append(attention(q, k, one_hot.contiguous(), r, u, v_bias, first_key, dropout))
    return torch.cat(parts, dim=-1)[..., :keys] != 0


def plain_with_mask(keep, monkeypatch):
    """The plain implementation, dropping what `keep` says instead of what torch would draw."""
    monkeypatch.setattr(plain.F, "dropout", lambda x, rate: x * keep.to(x) / (1 - rate))
    return plain.plain_attention
