"""Watches a model's attention as it reads a text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from txl_dist.attention import Operands
from txl_dist.attention.plain import attention_mask, position_scores, probabilities
from txl_dist.config import EvalConfig
from txl_dist.data.corpus import Tokens
from txl_dist.errors import UserError
from txl_dist.model import TransformerXL
from txl_dist.model.layer import Layer

TERMS = (
    "(a) content: q . k",
    "(b) position, by content: q . r",
    "(c) content bias: u . k",
    "(d) position bias: v . r",
)


@dataclass(frozen=True)
class Observation:
    """A model's attention on a text. Keys are ordered `[sinks, compressed, memory, segment]`."""

    by_distance: np.ndarray  # [layers, H, K]: mean attention, NaN at a distance that no query sees
    shares: dict[str, float]  # of all attention: to "compressed", "memory", "segment", any "sinks"
    cmem_len: int
    mem_len: int
    last_tokens: list[int]  # the memory's, as far as it is filled, then the last segment's
    last: list[Operands]  # of each layer, in the last segment


@torch.inference_mode()
def observe(model: TransformerXL, settings: EvalConfig, text: Tokens, segments: int) -> Observation:
    """The mean attention over some `segments`, read with as full a memory as the text allows."""
    tgt_len, mem_len = settings.lengths
    cmem_len = settings.cmem_len or 0
    tgt_len = min(tgt_len, len(text))
    tgt_len -= tgt_len % model.compress.rate if cmem_len else 0
    if tgt_len < 1:
        raise UserError("The text is too short to show any attention.")
    sink_len = model.config.sink_len if mem_len + cmem_len else 0
    filling = -(-(sink_len + mem_len + cmem_len * model.compress.rate) // tgt_len)
    count = min(filling + segments, len(text) // tgt_len)
    ids = torch.from_numpy(text.read(0, count * tgt_len))
    starts = torch.from_numpy(text.starts(0, len(ids))) & bool(settings.within_documents)

    memory = model.empty_memory(1, mem_len, cmem_len)
    seen = min(segments, count)
    keys = sink_len + memory.capacity + tgt_len
    by_distance = torch.zeros(len(model.layers), model.config.n_head, keys)
    by_place = torch.zeros(keys)
    is_seen = torch.zeros(keys, dtype=torch.bool)  # by distance
    distance = (torch.arange(keys)[-tgt_len:, None] - torch.arange(keys)).clamp(min=0).flatten()
    for number, (segment, marks) in enumerate(
        zip(ids.split(tgt_len), starts.split(tgt_len), strict=True)
    ):
        places = torch.arange(keys)
        if sink_len:  # they lie just before the oldest row, wherever that is
            oldest = keys - tgt_len - int(memory.filled)
            places[oldest - int(memory.sinks_out_of_memory()) : oldest] = 0
        with _Recorder(model) as last:
            _, memory, _ = model.encode(
                segment[None], memory, marks[None], settings.same_length, settings.clamp_len
            )
        del last[: -len(model.layers)]  # the sinks have a pass of their own
        for layer, operands in enumerate(last if number >= count - seen else ()):
            weights = probabilities(*operands)[0].float().cpu() / (seen * tgt_len)
            by_distance[layer].index_add_(1, distance, weights.flatten(1))
            by_place.index_add_(0, places, weights.sum((0, 1)))
            is_seen[distance[~attention_mask(operands.first_key, keys).flatten().cpu()]] = True
    by_distance[..., ~is_seen] = torch.nan
    parts = (by_place / by_place.sum()).split([sink_len, cmem_len, mem_len, tgt_len])
    names = ("sinks", "compressed", "memory", "segment")
    shares = {name: float(part.sum()) for name, part in zip(names, parts, strict=True)}
    if not sink_len:
        del shares["sinks"]
    last_tokens = ids[-(mem_len + tgt_len) :].tolist()
    return Observation(by_distance.numpy(), shares, cmem_len, mem_len, last_tokens, last)


class _Recorder:
    """Collects each layer's operands from one forward pass."""

    def __init__(self, model: TransformerXL) -> None:
        self._operands: list[Operands] = []
        self._hooks = [layer.register_forward_pre_hook(self._note) for layer in model.layers]

    def __enter__(self) -> list[Operands]:
        return self._operands

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, layer: Layer, inputs: tuple[Any, ...]) -> None:
        self._operands.append(layer.operands(*inputs))


@torch.inference_mode()
def head_map(operands: Operands, head: int) -> np.ndarray:
    """[T, K]: one head's attention, NaN where a key is out of sight."""
    return _masked(probabilities(*operands)[0, head], operands)


@torch.inference_mode()
def score_terms(operands: Operands, head: int) -> Iterator[np.ndarray]:
    """The four `TERMS` [T, K] of one head, whose sum is the score before the softmax."""
    q, k, _, r, u, v_bias, _ = operands
    u, v_bias = (bias[:, None].expand_as(q) for bias in (u, v_bias))
    for term in (
        q @ k.mT,
        position_scores(q, r, k.size(2)),
        u @ k.mT,
        position_scores(v_bias, r, k.size(2)),
    ):
        yield _masked(term[0, head] * q.size(-1) ** -0.5, operands)


def _masked(values: Tensor, operands: Operands) -> np.ndarray:
    hidden = attention_mask(operands.first_key, operands.k.size(2))[0, 0]
    return values.float().masked_fill(hidden, torch.nan).cpu().numpy()
