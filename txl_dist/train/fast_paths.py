"""Settles which attention a run uses, whether its layers are compiled, and its steps replayed."""

import os
import shutil
from typing import Any

import torch

from txl_dist import console
from txl_dist.attention.choose import Trial, choose_attention
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.errors import UserError, one_line
from txl_dist.model.precision import DTYPES


def should_compile(config: Config, group: Group) -> bool:
    """Call it on all ranks."""
    if not config.wants_compilation(group.device.type == "cuda"):
        return False
    insisted = config.engine.compile is True
    if insisted and config.model.attention == "tiled":
        raise UserError("engine.compile=true does not go with model.attention=tiled. Use sdpa.")
    lacking = group.first(_lacking_to_compile(group.device))
    if lacking and insisted:
        raise UserError(f"engine.compile=true needs {lacking}. Mend that, or set it to false.")
    if lacking:
        console.warn(f"The layers run slower uncompiled, for want of {lacking}.")
    return not lacking


def should_use_cuda_graphs(
    config: Config,
    device: torch.device,
    deepspeed_extras: dict[str, Any] | None = None,
    dropout_by_lane: bool = True,
) -> bool:
    engine = config.engine
    if engine.cuda_graphs is False or not engine.can_use_cuda_graphs:
        return False
    obstacles = {
        "a CPU": device.type != "cuda",
        "--deepspeed_config, whose timers and monitors a replay would skip": deepspeed_extras,
        "this run, whose checkpoint draws dropout from torch's generator": not dropout_by_lane,
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle and engine.cuda_graphs is True:
        raise UserError(f"engine.cuda_graphs=true does not go with {obstacle}. Set it to auto.")
    if obstacle and device.type == "cuda":
        console.warn(f"Steps run slower without CUDA graphs, which do not go with {obstacle}.")
    return obstacle is None


def _lacking_to_compile(device: torch.device) -> str | None:
    if device.type == "cpu":
        found = any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))
        return None if found else "a C++ compiler"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds a C module, as every kernel's launcher will
    except Exception as error:
        return f"Triton, with a C compiler and Python's headers ({one_line(error)})"
    return None


def training_attention(
    config: Config, group: Group, precision: str, lanes: int, previous: str | None = None
) -> str:
    """Call it on all ranks."""
    model, train, dtype = config.model, config.train, DTYPES[precision]
    if model.attention == "auto" and config.engine.compile is True and group.device.type == "cpu":
        return "sdpa"  # the tiled one's loops depend on its data
    keys = config.compress.cmem_len + train.mem_len + train.tgt_len
    trial = Trial(
        lanes, model.n_head, train.tgt_len, keys, model.d_head, dtype, model.dropatt, True
    )
    return choose_attention(trial, group, previous, model.attention)
