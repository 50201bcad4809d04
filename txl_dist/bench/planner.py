"""What a run will need, worked out from its config alone."""

from dataclasses import asdict
from typing import Any

from txl_dist.config import Config
from txl_dist.data.lanes import divisors, lanes_of_rank, micro_batches
from txl_dist.model.counts import count_parameters, training_flops_per_token
from txl_dist.train.footprint import USABLE_SHARE, Placement, estimate, largest_micro_batch

# Round figures for H100s on a fast fabric. They decide only when to warn.
ASSUMED_FLOPS_PER_S, ASSUMED_BYTES_PER_S = 400e12, 360e9


def plan(config: Config, place: Placement, capacity: float) -> dict[str, Any]:
    train = config.train
    lanes = lanes_of_rank(train.batch_size, 0, place.ranks)
    pinned = 1 if train.micro_batch_size == "auto" else train.micro_batch_size
    micro_batches(lanes, pinned)  # refuses a size that does not divide them
    flops = training_flops_per_token(config)
    tokens = train.steps * train.batch_size * train.tgt_len
    stages = [_at_stage(config, stage, place, capacity) for stage in range(4)]
    chosen = stages[config.engine.zero_stage]
    ratio = _communication_ratio(config, place, len(lanes) // chosen["micro_batch_size"], flops)

    warnings = []
    if not chosen["fits"]:
        warnings.append(
            "It is unlikely to fit. Raise engine.zero_stage, set "
            "model.activation_checkpointing=true, or lower train.micro_batch_size."
        )
    if ratio > 1:
        warnings.append(
            f"Communication will dominate, at about {ratio:.1f} times the computation. "
            "Use fewer GPUs, a larger train.batch_size, or engine.reduce_dtype=bf16."
        )
    return {
        "parameters": count_parameters(config),
        "gpus": place.ranks,
        "valid_gpu_counts": divisors(train.batch_size // pinned),
        "lanes_per_gpu": len(lanes),
        "tokens_per_gpu": len(lanes) * train.tgt_len,
        "total_tokens": tokens,
        "total_flops": tokens * flops,
        "precision": place.precision,
        "zero_stage": config.engine.zero_stage,
        "micro_batch_size": chosen["micro_batch_size"],
        "estimated_memory": stages,
        "estimated_communication_over_compute": ratio,
        "warnings": warnings,
    }


def _at_stage(config: Config, stage: int, place: Placement, capacity: float) -> dict[str, Any]:
    engine = config.engine.model_copy(update={"zero_stage": stage})
    config = config.model_copy(update={"engine": engine})
    size = config.train.micro_batch_size
    if size == "auto":
        size = largest_micro_batch(config, place, capacity) or 1
    footprint = estimate(config, place, size)
    parts = asdict(footprint) | {"total": footprint.total}
    return {
        "zero_stage": stage,
        "micro_batch_size": size,
        **{f"{name}_gib": amount / 2**30 for name, amount in parts.items()},
        "fits": footprint.total <= USABLE_SHARE * capacity,
    }


def _communication_ratio(config: Config, place: Placement, passes: int, flops: float) -> float:
    stage = config.engine.zero_stage
    gradient = 4 if config.engine.reduce_dtype == "fp32" else 2
    weight = 4 if place.precision == "fp32" else 2
    # Bytes that a ring moves for each parameter in a step.
    moved = [
        2 * gradient,
        gradient + weight,
        passes * gradient + weight,
        passes * (gradient + 2 * weight),
    ][stage]
    sent = moved * count_parameters(config) * (place.ranks - 1) / place.ranks
    work = flops * config.train.tgt_len * config.train.batch_size / place.ranks
    return (sent / ASSUMED_BYTES_PER_S) / (work / ASSUMED_FLOPS_PER_S)
