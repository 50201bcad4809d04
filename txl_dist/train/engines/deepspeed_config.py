"""The DeepSpeed dict, derived from the config and merged with a user's own JSON."""

import json
from typing import Any

from txl_dist.errors import UserError
from txl_dist.model.ops import DTYPES
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.engines.guard import FIRST_LOSS_SCALE_POWER, LOSS_SCALE_WINDOW

LARGEST_BUCKET = 50_000_000  # elements; DeepSpeed's default would reserve gigabytes
_ACCUMULATE_DTYPE = "data_types.grad_accum_dtype"

# Settings that the trainer owns outright, and the config keys that replace them.
_RESERVED = {
    "optimizer": "optim.name",
    "scheduler": "optim.schedule",
    "amp": "engine.precision",
    "bfloat16": "engine.precision",
    "torch_autocast": "engine.precision",
}


def uses_fast_update(setup: EngineSetup) -> bool:
    """Whether ZeRO runs as `FastZeroEngine`, which does its own reduction and loss scaling."""
    engine = setup.engine
    if (engine.fast_update is True or setup.replicas > 1) and (key := _users_loss_scaling(setup)):
        raise UserError(
            f"--deepspeed_config sets {key}, which only DeepSpeed's own update follows. "
            "Remove it, or set engine.fast_update=false and train.replicas=1."
        )
    return engine.can_update_fast and bool(engine.fast_update) and not _users_loss_scaling(setup)


def describe_update(setup: EngineSetup) -> str:
    """Whose code reduces, checks and clips the gradients, for the run's first lines."""
    engine = setup.engine
    if uses_fast_update(setup):
        return "DeepSpeed's optimizer, with txl_dist's faster communication (engine.fast_update)"
    if engine.name == "fairscale" or engine.zero_stage == 0:
        library = "FairScale" if engine.name == "fairscale" else "DeepSpeed"
        return f"{library}'s own, with txl_dist's check for non-finite gradients"
    key = _users_loss_scaling(setup)
    return "DeepSpeed as it ships" + f", since --deepspeed_config sets {key}" * bool(key)


def _users_loss_scaling(setup: EngineSetup) -> str | None:
    given = _flatten(setup.deepspeed_extras).keys() - {"fp16.enabled"}
    keys = sorted(name for name in given if name.startswith("fp16."))
    return keys[0] if keys and setup.precision == "fp16" else None


def accumulate_dtype(setup: EngineSetup) -> str:
    """The type in which a rank adds up its micro-batches' gradients."""
    return _flatten(setup.deepspeed_extras).get(_ACCUMULATE_DTYPE) or "fp32"


def deepspeed_config(setup: EngineSetup, world_size: int, parameters: int) -> dict[str, Any]:
    extras = _flatten(setup.deepspeed_extras)
    derived = _derived(setup, world_size)
    if setup.engine.reduce_dtype == "auto" and extras.get("communication_data_type"):
        del derived["communication_data_type"]
    for name, value in extras.items():
        if (section := name.partition(".")[0]) in _RESERVED:
            raise UserError(
                f"--deepspeed_config sets {section}, which conflicts with {_RESERVED[section]}. "
                "Remove it and use the config keys."
            )
        if name in (_ACCUMULATE_DTYPE, "communication_data_type") and value not in (None, *DTYPES):
            raise UserError(
                f"--deepspeed_config sets {name} to {json.dumps(value)}. "
                f"Use one of {', '.join(DTYPES)}."
            )
        if name in derived and value != derived[name][0]:
            raise UserError(
                f"--deepspeed_config sets {name} to {json.dumps(value)}, but {derived[name][1]} "
                f"makes it {json.dumps(derived[name][0])}. Remove it, or make the two agree."
            )
    settings = (
        _defaults(setup, parameters) | extras | {name: pair[0] for name, pair in derived.items()}
    )
    del settings["train_batch_size"]  # DeepSpeed would insist on equal micro-batches
    # Told of only one micro-batch, offload would keep only one.
    settings["gradient_accumulation_steps"] *= setup.optim.update_every
    if setup.engine.zero_stage == 0:  # under autocast, and clipped by UpdateGuard
        settings |= {"gradient_clipping": 0.0, "bf16.enabled": False, "fp16.enabled": False}
        settings.pop(_ACCUMULATE_DTYPE, None)  # its gradients are always fp32
    elif uses_fast_update(setup):
        settings |= {"gradient_clipping": 0.0, "zero_optimization.compute_grad_norm": False}
        settings |= {"fp16.loss_scale": 1.0}
        settings.pop(_ACCUMULATE_DTYPE, None)  # DeepSpeed would replace ZeRO by another optimizer
    elif settings["gradient_accumulation_steps"] > 1:
        settings[_ACCUMULATE_DTYPE] = accumulate_dtype(setup)
    return _nest(settings)


def _derived(setup: EngineSetup, world_size: int) -> dict[str, tuple[Any, str]]:
    """Each setting with the config key that decides it."""
    engine = setup.engine
    size = setup.micro_batch_size
    count = setup.micro_batches
    optimizer_device = "none" if engine.offload == "none" else "cpu"
    weights_device = "cpu" if engine.offload == "all" else "none"
    return {
        "train_batch_size": (setup.batch_size or size * count * world_size, "train.batch_size"),
        "train_micro_batch_size_per_gpu": (size, "train.micro_batch_size"),
        "gradient_accumulation_steps": (count, "train.micro_batch_size"),
        "gradient_clipping": (setup.optim.clip, "optim.clip"),
        "bf16.enabled": (setup.precision == "bf16", "engine.precision"),
        "fp16.enabled": (setup.precision == "fp16", "engine.precision"),
        "communication_data_type": (engine.reduces_in(setup.precision), "engine.reduce_dtype"),
        "zero_optimization.stage": (engine.zero_stage, "engine.zero_stage"),
        "zero_optimization.offload_optimizer.device": (optimizer_device, "engine.offload"),
        "zero_optimization.offload_param.device": (weights_device, "engine.offload"),
    }


def _defaults(setup: EngineSetup, parameters: int) -> dict[str, Any]:
    bucket = min(parameters + 1024, LARGEST_BUCKET)
    return {
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers.throughput.enabled": False,  # its timer waits for the GPU at every step
        "bf16.check_grad_overflow": True,
        "fp16.initial_scale_power": FIRST_LOSS_SCALE_POWER,
        "fp16.loss_scale_window": LOSS_SCALE_WINDOW,
        "fp16.hysteresis": 1,
        # With the backward pass. DeepSpeed's own reduction can do so only on a GPU.
        "zero_optimization.overlap_comm": setup.device.type == "cuda" or uses_fast_update(setup),
        "zero_optimization.use_multi_rank_bucket_allreduce": False,  # it would send twice as much
        "zero_optimization.reduce_bucket_size": bucket,
        "zero_optimization.allgather_bucket_size": LARGEST_BUCKET,
    }


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings by dotted name, less those that say "auto", as Hugging Face's files do."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        elif value != "auto":
            flat[prefix + name] = value
    return flat


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, key = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        if not isinstance(branch, dict) or isinstance(branch.get(key), dict):
            raise UserError(f"--deepspeed_config: {name.partition('.')[0]} must be an object.")
        branch[key] = value
    return tree
