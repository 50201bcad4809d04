"""Distributed training for Transformer-XL. docs/python.md describes the names exported here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from txl_dist.config import CompressConfig, ModelConfig
    from txl_dist.data.corpus import Corpus
    from txl_dist.data.lanes import Lanes
    from txl_dist.errors import TxlError
    from txl_dist.inference.generate import Sampling
    from txl_dist.inference.language_model import LanguageModel, load
    from txl_dist.model import Memory, TransformerXL

__all__ = [
    "CompressConfig",
    "Corpus",
    "Lanes",
    "LanguageModel",
    "Memory",
    "ModelConfig",
    "Sampling",
    "TransformerXL",
    "TxlError",
    "load",
]

# Imported on first use, since the command line must start without torch.
_MODULES = {
    "CompressConfig": "config",
    "Corpus": "data.corpus",
    "Lanes": "data.lanes",
    "LanguageModel": "inference.language_model",
    "Memory": "model",
    "ModelConfig": "config",
    "Sampling": "inference.generate",
    "TransformerXL": "model",
    "TxlError": "errors",
    "load": "inference.language_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'txl_dist' has no attribute '{name}'")
    return getattr(import_module(f"txl_dist.{_MODULES[name]}"), name)
