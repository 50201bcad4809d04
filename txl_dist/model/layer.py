"""One Transformer-XL layer: relative attention over `[memory, segment]`, then a feed-forward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from txl_dist.attention import Operands, attend
from txl_dist.attention.plain import KeysAndValues, joined
from txl_dist.attention.ring import ring_attention
from txl_dist.config import ModelConfig
from txl_dist.model.ops import Dropout, LayerNorm, Linear
from txl_dist.model.seeds import SITES_IN_A_LAYER


class Keys(NamedTuple):
    """All that a layer's queries attend to."""

    k: Tensor  # [B, H, K, D]
    v: Tensor  # [B, H, K, D]
    r: Tensor  # [H, P, D]
    first: Tensor  # [B, T]
    memory: KeysAndValues | None = None  # the first of the K rows, if `k` and `v` lack them
    order: Tensor | None = None  # if `k` and `v` are a ring buffer: see `ring_attention`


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
        seeds: Tensor | None = None,
    ) -> Tensor:
        return self.read(*self.gather(h, memory, positions, first_key), u_and_v, seeds)

    def gather(
        self, h: Tensor, memory: Tensor, positions: Tensor, first_key: Tensor
    ) -> tuple[Tensor, Keys]:
        """The layer's input, and what it attends to."""
        # Projected apart, so that the backward pass computes no gradient for the memory's rows.
        memory_k, memory_v = self.project_rows(memory)
        k, v = self.project_rows(h)
        return h, Keys(k, v, self.project_positions(positions), first_key, (memory_k, memory_v))

    def read(
        self, h: Tensor, keys: Keys, u_and_v: Tensor | None, seeds: Tensor | None = None
    ) -> Tensor:
        """The layer's equations. Cached inference enters here, with keys that it has kept."""
        sites = [None] * SITES_IN_A_LAYER if seeds is None else seeds.unbind()
        attended = self.dropout(self._attention(h, keys, u_and_v, sites[0]), sites[1])
        if self.config.pre_lnorm:
            h = h + attended
            return h + self._feed_forward(self.feed_forward_norm(h), *sites[2:])
        h = self.attention_norm(h + attended)
        return self.feed_forward_norm(h + self._feed_forward(h, *sites[2:]))

    def operands(self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None) -> Operands:
        """Attention's inputs with the memory and the segment joined, for looking at its scores."""
        operands, memory = self._operands(h, keys, shared_u_and_v)
        k, v = joined(memory, operands.k, operands.v)
        return operands._replace(k=k, v=v)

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

    def _operands(
        self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None
    ) -> tuple[Operands, KeysAndValues | None]:
        u_and_v = shared_u_and_v if self.u_and_v is None else self.u_and_v
        assert u_and_v is not None
        u, v_bias = u_and_v
        q = self.project_queries(h)
        return Operands(q, keys.k, keys.v, keys.r, u, v_bias, keys.first), keys.memory

    def _attention(
        self, h: Tensor, keys: Keys, u_and_v: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        operands, memory = self._operands(h, keys, u_and_v)
        if keys.order is None:
            dropatt = self.config.dropatt if self.training else 0.0
            heads = attend(*operands, dropatt, self.config.attention, seeds, memory)
        else:
            heads = ring_attention(*operands, keys.order)
        return self.output(self._merge_heads(heads))

    def _feed_forward(
        self, h: Tensor, inner_seeds: Tensor | None, output_seeds: Tensor | None
    ) -> Tensor:
        # Dropout commutes with ReLU. In this order one kept tensor serves two backward steps.
        inner = self.dropout(self.expand(h), inner_seeds).relu_()
        return self.dropout(self.contract(inner), output_seeds)

    def _before_attention(self, x: Tensor, frozen: bool) -> Tensor:
        return self.attention_norm(x, frozen) if self.config.pre_lnorm else x

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.n_head, self.config.d_head)).transpose(-2, -3)

    def _merge_heads(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)


class Layers(nn.ModuleList):
    """Consecutive layers."""

    def forward(
        self,
        h: Tensor,
        memories: Sequence[Tensor],
        positions: Tensor,
        first_key: Tensor,
        u_and_v: Tensor | None,  # an argument: as a shared attribute, ZeRO loses track of it
        seeds: Tensor | None,
    ) -> list[Tensor]:
        """Each layer's output. Those before the last only become memory, so they are detached."""
        outputs = []
        for i, (layer, memory) in enumerate(zip(self, memories, strict=True)):
            inputs = (h, memory, positions, first_key, u_and_v, None if seeds is None else seeds[i])
            assert isinstance(layer, Layer)
            if layer.config.activation_checkpointing and torch.is_grad_enabled():
                uses_generator = seeds is None
                h = checkpoint(
                    layer, *inputs, use_reentrant=False, preserve_rng_state=uses_generator
                )
            else:
                h = layer(*inputs)
            outputs.append(h)
        return [*(output.detach() for output in outputs[:-1]), h]
