"""What `auto` means: on a GPU, the Triton kernel wherever it applies and passes its trial."""

from importlib.util import find_spec

import torch

from txl_dist.attention.fused import configs
from txl_dist.attention.fused.check import TOLERANCE
from txl_dist.attention.fused.configs import WIDEST_HEAD, AttentionShape
from txl_dist.attention.fused.trial import Verdict, run_trial
from txl_dist.cluster.group import Group
from txl_dist.config import Config, ModelConfig
from txl_dist.console import log
from txl_dist.errors import RunError, UserError


def training_shape(config: Config, dtype: torch.dtype, lanes: int = 1) -> AttentionShape:
    model = config.model
    queries = config.train.tgt_len
    keys = config.compress.cmem_len + config.train.mem_len + queries
    return AttentionShape(
        lanes, model.n_head, queries, keys, head_width(model), dtype, model.dropatt, training=True
    )


def head_width(model: ModelConfig) -> int:
    """The width that attention sees. Shaw's positions add a column."""
    return model.d_head + (model.positions == "shaw")


def kernel_applies(device_type: str, dtype: torch.dtype, width: int) -> bool:
    return device_type == "cuda" and dtype in TOLERANCE and width <= WIDEST_HEAD


def usual_attention(device_type: str, dtype: torch.dtype, width: int) -> str:
    """What `auto` gives, unless the kernel fails its trial."""
    if kernel_applies(device_type, dtype, width):
        return "triton"
    return "tiled" if device_type == "cpu" else "sdpa"


def choose_attention(shape: AttentionShape, group: Group, requested: str = "auto") -> str:
    """The implementation for all ranks. For the kernel, it also sets the tuned configurations.

    Call it on all ranks, before compiling the model or capturing a CUDA graph.
    """
    usual = usual_attention(group.device.type, shape.dtype, shape.width)
    if requested == "triton" and usual != "triton":
        raise UserError(
            "model.attention=triton needs a GPU, bf16 or fp16, and heads no wider than "
            f"{WIDEST_HEAD}. Set it to auto."
        )
    if requested == "tiled" and group.device.type != "cpu":
        raise UserError("model.attention=tiled is for CPUs. Set it to auto.")
    if (name := usual if requested == "auto" else requested) != "triton":
        return name

    with group.sync_errors():
        has_triton = find_spec("triton") is not None
        own = run_trial(shape, group.device) if has_triton else Verdict(failure="no Triton")
    configs.tuned[shape.variant] = own.configs
    failed = [verdict for verdict in group.gather(own) if verdict.failure]
    if not failed:
        return "triton"
    worst = max(failed, key=lambda verdict: verdict.is_wrong)
    problem = f"The Triton kernel failed its check ({worst.failure})."
    if requested == "auto":
        log.warning(f"{problem} Using sdpa.")
        return "sdpa"
    if worst.is_wrong:
        raise RunError(f"{problem} Set model.attention=auto.")
    # The fault may be the trial's own, as on a GPU that admits only one process.
    log.warning(f"{problem} model.attention=triton uses it all the same.")
    return "triton"
