"""Dropout seeds, word dropout and the activation penalties."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.attention.dropout import derive, keep_mask
from txl_dist.config import ModelConfig
from txl_dist.model.ops import to_device

SITES_IN_A_LAYER = 4  # attention probabilities and output, feed-forward activations and output


class DropoutSeeds(NamedTuple):
    """An int32 seed for each place where dropout applies. None means torch's generator."""

    positions: Tensor | None = None  # [1]: all lanes share these two masks
    words: Tensor | None = None  # [1]
    input: Tensor | None = None  # [B]
    output: Tensor | None = None  # [B]
    layers: Tensor | None = None  # [n_layer, SITES_IN_A_LAYER, B]

    @classmethod
    def of(cls, step_seed: Tensor, lanes: range, n_layer: int) -> "DropoutSeeds":
        """From a step's seed [1], for these lanes of the global batch."""

        def numbers(start: int, stop: int, step: int = 1) -> Tensor:
            return torch.arange(start, stop, step, dtype=torch.int32, device=step_seed.device)

        shared = derive(step_seed, numbers(-2, 0))
        by_lane = derive(step_seed, numbers(lanes.start, lanes.stop, lanes.step))
        sites = derive(by_lane, numbers(0, 2 + n_layer * SITES_IN_A_LAYER)[:, None])
        layers = sites[2:].unflatten(0, (n_layer, SITES_IN_A_LAYER))
        return cls(shared[:1], shared[1:], sites[0], sites[1], layers)


def drop_words(
    embedded: Tensor, tokens: Tensor, config: ModelConfig, seed: Tensor | None = None
) -> Tensor:
    """Zeroes every occurrence of some word types, and scales up the rest."""
    rate = config.dropword
    if not rate:
        return embedded
    if seed is None:
        ones = torch.ones(config.cluster_ranges[-1].stop, device=tokens.device)
        scale = to_device(F.dropout(ones, rate)[tokens], embedded.device)
    else:
        scale = keep_mask(seed, to_device(tokens, embedded.device).int(), rate) / (1 - rate)
    return embedded * scale.to(embedded.dtype)[..., None]


def activation_penalties(h: Tensor, config: ModelConfig) -> dict[str, Tensor]:
    penalties = {}
    if config.activation_penalty:
        penalties["activation"] = config.activation_penalty * h.float().square().mean()
    if config.temporal_penalty and h.size(1) > 1:
        penalties["temporal"] = config.temporal_penalty * h.float().diff(dim=1).square().mean()
    return penalties
