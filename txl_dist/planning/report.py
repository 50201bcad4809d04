"""The figures that `txl plan` shows: a run's size, memory, time and cost on each number of GPUs."""

import math
from dataclasses import asdict, replace
from typing import Any

from txl_dist.config import Config, build_config
from txl_dist.data.lanes import even_passes, lanes_of_rank
from txl_dist.errors import UserError
from txl_dist.model.counts import count_parameters, training_flops_per_token
from txl_dist.planning import timing
from txl_dist.planning.budget import as_duration
from txl_dist.planning.memory import (
    USABLE_SHARE,
    Placement,
    estimate,
    largest_micro_batch,
    most_lanes,
    replica_count,
)
from txl_dist.planning.timing import StepCost
from txl_dist.planning.traffic import Hardware

NEARLY_FASTEST = 1.25  # times the shortest run; from there on, more GPUs are not worth having
SHARE_FOR_SAVES = 0.05  # of a run's time that the disk is busy, at the suggested interval


def plan(
    config: Config,
    place: Placement,
    hardware: Hardware,
    per_node: int,
    price: float | None = None,
    most_nodes: float = math.inf,
) -> dict[str, Any]:
    """All the figures of `txl plan`, by name. `price` is for one GPU and one hour."""
    train = config.train
    if train.replicas == "nodes" and place.world_size % place.nodes:
        raise UserError(
            f"train.replicas=nodes needs as many ranks on each node, but {place.world_size} do not "
            f"divide among {place.nodes} nodes."
        )
    replicas = replica_count(config, place.nodes)
    lanes = len(lanes_of_rank(train.batch_size, 0, place.world_size, replicas))
    tokens = train.steps * train.batch_size * train.tgt_len
    stages = [_at_stage(config, stage, place, hardware.capacity) for stage in range(4)]
    chosen = stages[config.engine.zero_stage]
    step = timing.step_cost(config, place, chosen["passes"], hardware)

    valid = _valid_counts(config, per_node)
    even = (n for n in valid if train.batch_size % n == 0 and n <= most_nodes * per_node)
    counts = sorted({*even, place.world_size})
    places = [replace(place, world_size=n, nodes=math.ceil(n / per_node)) for n in counts]
    scaling = [_on_gpus(config, each, hardware) for each in places]
    own = scaling[counts.index(place.world_size)]
    replicated = _replicated(config, place)
    fitting = [row for row in scaling if row["fits"]] or scaling
    shortest = min(row["hours"] for row in fitting)
    enough = next(row["gpus"] for row in fitting if row["hours"] <= NEARLY_FASTEST * shortest)
    checkpoint = timing.checkpoint_bytes(config, place)
    save_s = checkpoint / timing.DISK_BYTES_PER_S
    return {
        "parameters": count_parameters(config),
        "device": "gpu" if place.on_gpu else "cpu",
        "gpus": place.world_size,
        "nodes": place.nodes,
        "replicas": replicas,
        "hardware": asdict(hardware),
        "valid_gpu_counts": valid,
        "lanes_per_gpu": lanes,
        "tokens_per_gpu": lanes * train.tgt_len,
        "steps": train.steps,
        "total_tokens": tokens,
        "total_flops": tokens * training_flops_per_token(config),
        "precision": place.precision,
        "zero_stage": config.engine.zero_stage,
        "micro_batch_size": chosen["micro_batch_size"],
        "estimated_memory": stages,
        "bytes_per_step": round(step.bytes_sent),
        "estimated_communication_over_compute": step.communication / step.compute,
        "estimated_step_s": {k: v for k, v in step._asdict().items() if k != "bytes_sent"},
        "hours": own["hours"],
        "gpu_hours": own["gpu_hours"],
        "cost": None if price is None else price * own["gpu_hours"],
        "checkpoint_gib": checkpoint / 2**30,
        "disk_gib": timing.most_checkpoints(config) * checkpoint / 2**30,
        "suggested_checkpoint_every": _round_up(save_s / SHARE_FOR_SAVES / step.total),
        "suggested_eval_lanes": place.world_size,
        "most_useful_gpus": enough,
        "estimated_scaling": scaling,
        "with_replicas": replicated and _on_gpus(replicated, place, hardware),
        "warnings": _warnings(config, place, step, chosen["fits"]) + _of_nodes(own, fitting),
    }


def _valid_counts(config: Config, per_node: int) -> list[int]:
    """The numbers of GPUs that the run can use. With a replica on each node, in whole nodes."""
    counts = range(1, config.train.batch_size + 1)
    if config.train.replicas == "nodes":
        return [n for n in counts if n <= per_node or n % per_node == 0]
    return [n for n in counts if n % config.train.replicas == 0]


def _replicated(config: Config, place: Placement) -> Config | None:
    """The same run with a replica on each node, if it has fewer and could."""
    if replica_count(config, place.nodes) >= place.nodes or place.world_size % place.nodes:
        return None
    try:
        return build_config(config.flat() | {"train.replicas": "nodes"})
    except UserError:  # another of its settings rules them out
        return None


def _of_nodes(own: dict[str, Any], scaling: list[dict[str, Any]]) -> list[str]:
    smaller = [row for row in scaling if row["nodes"] < own["nodes"]]
    best = min(smaller, key=lambda row: row["hours"], default=own)
    if best["hours"] >= own["hours"]:
        return []
    return [
        f"Fewer nodes would be faster: {as_duration(best['hours'])} on {best['nodes']}, against "
        f"{as_duration(own['hours'])} on {own['nodes']}."
    ]


def communication_fix(config: Config, place: Placement) -> str:
    """A sentence on how a run could communicate less."""
    engine = config.engine
    fixes = ["use fewer GPUs" if place.on_gpu else "use fewer ranks", "raise train.batch_size"]
    if replica_count(config, place.nodes) > 1:
        fixes.insert(0, "raise train.sync_every")
    if _replicated(config, place):
        fixes.insert(0, "set train.replicas=nodes")
    if engine.name == "deepspeed" and engine.reduces_in(place.precision) == "fp32":
        fixes.append("set engine.reduce_dtype=bf16")
    return f"To fix that, {', '.join(fixes[:-1])} or {fixes[-1]}."


def _on_gpus(config: Config, place: Placement, hardware: Hardware) -> dict[str, Any]:
    memory = _at_stage(config, config.engine.zero_stage, place, hardware.capacity)
    step = timing.step_cost(config, place, memory["passes"], hardware)
    steps = config.train.steps
    seconds = steps * step.total
    validations = math.ceil(steps / config.eval.every) if config.eval.every else 0
    if tokens := config.eval.valid_tokens:
        seconds += validations * timing.validation_seconds(
            config, place.world_size, tokens, hardware
        )
    every = config.checkpoint.every
    interval = config.checkpoint.seconds_between
    # A validation that is the best so far is saved too, and most are.
    saves = max(every and steps / every, interval and seconds / interval, validations, 1)
    seconds += saves * timing.checkpoint_bytes(config, place) / timing.SNAPSHOT_BYTES_PER_S
    return {
        "gpus": place.world_size,
        "nodes": place.nodes,
        "step_ms": 1000 * step.total,
        "busy_share": step.compute / step.total,
        "hours": seconds / 3600,
        "gpu_hours": place.world_size * seconds / 3600,
        "fits": memory["fits"],
    }


def _round_up(number: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(max(number, 1)))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= number)


def _warnings(config: Config, place: Placement, step: StepCost, fits: bool) -> list[str]:
    warnings = []
    if not fits:
        warnings.append(
            "It is unlikely to fit. Raise engine.zero_stage, set "
            "model.activation_checkpointing=true, or lower train.micro_batch_size."
        )
    lanes = most_lanes(config, place)
    if (enough := math.ceil(config.train.batch_size / lanes)) < place.world_size:
        warnings.append(
            f"{enough} {'GPUs' if place.on_gpu else 'ranks'} would be as fast, since the busiest "
            f"would also have {lanes} lanes."
        )
    if step.communication > step.compute:
        warnings.append(
            f"Communication will dominate, at about {step.communication / step.compute:.1f} times "
            f"the computation. {communication_fix(config, place)}"
        )
    if place.on_gpu and step.host > step.compute + step.exposed:
        warnings.append(
            f"The GPUs will wait for the host, which needs about {1000 * step.host:.0f} ms a step. "
            "Use fewer GPUs or a larger train.batch_size."
        )
    return warnings


def _at_stage(config: Config, stage: int, place: Placement, capacity: float) -> dict[str, Any]:
    engine = config.engine.model_copy(update={"zero_stage": stage})
    config = config.model_copy(update={"engine": engine})
    size = config.train.micro_batch_size
    if size == "auto":
        size = largest_micro_batch(config, place, capacity) or 1
    passes, size = even_passes(config.train.batch_size, place.world_size, size)
    footprint = estimate(config, place, size)
    parts = asdict(footprint) | {"total": footprint.total}
    return {
        "zero_stage": stage,
        "micro_batch_size": size,
        "passes": passes,
        **{f"{name}_gib": amount / 2**30 for name, amount in parts.items()},
        "fits": footprint.total <= USABLE_SHARE * capacity,
    }
