"""One Transformer-XL layer: relative attention over `[memory, segment]`, then a feed-forward."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from txl_dist.attention import attend
from txl_dist.config import ModelConfig
from txl_dist.model.ops import Dropout, Linear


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
        self.attention_norm = nn.LayerNorm(d_model)
        self.expand = Linear(d_model, config.d_inner, bias=True)
        self.contract = Linear(config.d_inner, d_model, bias=True)
        self.feed_forward_norm = nn.LayerNorm(d_model)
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
        # Projected apart, so that the backward pass computes no gradient for the memory's rows.
        k, v = torch.cat([self.project_rows(memory), self.project_rows(h)], dim=3)
        return self.read(h, Keys(k, v, self.project_positions(positions), first_key), u_and_v)

    def read(self, h: Tensor, keys: Keys, u_and_v: Tensor | None) -> Tensor:
        """The layer's equations. Cached inference enters here, with keys that it has kept."""
        if self.config.pre_lnorm:
            h = h + self._attention(self.attention_norm(h), keys, u_and_v)
            return h + self._feed_forward(self.feed_forward_norm(h))
        h = self.attention_norm(h + self._attention(h, keys, u_and_v))
        return self.feed_forward_norm(h + self._feed_forward(h))

    def project_rows(self, rows: Tensor) -> Tensor:
        """[B, n, d_model] to keys and values, [2, B, H, n, D]."""
        if self.config.pre_lnorm:
            rows = self.attention_norm(rows)
        return self._split_heads(self.key_value(rows).unflatten(-1, (2, -1)).movedim(2, 0))

    def project_positions(self, positions: Tensor) -> Tensor:
        """[P, d_model] to [H, P, D]."""
        return self._split_heads(self.position(positions))

    def _attention(self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None) -> Tensor:
        u_and_v = shared_u_and_v if self.u_and_v is None else self.u_and_v
        assert u_and_v is not None
        u, v_bias = u_and_v
        q = self._split_heads(self.query(h))
        dropatt = self.config.dropatt if self.training else 0.0
        k, v, r, first = keys
        heads = attend(q, k, v, r, u, v_bias, first, dropatt, self.config.attention)
        return self.dropout(self.output(heads.transpose(1, 2).flatten(2)))

    def _feed_forward(self, h: Tensor) -> Tensor:
        # Dropout commutes with ReLU. In this order one kept tensor serves two backward steps.
        return self.dropout(self.contract(self.dropout(self.expand(h)).relu_()))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.n_head, self.config.d_head)).transpose(-2, -3)
