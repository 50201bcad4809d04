"""The norms of each layer's weights and gradient, taken from the shards as they are updated."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from txl_dist.cluster.group import Group
from txl_dist.train.engines.guard import total_norm
from txl_dist.train.engines.whole import Shard


class LayerNorms:
    """Sums squares on the device before each optimizer step. Only `read` waits for them."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, shards: Sequence[Shard], names: Mapping[Tensor, str]
    ) -> None:
        self._optimizer = optimizer
        self._shards = {shard.tensor: shard for shard in shards}
        self._names = names  # of parameters that the library leaves whole
        self._squares: dict[str, Tensor] = {}  # of each parameter's weights and gradient

    def read(self, norm: Tensor, group: Group) -> dict[str, float]:
        """By tag, before the latest update, whose gradient had this norm. Call it on all ranks."""
        totals: dict[str, Any] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for own in group.gather({name: pair.tolist() for name, pair in self._squares.items()}):
            for name, pair in own.items():
                totals[_layer_of(name)] += torch.tensor(pair, dtype=torch.float64)
        # An engine may have scaled or clipped the gradient, but all of it alike.
        scale = float(norm) ** 2 / max(float(sum(pair[1] for pair in totals.values())), 1e-300)
        return {
            tag: float(square) ** 0.5
            for layer, (weights, gradient) in sorted(totals.items())
            for tag, square in (
                (f"weight_norm/{layer}", weights),
                (f"grad_norm/{layer}", gradient * scale),
            )
        }

    def before_step(self) -> None:
        for tensor in (p for group in self._optimizer.param_groups for p in group["params"]):
            both = [tensor.detach(), tensor.grad]
            shard = self._shards.get(tensor)
            if shard is None:
                self._note(self._names[tensor], both)
                continue
            for name, (start, counts) in shard.places.items():
                span = slice(start, start + counts[shard.peers.rank])
                if span.stop > span.start:
                    self._note(name, [shard.own_part(x)[span] for x in both])

    def _note(self, name: str, both: Sequence[Tensor]) -> None:
        squares = torch.stack([total_norm([x]) for x in both]).square()
        self._squares.setdefault(name, squares).copy_(squares)  # in place, for a CUDA graph


def _layer_of(name: str) -> str:
    if layer := re.match(r"layers\.(\d+)", name):
        return f"layer_{int(layer[1]):02d}"
    return name.partition(".")[0]
