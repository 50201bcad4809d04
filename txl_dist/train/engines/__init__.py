"""Engines: backward, step, and state in or out by parameter name. They hide ZeRO and precision."""

import os

from txl_dist.model import TransformerXL
from txl_dist.train.engines.base import Engine, EngineSetup


def create_engine(model: TransformerXL, setup: EngineSetup) -> Engine:
    """Takes over `model`. Call it, and every method of the engine, on all ranks."""
    engine = _engine_class(setup)(model, setup)
    if setup.compile:  # only now, since an engine starts with a step of another shape
        compile_layers(model)
    return engine


def compile_layers(model: TransformerXL) -> None:
    """One graph serves all layers, and shapes are fixed, so only the first step compiles."""
    from torch._inductor import config as inductor

    # Slurm signals every process of a job. A pool of compilers would die, and be waited for.
    inductor.compile_threads = 1
    for layer in model.layers:
        layer.compile(dynamic=False)


def _engine_class(setup: EngineSetup) -> type[Engine]:
    if setup.engine.name == "fairscale":
        from txl_dist.train.engines.fairscale_engine import FairScaleEngine

        return FairScaleEngine
    os.environ.setdefault("DS_ACCELERATOR", setup.device.type)  # read on import
    from txl_dist.train.engines.deepspeed_engine import ReplicatedEngine, ZeroEngine

    return ZeroEngine if setup.engine.zero_stage else ReplicatedEngine
