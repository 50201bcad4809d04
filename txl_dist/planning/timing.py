"""Estimates the time of a step, a validation and a save. docs/recipes.md gives the model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from txl_dist.config import Config
from txl_dist.inference.evaluate import SAMPLED_PIECES, sampled_context
from txl_dist.model.counts import (
    count_parameters,
    inference_flops_per_token,
    parameter_shapes,
    training_flops_per_token,
)
from txl_dist.model.ops import DTYPES
from txl_dist.planning.memory import Placement, most_lanes, stored_bytes

# The host's seconds, from the `txl bench host` figures in docs/performance.md.
HOST_S_FOR_A_LAYER = {"compiled": 2.0e-3, "eager": 8.7e-3, "zero_3": 34e-3}  # in each micro-batch
HOST_S_FOR_AN_UPDATE = 6.4e-3
HOST_S_FOR_THE_LOOP = 1.7e-3  # all that remains beside a CUDA graph, whose launch is left out

DISK_BYTES_PER_S = 1e9  # assumed, for all ranks together
SNAPSHOT_BYTES_PER_S = 5e9  # likewise; the loop waits only for this copy to host memory
BACKWARD_SHARE = 2 / 3  # of a pass's time
ZERO_3_KEEPS_UP_TO = 100_000  # elements: DeepSpeed gathers smaller tensors only once in a step


@dataclass(frozen=True)
class Hardware:
    """One GPU."""

    tflops: float  # sustained on useful work
    bandwidth: float  # GB/s that it can send
    capacity: float  # bytes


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
    sent = _bytes_sent(config, place, passes)
    reduce, gather = (amount / (hardware.bandwidth * 1e9) for amount in sent)

    # Only the layers' gradients are complete before the backward pass ends.
    shapes = parameter_shapes(config).items()
    in_layers = sum(shape.numel() for name, shape in shapes if name.startswith("layers."))
    backward = BACKWARD_SHARE * compute
    window = [0, backward / passes, backward, backward][stage]
    exposed = reduce + gather - min(reduce * in_layers / count_parameters(config), window)
    if stage == 3:
        exposed -= min(gather, compute - backward)

    host = steps * HOST_S_FOR_THE_LOOP
    replays = config.engine.cuda_graphs is not False and config.engine.can_use_cuda_graphs
    if not (place.on_gpu and replays and steps == 1):
        path = "compiled" if config.wants_compilation(place.on_gpu) else "eager"
        for_a_layer = HOST_S_FOR_A_LAYER["zero_3" if stage == 3 else path]
        host += HOST_S_FOR_AN_UPDATE + passes * config.model.n_layer * for_a_layer
    total = max(compute + exposed, host)
    return StepCost(total, compute, reduce + gather, exposed, host, sum(sent))


def _bytes_sent(config: Config, place: Placement, passes: int) -> tuple[float, float]:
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
    share = (place.world_size - 1) / place.world_size
    gradient_bytes = DTYPES[engine.reduces_in(place.precision)].itemsize
    return (
        share * gradient_rounds * parameters * gradient_bytes,
        share * gathered * stored_bytes(config, place),
    )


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
    copies = 3 + (config.optim.average_after is not None)
    rows = config.train.batch_size * (config.train.mem_len + config.compress.cmem_len)
    memory = rows * config.model.n_layer * config.model.d_model * stored_bytes(config, place)
    return 4 * copies * count_parameters(config) + memory
