"""Engines: backward, step, and state in or out by parameter name. They hide ZeRO and precision."""

import os

from txl_dist.model import TransformerXL
from txl_dist.train.engines.base import Engine, EngineSetup
from txl_dist.train.engines.deepspeed_config import uses_sharded_engine
from txl_dist.train.optim.build import OptimizerBuilder, build_optimizer


def create_engine(
    model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder = build_optimizer
) -> Engine:
    """Takes over `model`. Call it, and every method of the engine, on all ranks."""
    engine = _engine_class(setup)(model, setup, build)
    if setup.compile:  # only now, since an engine starts with a step of another shape
        assert engine.flat
        engine.flat.set_compiled(True)
    return engine


def _engine_class(setup: EngineSetup) -> type[Engine]:
    if setup.engine.name == "fairscale":
        from txl_dist.train.engines.fairscale_engine import FairScaleEngine

        return FairScaleEngine
    os.environ.setdefault("DS_ACCELERATOR", setup.device.type)  # read on import
    from txl_dist.train.engines.deepspeed_engine import ReplicatedEngine, ShardedEngine, ZeroEngine

    if uses_sharded_engine(setup):
        return ShardedEngine
    return ZeroEngine if setup.engine.zero_stage else ReplicatedEngine
