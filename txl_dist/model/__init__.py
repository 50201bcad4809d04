"""Transformer-XL (Dai et al. 2019). `attention` has the legend for tensor shapes."""

from txl_dist.model.memory import Memory
from txl_dist.model.memory_transformer import MemoryTransformer
from txl_dist.model.transformer import TransformerXL

__all__ = ["Memory", "MemoryTransformer", "TransformerXL"]
