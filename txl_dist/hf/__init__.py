"""Importing this lets transformers open what `txl export --format hf` writes."""

from txl_dist.errors import needing_extra

with needing_extra("hf"):
    from transformers import AutoConfig, AutoModelForCausalLM

from txl_dist.hf.bundle import add_code
from txl_dist.hf.model import TxlCache, TxlConfig, TxlForCausalLM

__all__ = ["TxlCache", "TxlConfig", "TxlForCausalLM"]

TxlConfig.add_code = add_code
AutoConfig.register(TxlConfig.model_type, TxlConfig)
AutoModelForCausalLM.register(TxlConfig, TxlForCausalLM)
