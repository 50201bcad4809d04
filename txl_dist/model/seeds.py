"""The seeds of one forward pass's dropout masks. `attention.dropout` turns them into masks."""

from typing import NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.dropout import derive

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

        def numbers(start: int, stop: int) -> Tensor:
            return torch.arange(start, stop, dtype=torch.int32, device=step_seed.device)

        shared = derive(step_seed, numbers(-2, 0))
        by_lane = derive(step_seed, numbers(lanes.start, lanes.stop))
        sites = derive(by_lane, numbers(0, 2 + n_layer * SITES_IN_A_LAYER)[:, None])
        layers = sites[2:].unflatten(0, (n_layer, SITES_IN_A_LAYER))
        return cls(shared[:1], shared[1:], sites[0], sites[1], layers)
