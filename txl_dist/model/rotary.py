"""Rotary positions (Su et al. 2021), as in Llama, over `[sinks, memory, segment]`.

A score depends only on the distance between two rows. The memory holds rows without positions, so
each segment counts them anew from its first visible key, and they never grow with the text.
"""

import math

import torch
from torch import Tensor

from txl_dist.attention import Operands
from txl_dist.attention.plain import KeysAndValues, attention_mask
from txl_dist.attention.sdpa import grouped_attention
from txl_dist.config import ModelConfig
from txl_dist.model.layer import Context, Layer, row_positions


def frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """[D / 2]: the angle by which each pair of a head's numbers turns from one row to the next."""
    exponents = torch.arange(0, config.d_head, 2, dtype=torch.float32, device=device)
    plain = 1 / config.rope_theta ** (exponents / config.d_head)
    if not config.rope_scaling:
        return plain
    factor, few, many, first_context = config.rope_scaling
    turns = first_context * plain / (2 * math.pi)
    return torch.lerp(plain / factor, plain, ((turns - few) / (many - few)).clamp(0, 1))


def rotation(positions: Tensor, config: ModelConfig) -> Tensor:
    """[B, n] to [2, B, 1, n, D]: the factors of a head's numbers, and of their partners."""
    angles = positions[:, None, :, None] * frequencies(config, positions.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotated(heads: Tensor, by: Tensor) -> Tensor:
    """Queries or keys [B, H, n, D]. A number's partner lies half a head away."""
    own, partners = by.to(heads.dtype)
    return torch.addcmul(heads * own, heads.roll(heads.size(-1) // 2, -1), partners)


class RotaryLayer(Layer):
    """A layer with rotary positions. Its keys and values have only `n_kv_head` heads."""

    has_relative_positions = False

    def attention(self, h: Tensor, context: Context, seeds: Tensor | None) -> Tensor:
        dropatt = self.config.dropatt if self.training else 0.0
        # torch's kernels cannot take the lanes' dropout masks.
        if context.distances is None and (dropatt or self.config.attention == "plain"):
            return super().attention(h, context, seeds)
        q, k, v = self._rotated(h, context)
        if context.distances is None:
            visible = ~attention_mask(self._first_key(context, k.size(2)), k.size(2))
        else:
            distances = context.distances[:, None]
            visible = (distances >= 0) & (distances < (self.config.sliding_window or k.size(2)))
        return self.output(self._merge_heads(grouped_attention(q, k, v, visible)))

    def project_rows(self, rows: Tensor, **frozen: bool) -> Tensor:
        return self._keys_and_values(rows, **frozen)

    def _project(self, h: Tensor, context: Context) -> tuple[Operands, KeysAndValues | None]:
        q, k, v = self._rotated(h, context)
        zeros = q.new_zeros(q.size(1), q.size(3))
        k, v = map(self._for_each_head, (k, v))
        first_key = self._first_key(context, k.size(2))
        return Operands(q, k, v, zeros[:, None], zeros, zeros, first_key), None

    def _rotated(self, h: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, and all keys and values."""
        q, rows, cache = self.project_queries(h), self.project_rows(h), context.cache
        if cache is not None and cache.is_rotated:
            by = cache.r[..., cache.end : cache.end + h.size(1), :]
            rows[0] = rotated(rows[0], by)
            k, v = cache.update(rows)
            return rotated(q, by), k, v
        if cache is None:
            assert context.memory is not None
            k, v = torch.cat([self.project_rows(context.memory), rows], dim=3)
        else:
            k, v = cache.update(rows)
        query_by, key_by = (
            rotation(places - context.first_key[:, :1], self.config)
            for places in row_positions(q.size(2), k.size(2), context)
        )
        return rotated(q, query_by), rotated(k, key_by), v

    def _first_key(self, context: Context, keys: int) -> Tensor:
        first_key, window = context.first_key, self.config.sliding_window
        if window is None:
            return first_key
        query = torch.arange(keys - first_key.size(1), keys, device=first_key.device)
        return first_key.maximum(query - window + 1)
