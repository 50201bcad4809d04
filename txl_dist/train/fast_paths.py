"""Settles which attention a run uses, and whether its layers are compiled."""

import importlib.util
import os
import shutil

import torch

from txl_dist.attention.choose import Trial, choose_attention, refuse_if_unavailable
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.errors import UserError
from txl_dist.model.precision import DTYPES


def should_compile(config: Config, device: torch.device) -> bool:
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if config.engine.compile is True and not has_compiler:
        raise UserError("engine.compile=true needs a C compiler. Install one, or set it to false.")
    if config.engine.compile is True and config.model.attention == "tiled":
        raise UserError("engine.compile=true does not go with model.attention=tiled. Use sdpa.")
    if config.engine.compile != "auto":
        return config.engine.compile
    possible = device.type == "cuda" and has_compiler and bool(importlib.util.find_spec("triton"))
    # The compiler tunes its kernels by timing them, so two starts may round differently.
    wanted = config.engine.can_compile and not config.run.deterministic
    return possible and wanted


def training_attention(
    config: Config, group: Group, precision: str, lanes: int, previous: str | None = None
) -> str:
    """Call it on all ranks."""
    model, train, dtype = config.model, config.train, DTYPES[precision]
    if model.attention != "auto":
        refuse_if_unavailable(model.attention, group.device, dtype)
        return model.attention
    if config.engine.compile is True and group.device.type == "cpu":
        return "sdpa"  # the tiled one's loops depend on its data
    keys = config.compress.cmem_len + train.mem_len + train.tgt_len
    trial = Trial(
        lanes, model.n_head, train.tgt_len, keys, model.d_head, dtype, model.dropatt, True
    )
    return choose_attention(trial, group, previous)
