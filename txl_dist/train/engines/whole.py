"""Lets an optimizer that needs whole parameters, such as Muon, run on ZeRO's flat shards.

Each such parameter has one owner, which holds it in fp32 with its optimizer state. In a step:

    shards' gradients  --all-to-all-->  owners update  --all-to-all-->  shards' weights

So every rank does its share of the work, after the gradients have been summed and their norm taken.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from txl_dist.cluster.peers import Peers
from txl_dist.train.optim.state import ParamGroup, changed_settings, flatten_state, unflatten_state


class Place(NamedTuple):
    """Where a parameter lies in the ranks' shards."""

    start: int  # in this rank's
    counts: list[int]  # its elements in each rank's, in order


class Shard(NamedTuple):
    """This rank's part of some parameters, as the library hands it to the optimizer."""

    tensor: Tensor
    places: dict[str, Place]
    peers: Peers  # which have the other parts
    is_replicated: bool = False  # it holds all ranks' parts, and `places` are in this rank's

    def own_part(self, flat: Tensor) -> Tensor:
        """This rank's part of `tensor`, or of its gradient."""
        return flat.chunk(self.peers.size)[self.peers.rank] if self.is_replicated else flat


def places_in_chunks(spans: Mapping[str, range], length: int, peers: Peers) -> dict[str, Place]:
    """For a flat tensor of which each rank has an equal, consecutive part."""
    size = length // peers.size
    return {
        name: Place(
            max(span.start - peers.rank * size, 0),
            [
                len(range(max(span.start, at), min(span.stop, at + size)))
                for at in range(0, length, size)
            ],
        )
        for name, span in spans.items()
    }


@dataclass
class _Exchange:
    """Moves values between a shard and the whole parameters of their owners."""

    shard: Shard
    owned: list[list[str]]  # by rank
    device: torch.device  # of the collectives

    def to_owners(self, shard: Tensor, own: Sequence[Tensor]) -> None:
        self._all_to_all(self._by_owner(shard), self._by_holder(own))

    def to_shards(self, own: Sequence[Tensor]) -> None:
        flat = self.shard.tensor
        self._all_to_all(self._by_holder(own), self._by_owner(flat))
        if self.shard.is_replicated and len(self.owned) > 1:
            dist.all_gather(
                list(flat.chunk(len(self.owned))),
                self.shard.own_part(flat).clone(),
                self.shard.peers.process_group,
            )

    def _by_owner(self, flat: Tensor) -> list[list[Tensor]]:
        part = self.shard.own_part(flat)
        rank = self.shard.peers.rank
        places = ([self.shard.places[name] for name in names] for names in self.owned)
        return [[part[start : start + counts[rank]] for start, counts in own] for own in places]

    def _by_holder(self, own: Sequence[Tensor]) -> list[list[Tensor]]:
        counts = (self.shard.places[name].counts for name in self.owned[self.shard.peers.rank])
        pieces = [whole.view(-1).split(each) for whole, each in zip(own, counts, strict=True)]
        return [[parts[rank] for parts in pieces] for rank in range(len(self.owned))]

    def _all_to_all(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        sent: Sequence[Tensor] = [piece for pieces in sources for piece in pieces]
        filled = [piece for pieces in targets for piece in pieces]
        if len(self.owned) > 1:
            in_sizes, out_sizes = ([sum(map(len, own)) for own in x] for x in (sources, targets))
            received = torch.empty(sum(out_sizes), device=self.device)
            joined = torch.cat([self.shard.tensor[:0], *sent]).to(self.device)
            dist.all_to_all_single(
                received, joined, out_sizes, in_sizes, self.shard.peers.process_group
            )
            sent = received.split(list(map(len, filled))) if filled else []
        for target, source in zip(filled, sent, strict=True):
            target.copy_(source)


class WholeParameters:
    """Takes over the steps of an optimizer's groups that are not `elementwise`.

    Each parameter gets a group of its own, so that state kept in a group moves with it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> None:
        self._optimizer = optimizer
        self._first_groups = {
            names[parameter]: dict(group)
            for group in optimizer.param_groups
            for parameter in (() if group["elementwise"] else group["params"])
        }
        self._shapes = {name: parameter.shape for parameter, name in names.items()}
        self.weights: dict[str, Tensor] = {}  # those that this rank owns
        self._groups: dict[str, ParamGroup] = {}
        self._exchanges: dict[Tensor, _Exchange] = {}
        self._name_of: dict[Tensor, str] = {}
        self._within_step: tuple[list[ParamGroup], list[_Exchange]] = ([], [])
        self.is_priming = False

    def __contains__(self, name: str) -> bool:
        return name in self._first_groups

    def __len__(self) -> int:
        return len(self._first_groups)

    @property
    def shards(self) -> list[Tensor]:
        return list(self._exchanges)

    def own(self, name: str, weight: Tensor) -> None:
        """Makes this rank the owner. Enough by itself where the library keeps parameters whole."""
        self.weights[name] = weight
        self._name_of[weight] = name
        self._groups[name] = self._first_groups[name] | {"params": [weight]}

    @torch.no_grad()
    def share_out(self, shards: Sequence[Shard], peers: Peers, device: torch.device) -> None:
        """Chooses the owners. Shards are updated one after another, so each is divided evenly."""
        ranks = range(peers.size)
        totals = [0] * len(ranks)
        for shard in shards:
            if not all(name in self for name in shard.places):
                continue
            owned: list[list[str]] = [[] for _ in ranks]
            loads = [0] * len(ranks)
            for name in sorted(shard.places, key=lambda name: -math.prod(self._shapes[name])):
                owner = min(zip(loads, totals, ranks, strict=True))[-1]
                owned[owner].append(name)
                loads[owner] += math.prod(self._shapes[name])
            totals = [total + load for total, load in zip(totals, loads, strict=True)]
            for name in owned[peers.rank]:
                self.own(name, shard.tensor.new_empty(self._shapes[name]))
            self._exchanges[shard.tensor] = _Exchange(shard, owned, device)
        self.read_from_shards()

    @torch.no_grad()
    def read_from_shards(self) -> None:
        """Gives the owners the weights that the shards have."""
        for tensor, exchange in self._exchanges.items():
            exchange.to_owners(tensor, self._own_weights(exchange))

    def state(self) -> dict[str, Tensor]:
        """The optimizer's state for this rank's parameters."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            settings = changed_settings(self._groups[name], self._first_groups[name])
            tensors |= flatten_state(
                name, {"state": self._optimizer.state[weight], "group": settings}
            )
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            saved = unflatten_state(name, tensors, weight.device)
            group = self._groups[name]
            group |= saved["group"]
            state = self._optimizer.state[weight] = saved["state"]
            if isinstance(state.get("step"), Tensor) and not group.get("fused"):
                state["step"] = state["step"].cpu()  # where torch's optimizers keep it

    def _own_weights(self, exchange: _Exchange) -> list[Tensor]:
        return [self.weights[name] for name in exchange.owned[exchange.shard.peers.rank]]

    @torch.no_grad()
    def before_step(self) -> None:
        """Swaps whole parameters in, for whichever groups the library has left in the optimizer."""
        if not self._first_groups:
            return
        groups = self._optimizer.param_groups
        # A CUDA graph needs a fused optimizer's state to exist. Any other starts its own.
        due = [g for g in groups if g["elementwise"] or g.get("fused") or not self.is_priming]
        exchanges = [e for g in due for p in g["params"] if (e := self._exchanges.get(p))]
        for exchange in exchanges:
            own = self._own_weights(exchange)
            for weight in own:
                weight.grad = torch.empty_like(weight)
            exchange.to_owners(_gradient(exchange.shard.tensor), list(map(_gradient, own)))
        self._optimizer.param_groups = [own for group in due for own in self._split(group)]
        self._within_step = (groups, exchanges)

    @torch.no_grad()
    def after_step(self) -> None:
        """Sends the new weights back to the shards."""
        if not self._first_groups:
            return
        self._optimizer.param_groups, exchanges = self._within_step
        for exchange in exchanges:
            own = self._own_weights(exchange)
            exchange.to_shards(own)
            for weight in own:
                weight.grad = None

    def _split(self, group: ParamGroup) -> Iterator[ParamGroup]:
        if group["elementwise"]:
            yield from [group] if group["params"] else []
            return
        for parameter in group["params"]:
            exchange = self._exchanges.get(parameter)
            for weight in self._own_weights(exchange) if exchange else [parameter]:
                own = self._groups[self._name_of[weight]]
                own["lr"] = group["lr"]
                yield own


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad
