"""Estimates what a rank sends in an update, how long that takes, and how much of it is hidden."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from txl_dist.config import Config
from txl_dist.model.counts import count_parameters, layers_in_a_block, parameter_shapes
from txl_dist.model.ops import DTYPES
from txl_dist.planning.memory import Placement, ranks_in_a_replica, replica_count, stored_bytes

BACKWARD_SHARE = 2 / 3  # of a pass's time
ZERO_3_KEEPS_UP_TO = 100_000  # elements: DeepSpeed gathers smaller tensors only once in a step


@dataclass(frozen=True)
class Hardware:
    """One GPU, and the network between the nodes."""

    tflops: float  # sustained on useful work
    bandwidth: float  # GB/s that it can send within its node
    capacity: float = math.inf  # bytes
    network: float = math.inf  # Gbit/s that a whole node can send


class Traffic(NamedTuple):
    """One rank's communication. Seconds that no computation overlaps are `exposed`."""

    bytes_sent: float
    seconds: float
    exposed: float

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*(own + more for own, more in zip(self, other, strict=True)))


def within_a_replica(
    config: Config, place: Placement, passes: int, compute: float, hardware: Hardware
) -> Traffic:
    """ZeRO's and the optimizer's, in an update whose `passes` take `compute` seconds."""
    stage = config.engine.zero_stage
    sent = _ring_bytes(config, place, passes)
    reduce, gather = (amount / _ring_rate(config, place, hardware) for amount in sent)
    backward = BACKWARD_SHARE * compute
    forward = compute - backward

    # The first block and the embeddings are needed first and finished last, so nothing hides them.
    shapes = parameter_shapes(config).items()
    in_layers = sum(shape.numel() for name, shape in shapes if name.startswith("layers."))
    blocks = config.model.n_layer // layers_in_a_block(config.model.n_layer)
    later = 1 if stage == 3 else 1 - 1 / blocks
    can_hide = later * in_layers / count_parameters(config)
    window = later * [0, backward / passes, backward, backward][stage]
    hidden = min(can_hide * reduce, window)
    if stage == 3:
        hidden += min(gather, forward)
    elif config.engine.can_update_fast and config.engine.fast_update:
        hidden += min(can_hide * gather, later * forward / passes)
    zero = Traffic(sum(sent), reduce + gather, reduce + gather - hidden)
    return zero.plus(_muon(config, place, hardware)) if config.optim.name == "muon" else zero


def between_replicas(
    config: Config, place: Placement, step_s: float, hardware: Hardware
) -> Traffic:
    """A step's share of an exchange, in which each rank all-reduces its shard in 16 bits."""
    replicas = replica_count(config, place.nodes)
    ranks = ranks_in_a_replica(config, place)
    sent = 2 * (replicas - 1) / replicas * 2 * count_parameters(config) / ranks
    rate = 1e9 * hardware.bandwidth
    if place.nodes > 1:  # a node's ranks share its link
        rate = min(rate, 1e9 * hardware.network / 8 / min(ranks, place.ranks_per_node))
    exposed = max(sent / rate - config.train.delay * step_s, 0)
    return Traffic(*(own / config.train.sync_every for own in (sent, sent / rate, exposed)))


def _ring_rate(config: Config, place: Placement, hardware: Hardware) -> float:
    """Bytes a second. A ring leaves each node once, so it has the node's whole link."""
    leaves_a_node = ranks_in_a_replica(config, place) > place.ranks_per_node
    return 1e9 * min(hardware.bandwidth, hardware.network / 8 if leaves_a_node else math.inf)


def _ring_bytes(config: Config, place: Placement, passes: int) -> tuple[float, float]:
    """What one rank sends on a ring for an update: for the gradients, and for the weights."""
    engine = config.engine
    parameters = count_parameters(config)
    stage = engine.zero_stage
    fairscale = engine.name == "fairscale"
    # An all-reduce is two rounds of the ring. A reduce-scatter or an all-gather is one.
    gradient_rounds = [2, 1 + fairscale, 1 if fairscale else passes, passes][stage]
    gathered = parameters if stage else 0
    if stage == 3:
        sizes = (shape.numel() for shape in parameter_shapes(config).values())
        gathered += (passes - 1) * sum(size for size in sizes if size > ZERO_3_KEEPS_UP_TO)
    share = 1 - 1 / ranks_in_a_replica(config, place)
    gradient_bytes = DTYPES[engine.reduces_in(place.precision)].itemsize
    return (
        share * gradient_rounds * parameters * gradient_bytes,
        share * gathered * stored_bytes(config, place),
    )


def _muon(config: Config, place: Placement, hardware: Hardware) -> Traffic:
    """Its two all-to-alls in fp32, to the matrices' owners and back. FairScale needs neither."""
    if config.engine.name == "fairscale":
        return Traffic(0, 0, 0)
    ranks = ranks_in_a_replica(config, place)
    matrices = 4 * sum(
        shape.numel()
        for name, shape in parameter_shapes(config).items()
        if name.startswith(("layers.", "compressors.")) and name.endswith("weight") and shape[1:]
    )
    moved = 2 * matrices / ranks
    sent = moved * (1 - 1 / ranks)
    out_of_a_node = place.ranks_per_node * moved * max(1 - place.ranks_per_node / ranks, 0)
    seconds = max(sent / hardware.bandwidth, out_of_a_node / (hardware.network / 8)) / 1e9
    if config.engine.zero_stage == 0:  # every rank then gathers the whole matrices
        gathered = matrices * (1 - 1 / ranks)
        sent, seconds = sent + gathered, seconds + gathered / _ring_rate(config, place, hardware)
    return Traffic(sent, seconds, seconds)
