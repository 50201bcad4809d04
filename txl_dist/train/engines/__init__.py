"""Engines: backward, step, and state in or out by parameter name. They hide ZeRO and precision.

FastZeroEngine     DeepSpeed's ZeRO 1 and 2, with our reduction and overflow check: the default
StockZeroEngine    DeepSpeed's ZeRO as it ships: stage 3, offload, or `engine.fast_update=false`
ReplicatedEngine   DeepSpeed at stage 0
FairScaleEngine    FairScale's stages 1 and 2
"""

import os
from functools import partial

import torch

from txl_dist.model import TransformerXL
from txl_dist.train.engines.base import Engine, EngineSetup
from txl_dist.train.engines.deepspeed_config import uses_fast_update
from txl_dist.train.optim.build import OptimizerBuilder, build_optimizer


def create_engine(
    model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder | None = None
) -> Engine:
    """Takes over `model`. Call it, and every method of the engine, on all ranks."""
    in_bf16 = (
        setup.precision == "bf16" and setup.device.type == "cuda" and setup.engine.offload == "none"
    )
    named = partial(build_optimizer, matmul_dtype=torch.bfloat16 if in_bf16 else torch.float32)
    engine = _engine_class(setup)(model, setup, build or named)
    if setup.compile:  # only now, since an engine starts with a step of another shape
        assert engine.flat
        engine.flat.set_compiled(True)
    return engine


def _engine_class(setup: EngineSetup) -> type[Engine]:
    if setup.engine.name == "fairscale":
        from txl_dist.train.engines.fairscale_engine import FairScaleEngine

        return FairScaleEngine
    os.environ.setdefault("DS_ACCELERATOR", setup.device.type)  # read on import
    from txl_dist.train.engines.deepspeed_engine import (
        FastZeroEngine,
        ReplicatedEngine,
        StockZeroEngine,
    )

    if uses_fast_update(setup):
        return FastZeroEngine
    return StockZeroEngine if setup.engine.zero_stage else ReplicatedEngine
