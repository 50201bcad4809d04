"""One Transformer-XL layer: relative attention over `[memory, segment]`, then a feed-forward."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from txl_dist.attention import Operands, attend
from txl_dist.config import ModelConfig
from txl_dist.model.ops import Dropout, LayerNorm, Linear


class Keys(NamedTuple):
    """All that a layer's queries attend to."""

    k: Tensor  # [B, H, K, D]
    v: Tensor  # [B, H, K, D]
    r: Tensor  # [H, P, D]
    first: Tensor  # [B, T]


def attention_biases(config: ModelConfig) -> nn.Parameter:
    """[2, H, D]: the paper's u, for content, and v, for position."""
    return nn.Parameter(torch.empty(2, config.n_head, config.d_head))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        d_model, d_heads = config.d_model, config.n_head * config.d_head
        self.query = Linear(d_model, d_heads)
        self.key_value = Linear(d_model, 2 * d_heads)
        self.position = Linear(d_model, d_heads)
        self.output = Linear(d_heads, d_model)
        self.attention_norm = LayerNorm(d_model)
        self.expand = Linear(d_model, config.d_inner, bias=True)
        self.contract = Linear(config.d_inner, d_model, bias=True)
        self.feed_forward_norm = LayerNorm(d_model)
        self.u_and_v = attention_biases(config) if config.untie_r else None
        self.dropout = Dropout(config.dropout, config.variational_dropout)

    def forward(
        self,
        h: Tensor,
        memory: Tensor,
        positions: Tensor,
        first_key: Tensor,
        u_and_v: Tensor | None,
    ) -> Tensor:
        return self.read(*self.gather(h, memory, positions, first_key), u_and_v)

    def gather(
        self, h: Tensor, memory: Tensor, positions: Tensor, first_key: Tensor
    ) -> tuple[Tensor, Keys]:
        """The layer's input, and what it attends to."""
        # Projected apart, so that the backward pass computes no gradient for the memory's rows.
        k, v = torch.cat([self.project_rows(memory), self.project_rows(h)], dim=3)
        return h, Keys(k, v, self.project_positions(positions), first_key)

    def read(self, h: Tensor, keys: Keys, u_and_v: Tensor | None) -> Tensor:
        """The layer's equations. Cached inference enters here, with keys that it has kept."""
        attended = self._attention(self.operands(h, keys, u_and_v))
        if self.config.pre_lnorm:
            h = h + attended
            return h + self._feed_forward(self.feed_forward_norm(h))
        h = self.attention_norm(h + attended)
        return self.feed_forward_norm(h + self._feed_forward(h))

    def operands(self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None) -> Operands:
        u_and_v = shared_u_and_v if self.u_and_v is None else self.u_and_v
        assert u_and_v is not None
        u, v_bias = u_and_v
        return Operands(self.project_queries(h), keys.k, keys.v, keys.r, u, v_bias, keys.first)

    def project_queries(self, h: Tensor, frozen: bool = False) -> Tensor:
        """[B, T, d_model] to [B, H, T, D]. If `frozen`, no gradient reaches the weights."""
        return self._split_heads(self.query(self._before_attention(h, frozen), frozen))

    def project_rows(self, rows: Tensor, frozen: bool = False) -> Tensor:
        """[B, n, d_model] to keys and values, [2, B, H, n, D]."""
        both = self.key_value(self._before_attention(rows, frozen), frozen)
        return self._split_heads(both.unflatten(-1, (2, -1)).movedim(2, 0))

    def project_positions(self, positions: Tensor) -> Tensor:
        """[P, d_model] to [H, P, D]."""
        return self._split_heads(self.position(positions))

    def _attention(self, operands: Operands) -> Tensor:
        dropatt = self.config.dropatt if self.training else 0.0
        heads = attend(*operands, dropatt, self.config.attention)
        return self.dropout(self.output(self._merge_heads(heads)))

    def _feed_forward(self, h: Tensor) -> Tensor:
        # Dropout commutes with ReLU. In this order one kept tensor serves two backward steps.
        return self.dropout(self.contract(self.dropout(self.expand(h)).relu_()))

    def _before_attention(self, x: Tensor, frozen: bool) -> Tensor:
        return self.attention_norm(x, frozen) if self.config.pre_lnorm else x

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.n_head, self.config.d_head)).transpose(-2, -3)

    def _merge_heads(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)
