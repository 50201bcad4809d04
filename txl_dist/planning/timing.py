"""Estimates the time of a step, a validation and a save. docs/reference/runs.md has the method."""

import math
from typing import NamedTuple

from txl_dist.config import Config
from txl_dist.inference.evaluate import SAMPLED_PIECES, sampled_context
from txl_dist.model.counts import (
    count_parameters,
    inference_flops_per_token,
    training_flops_per_token,
)
from txl_dist.planning.memory import Placement, most_lanes, replica_count, stored_bytes
from txl_dist.planning.traffic import Hardware, between_replicas, within_a_replica

# The host's seconds, from the `txl bench host` figures in docs/performance.md.
HOST_S_FOR_A_LAYER = {"compiled": 0.66e-3, "eager": 2.7e-3, "zero_3": 11e-3}  # in each micro-batch
HOST_S_FOR_AN_UPDATE = 2.5e-3
HOST_S_FOR_THE_LOOP = 1.3e-3  # all that remains beside a CUDA graph, whose launch is left out

DISK_BYTES_PER_S = 1e9  # assumed, for all ranks together
SNAPSHOT_BYTES_PER_S = 5e9  # likewise; the loop waits only for this copy to host memory


class StepCost(NamedTuple):
    """A step's times in seconds, and the bytes that it sends."""

    total: float
    compute: float
    communication: float
    exposed: float  # the communication that no computation overlaps
    host: float
    bytes_sent: float  # by one rank


def step_cost(config: Config, place: Placement, passes: int, hardware: Hardware) -> StepCost:
    """The mean over a run, whose late steps may share an update. `passes` are those of a step."""
    optim = config.optim
    steps = config.train.steps
    late = max(steps - optim.update_every_after, 0)
    alone = _update_cost(config, place, passes, hardware, steps=1)
    shared = _update_cost(config, place, passes, hardware, optim.update_every)
    weight = late / optim.update_every / steps
    pairs = zip(alone, shared, strict=True)
    return StepCost(*((1 - late / steps) * one + weight * several for one, several in pairs))


def _update_cost(
    config: Config, place: Placement, passes: int, hardware: Hardware, steps: int
) -> StepCost:
    train = config.train
    stage = config.engine.zero_stage
    passes *= steps
    tokens = steps * most_lanes(config, place) * train.tgt_len
    compute = tokens * training_flops_per_token(config) / (hardware.tflops * 1e12)
    traffic = within_a_replica(config, place, passes, compute, hardware)
    traffic = traffic.plus(between_replicas(config, place, compute + traffic.exposed, hardware))

    host = steps * HOST_S_FOR_THE_LOOP
    replays = config.engine.cuda_graphs is not False and config.engine.can_use_cuda_graphs
    if not (place.on_gpu and replays and steps == 1):
        path = "compiled" if config.wants_compilation(place.on_gpu) else "eager"
        for_a_layer = HOST_S_FOR_A_LAYER["zero_3" if stage == 3 else path]
        host += HOST_S_FOR_AN_UPDATE + passes * config.model.n_layer * for_a_layer
    total = max(compute + traffic.exposed, host)
    return StepCost(total, compute, traffic.seconds, traffic.exposed, host, traffic.bytes_sent)


def validation_seconds(config: Config, gpus: int, tokens: int, hardware: Hardware) -> float:
    """The busiest GPU's time. Each piece first re-reads the text that its memory depends on."""
    context = sampled_context(config.model, config.compress, config.resolved_eval())
    read = math.ceil(SAMPLED_PIECES / gpus) * (tokens / SAMPLED_PIECES + context)
    return read * inference_flops_per_token(config) / (hardware.tflops * 1e12)


def most_checkpoints(config: Config) -> int:
    """Those that are kept, the last good one among them, the best, and one being written."""
    return max(config.checkpoint.keep, 2) + bool(config.eval.every) + 1


def checkpoint_bytes(config: Config, place: Placement) -> int:
    """Weights and Adam's two moments in fp32, any mean of the weights, and every lane's memory."""
    copies: float = 3 + (config.optim.average_after is not None)
    if (replicas := replica_count(config, place.nodes)) > 1:
        copies = 3.5 * replicas + 2  # with a 16-bit change for each, and the outer update's state
    rows = config.train.batch_size * (config.train.mem_len + config.compress.cmem_len)
    memory = rows * config.model.n_layer * config.model.d_model * stored_bytes(config, place)
    return int(4 * copies * count_parameters(config)) + memory
