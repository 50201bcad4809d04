"""A Transformer-XL layer: relative attention over `[memory, segment]`, then a feed-forward."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from txl_dist.attention import Operands, attend
from txl_dist.attention.plain import KeysAndValues, joined
from txl_dist.attention.sdpa import attention_by_distance
from txl_dist.config import ModelConfig
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.gate import GruGate
from txl_dist.model.ops import Dropout, Linear, RMSNorm, make_norm, squared_relu
from txl_dist.model.regularisers import SITES_IN_A_LAYER

T = TypeVar("T")


class Context(NamedTuple):
    """What a layer gets beside its input. It has `memory` and `positions`, or else a `cache`."""

    first_key: Tensor  # [B, T]: where each query's view of the K keys begins
    u_and_v: Tensor | None = (
        None  # the shared biases; as an attribute, ZeRO would lose track of them
    )
    memory: Tensor | None = None  # [B, K - T, d_model]
    positions: Tensor | None = None  # [K, d_model]: the sinusoids of the distances K - 1 down to 0
    seeds: Tensor | None = None  # [SITES_IN_A_LAYER, B], for dropout
    cache: KeyValueCache | None = None
    distances: Tensor | None = None  # [B, T, K], if the cache's rows are not in the text's order


def attention_biases(config: ModelConfig) -> nn.Parameter:
    """[2, H, D]: the paper's u, for content, and v, for position."""
    return nn.Parameter(torch.empty(2, config.n_head, config.d_head))


class Layer(nn.Module):
    """One layer of the model. Subclass it to change the model, and name it in `model.layer`.

    A subclass may override `feed_forward`, `project_queries`, `project_rows` and `rotate`, and then
    works on every attention path, in cached inference and with compression.
    `txl_dist.attention` has the legend for shapes, and the formula for scores.

    Args:
        config: The model's `ModelConfig`.

    Attributes:
        index: The layer's place in the model, from 0. It is set after the constructor has run.
        has_relative_positions: Set it to False in a subclass that encodes positions in its own way,
            as by `rotate`. The layer then has neither the paper's position term, nor its u and v.

    Example:
        >>> class WithTanh(Layer):
        ...     def feed_forward(self, h, seeds):
        ...         return self.contract(self.dropout(self.expand(h).tanh(), seeds))
    """

    has_relative_positions: ClassVar[bool] = True
    index: int

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        d_model = config.d_model
        d_heads = config.n_head * config.d_head
        has_biases = config.family == "qwen2"
        self.query = Linear(d_model, d_heads, has_biases)
        self.key_value = Linear(d_model, 2 * config.kv_heads * config.d_head, has_biases)
        self.query_norm, self.key_norm = _head_norm(config), _head_norm(config)
        if self.has_relative_positions:
            self.position = Linear(d_model, d_heads, bias=False)
        self.output = Linear(d_heads, d_model, bias=False)
        self.attention_norm = make_norm(config)
        is_glu = config.activation == "swiglu"
        self.expand = Linear(d_model, (1 + is_glu) * config.d_inner, bias=not is_glu)
        self.contract = Linear(config.d_inner, d_model, bias=not is_glu)
        self.feed_forward_norm = make_norm(config)
        gated = config.gating == "gru"
        self.gates = nn.ModuleList(GruGate(d_model) for _ in range(2)) if gated else None
        self.u_and_v = attention_biases(config) if config.untie_r else None
        self.dropout = Dropout(config.dropout, config.variational_dropout)

    def forward(self, h: Tensor, context: Context) -> Tensor:
        """[B, T, d_model] to the same."""
        seeds = [None] * SITES_IN_A_LAYER if context.seeds is None else context.seeds.unbind()
        attended = self.dropout(self.attention(h, context, seeds[0]), seeds[1])
        if not self.config.normalises_first:  # the paper's layer
            h = self.attention_norm(h + attended)
            return self.feed_forward_norm(
                h + self.dropout(self.feed_forward(h, seeds[2]), seeds[3])
            )
        first_sum, second_sum = self.gates or (torch.add, torch.add)
        h = first_sum(h, attended)
        fed = self.feed_forward(self.feed_forward_norm(h), seeds[2])
        return second_sum(h, self.dropout(fed, seeds[3]))

    def attention(self, h: Tensor, context: Context, seeds: Tensor | None) -> Tensor:
        operands, remembered = self._project(h, context)
        dropatt = self.config.dropatt if self.training else 0.0
        if context.distances is None:
            heads = attend(*operands, dropatt, self.config.attention, seeds, remembered)
        else:
            heads = attention_by_distance(*operands[:-1], context.distances, dropatt)
        return self.output(self._merge_heads(heads))

    def feed_forward(self, h: Tensor, seeds: Tensor | None) -> Tensor:
        """The feed-forward sublayer, whose input and output are [B, T, d_model].

        It may call `self.dropout` once, and must pass `seeds` to it.
        """
        if self.config.activation == "swiglu":
            gate, value = self.expand(h).chunk(2, dim=-1)
            return self.contract(self.dropout(F.silu(gate) * value, seeds))
        if self.config.activation == "squared_relu":
            return self.contract(self.dropout(squared_relu(self.expand(h)), seeds))
        # Dropout commutes with ReLU. In this order one kept tensor serves two backward steps.
        return self.contract(self.dropout(self.expand(h), seeds).relu())

    def project_queries(self, h: Tensor, **frozen: bool) -> Tensor:
        """Computes the queries [B, H, T, D] from the layer's input [B, T, d_model].

        With `frozen=True`, no gradient reaches the weights.
        """
        q = self._split_heads(self.query(self._pre_norm(h, **frozen), **frozen))
        return self.query_norm(q, **frozen) if self.query_norm else q

    def project_rows(self, rows: Tensor, **frozen: bool) -> Tensor:
        """Computes the keys and the values [2, B, H, n, D] from n rows [B, n, d_model].

        Inference projects each row once, so the result must not depend on its place among `rows`.
        """
        return self._for_each_head(self._keys_and_values(rows, **frozen))

    def project_positions(self, positions: Tensor) -> Tensor:
        """[P, d_model] to [H, P, D]: the paper's r."""
        if not self.has_relative_positions:
            return positions.new_zeros(self.config.n_head, 1, self.config.d_head)
        return self._split_heads(self.position(positions))

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Queries or keys [B, H, n, D], with their integer `positions` [B or 1, n] encoded in them.

        It is called only without `has_relative_positions`. Positions count rows from an origin that
        moves with the memory, so a score must depend only on their differences.
        """
        return heads

    def operands(self, h: Tensor, context: Context) -> Operands:
        """Attention's inputs for `forward`'s arguments, to look at its scores."""
        operands, remembered = self._project(h, context)
        k, v = joined(remembered, operands.k, operands.v)
        return operands._replace(k=k, v=v)

    def _project(self, h: Tensor, context: Context) -> tuple[Operands, KeysAndValues | None]:
        """Attention's inputs, and apart from them the memory's keys and values."""
        remembered = None
        if context.cache is None:
            assert context.memory is not None and context.positions is not None
            # Projected apart, so that the backward pass computes no gradient for the memory's rows.
            memory_k, memory_v = self.project_rows(context.memory)
            remembered = (memory_k, memory_v)
            k, v = self.project_rows(h)
            r = self.project_positions(context.positions)
        else:
            k, v = context.cache.update(self.project_rows(h))
            r = context.cache.r
        q = self.project_queries(h)
        if self.has_relative_positions:
            biases = context.u_and_v if self.u_and_v is None else self.u_and_v
            assert biases is not None
            u, v_bias = biases
            return Operands(q, k, v, r, u, v_bias, context.first_key), remembered

        k, v = joined(remembered, k, v)
        query_at, key_at = row_positions(q.size(2), k.size(2), context)
        q, k = self.rotate(q, query_at).to(v.dtype), self.rotate(k, key_at).to(v.dtype)
        zeros = q.new_zeros(q.size(1), q.size(3))
        return Operands(q, k, v, r.to(q.dtype), zeros, zeros, context.first_key), None

    def _keys_and_values(self, rows: Tensor, **frozen: bool) -> Tensor:
        """[2, B, n_kv_head, n, D]."""
        both = self.key_value(self._pre_norm(rows, **frozen), **frozen)
        both = self._split_heads(both.unflatten(-1, (2, -1)).movedim(2, 0))
        return torch.stack([self.key_norm(both[0], **frozen), both[1]]) if self.key_norm else both

    def _for_each_head(self, shared: Tensor) -> Tensor:
        group = self.config.n_head // self.config.kv_heads
        return shared.repeat_interleave(group, dim=-3) if group > 1 else shared

    def _pre_norm(self, x: Tensor, **frozen: bool) -> Tensor:
        return self.attention_norm(x, **frozen) if self.config.normalises_first else x

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.config.d_head)).transpose(-2, -3)

    def _merge_heads(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)


def row_positions(queries: int, keys: int, context: Context) -> tuple[Tensor, Tensor]:
    """The positions of the queries and of the keys, of which the newest is at `keys - 1`."""
    in_order = torch.arange(keys, device=context.first_key.device)[None]
    key_at = in_order if context.distances is None else keys - 1 - context.distances[:, -1]
    return in_order[:, -queries:], key_at


def _head_norm(config: ModelConfig) -> Callable[..., Tensor] | None:
    if config.family == "qwen3":
        return RMSNorm(config.d_head, config.norm_eps)
    return _unit_rms if config.qk_norm else None


def _unit_rms(heads: Tensor, frozen: bool = False) -> Tensor:
    return F.rms_norm(heads, heads.shape[-1:], eps=1e-6).to(heads.dtype)  # autocast may widen it


class Layers(nn.ModuleList):
    """Consecutive layers. Training, scoring and generation all run them through `run`."""

    def __init__(self, layers: Iterable[nn.Module], recomputes: bool = False) -> None:
        super().__init__(layers)
        self.recomputes = recomputes  # activation checkpointing

    def forward(self, h: Tensor, contexts: Sequence[Context]) -> list[Tensor]:
        """Each layer's output. Those before the last only become memory, so they are detached."""
        outputs = []
        for layer, context in zip(self, contexts, strict=True):
            h = self.run(layer, h, context, is_seeded=context.seeds is not None)
            outputs.append(h)
        return [*(output.detach() for output in outputs[:-1]), h]

    def run(self, layer: Callable[..., T], *inputs: Any, is_seeded: bool = False) -> T:
        """Calls one layer. With activation checkpointing, the backward pass calls it again."""
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=not is_seeded)
        return layer(*inputs)
