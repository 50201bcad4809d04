"""Attention for the CPU: cache-sized tiles that skip masked keys, with a hand-written backward.

A tile is t queries of a few heads against the n keys that they can see. Its position scores come
by distance, and a strided view lines them up with the keys. With t = 2 and n = 4:

    by distance    3 2 1 0        by key    2 1 0 .      (the dot is a later key, and masked)
                   3 2 1 0                  3 2 1 0

The backward pass keeps one number for each visible score: its probability, negated if dropped.
Heads come first in here ([H, B, ...]), so that one product with `r` serves every lane.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.dropout import GeneratorMasks, keep_mask, row_seeds
from txl_dist.attention.plain import KeysAndValues, with_rows

QUERIES_PER_TILE = 64
SCORES_PER_TILE = 1 << 18


class _Tile(NamedTuple):
    heads: slice
    queries: slice
    keys: slice
    too_early: Tensor | None  # [B, t, some]: -inf at keys before a query's first


class _Masks:
    """Each tile's dropout mask: from the lanes' seeds, or without them from torch's generator."""

    def __init__(self, rate: float, seeds: Tensor | None, heads: int, queries: int) -> None:
        self._rate = rate
        self._source: Tensor | GeneratorMasks
        if seeds is None:
            self._source = GeneratorMasks(rate)
            self.scale = self._source.scale
        else:
            self._source = row_seeds(seeds, heads, queries).transpose(0, 1)[..., None].contiguous()
            self.scale = 1 / (1 - rate)

    def keep(self, tile: _Tile, shape: torch.Size) -> Tensor:
        """As int8, which torch converts faster than bool."""
        if isinstance(self._source, GeneratorMasks):
            return self._source.keep(shape).view(torch.int8)
        keys = torch.arange(tile.keys.start, tile.keys.stop, dtype=torch.int32)
        seeds = self._source[tile.heads, :, tile.queries]
        return keep_mask(seeds, keys, self._rate).view(torch.int8)


def tiled_attention(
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
    dtype = torch.promote_types(q.dtype, torch.float32)
    result_dtype = q.dtype
    scale = q.size(-1) ** -0.5
    q, k, v = (x.transpose(0, 1).to(dtype) for x in (q, k, v))
    if memory is not None:  # joined by the one copy that puts the heads first
        k = torch.cat([memory[0].transpose(0, 1).to(dtype), k], dim=2)
        v = torch.cat([memory[1].transpose(0, 1).to(dtype), v], dim=2)
    masks = _Masks(dropout, seeds, q.size(0), q.size(2)) if dropout else None
    with torch.autocast(q.device.type, enabled=False):
        q_content, q_position = ((q + bias[:, None, None]) * scale for bias in (u, v_bias))
        if any(x.requires_grad for x in (q_content, q_position, k, v, r)):
            r = with_rows(r, k.size(2)).to(dtype)
            inputs = (x.contiguous() for x in (q_content, q_position, k, v, r))
            out = _TiledAttention.apply(*inputs, first_key, masks)
        else:
            # Enough zero rows for a tile's last query to reach as far back as its first.
            reach = r.size(1) + min(q.size(2), QUERIES_PER_TILE) - 1
            r = with_rows(r, min(reach, k.size(2))).to(dtype)
            out = _forward(q_content, q_position, k, v, r, first_key, masks, kept=None)
    return out.transpose(0, 1).to(result_dtype)


def _tiles(first_key: Tensor, heads: int, keys: int) -> Iterator[_Tile]:
    lanes, queries = first_key.shape
    for start in range(0, queries, QUERIES_PER_TILE):
        stop = min(start + QUERIES_PER_TILE, queries)
        first = first_key[:, start:stop]
        earliest, latest = map(int, first.aminmax())
        too_early = None
        if latest > earliest:
            key = torch.arange(earliest, latest, device=first.device)
            too_early = torch.where(key < first[..., None], -torch.inf, 0.0)
        seen = slice(earliest, keys - queries + stop)
        group = max(SCORES_PER_TILE // (lanes * (stop - start) * (seen.stop - earliest)), 1)
        for head in range(0, heads, group):
            yield _Tile(slice(head, head + group), slice(start, stop), seen, too_early)


def _dots(queries: Tensor, keys: Tensor) -> Tensor:
    # For the single query of decoding, this way round spares BLAS repacking every key.
    return (keys @ queries.mT).mT if queries.size(-2) == 1 else queries @ keys.mT


def _forward(
    q_content: Tensor,
    q_position: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    first_key: Tensor,
    masks: _Masks | None,
    kept: list[Tensor] | None,
) -> Tensor:
    H, B, T, D = q_content.shape
    out = q_content.new_empty(B, T, H, D).permute(2, 0, 1, 3)  # as the output layer reads it
    side = min(T, QUERIES_PER_TILE)
    later = q_content.new_full((side, side), -torch.inf).triu_(1)
    for tile in _tiles(first_key, H, k.size(2)):
        heads, queries, keys, too_early = tile
        scores = _dots(q_content[heads, :, queries], k[heads, :, keys])
        h, _, t, n = scores.shape
        near = min(n, r.size(1))
        by_distance = _dots(q_position[heads, :, queries].flatten(1, 2), r[heads, -near:])
        strides = (B * t * near, t * near, near - 1, 1)
        scores[..., -near:] += by_distance.as_strided((h, B, t, near), strides, t - 1)
        scores[..., -t:] += later[:t, :t]
        if too_early is not None:
            scores[..., : too_early.size(-1)] += too_early
        probabilities = weights = scores.softmax(-1)
        if masks:
            weights = scores.copy_(masks.keep(tile, scores.shape)).mul_(probabilities)
            probabilities.lerp_(weights, 2.0)  # 2 weights - probabilities: the sign marks a drop
        out[heads, :, queries] = weights @ v[heads, :, keys]
        if kept is not None:
            kept.append(probabilities)
    return out.mul_(masks.scale) if masks else out


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q_content: Tensor,
        q_position: Tensor,
        k: Tensor,
        v: Tensor,
        r: Tensor,
        first_key: Tensor,
        masks: _Masks | None,
    ) -> Tensor:
        kept: list[Tensor] = []
        out = _forward(q_content, q_position, k, v, r, first_key, masks, kept)
        ctx.save_for_backward(q_content, q_position, k, v, r, first_key, out, *kept)
        ctx.dropout_scale = masks.scale if masks else None
        return out

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q_content, q_position, k, v, r, first_key, out, *kept = ctx.saved_tensors
        d_q_content = torch.empty_like(q_content)
        d_q_position = torch.empty_like(q_position)
        d_k = torch.zeros_like(k)
        d_v = torch.zeros_like(v)
        d_r = torch.zeros_like(r)
        # The softmax's backward subtracts each row's mean gradient, which equals d_out . out.
        mean = (d_out * out).sum(-1, keepdim=True)
        d_out = (d_out * ctx.dropout_scale if ctx.dropout_scale else d_out).contiguous()

        tiles = _tiles(first_key, k.size(0), k.size(2))
        for (heads, queries, keys, _), signed in zip(tiles, kept, strict=True):
            h, B, t, n = signed.shape
            # One buffer, read by key in rows of n and by distance in rows of n + 1. A row by
            # distance begins in the masked end of the row above, or in these leading zeros.
            buffer = signed.new_empty(h, B, t * (n + 1))
            buffer[..., : t - 1] = 0
            d_scores = buffer[..., t - 1 : -1].view(h, B, t, n)
            d_by_distance = buffer.view(h, B * t, n + 1)[..., :n]

            d_tile = d_out[heads, :, queries]
            d_weights = d_tile @ v[heads, :, keys].mT
            if ctx.dropout_scale:
                weights = signed.relu()
                torch.mul(d_weights, weights, out=d_scores)
                d_scores.addcmul_(signed.abs(), mean[heads, :, queries], value=-1)
            else:
                weights = signed
                torch.mul(d_weights.sub_(mean[heads, :, queries]), weights, out=d_scores)

            _add_product(d_v[heads, :, keys], weights.mT, d_tile)
            _add_product(d_k[heads, :, keys], d_scores.mT, q_content[heads, :, queries])
            d_q_content[heads, :, queries] = d_scores @ k[heads, :, keys]
            d_r[heads, -n:].baddbmm_(d_by_distance.mT, q_position[heads, :, queries].flatten(1, 2))
            d_q_position[heads, :, queries] = (d_by_distance @ r[heads, -n:]).view(h, B, t, -1)
        return d_q_content, d_q_position, d_k, d_v, d_r, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.view(-1, *total.shape[2:]).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
