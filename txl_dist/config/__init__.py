"""The typed config tree, and how presets, YAML files and overrides become one."""

from txl_dist.config.load import build_config, load_config, override, to_yaml
from txl_dist.config.model import CompressConfig, ModelConfig
from txl_dist.config.schema import (
    Config,
    DataConfig,
    EngineConfig,
    EvalConfig,
    OptimConfig,
    TrainConfig,
)

__all__ = [
    "CompressConfig",
    "Config",
    "DataConfig",
    "EngineConfig",
    "EvalConfig",
    "ModelConfig",
    "OptimConfig",
    "TrainConfig",
    "build_config",
    "load_config",
    "override",
    "to_yaml",
]
