"""Engines: backward, step, and state in or out by parameter name. They hide ZeRO and precision."""

import os

from txl_dist.model import TransformerXL
from txl_dist.train.engines.base import Engine, EngineSetup


def create_engine(model: TransformerXL, setup: EngineSetup) -> Engine:
    """Takes over `model`. Call it, and every method of the engine, on all ranks."""
    if setup.engine.name == "fairscale":
        from txl_dist.train.engines.fairscale_engine import FairScaleEngine

        return FairScaleEngine(model, setup)
    os.environ.setdefault("DS_ACCELERATOR", setup.device.type)  # read on import
    from txl_dist.train.engines.deepspeed_engine import ReplicatedEngine, ZeroEngine

    return (ZeroEngine if setup.engine.zero_stage else ReplicatedEngine)(model, setup)
