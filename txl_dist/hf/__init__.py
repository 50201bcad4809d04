"""Importing this lets transformers open what `txl export --format hf` writes."""

from txl_dist.errors import needing_extra

with needing_extra("hf"):
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from txl_dist.hf.model import TxlCache, TxlConfig, TxlForCausalLM

__all__ = ["TxlCache", "TxlConfig", "TxlForCausalLM"]

AutoConfig.register(TxlConfig.model_type, TxlConfig)
AutoModelForCausalLM.register(TxlConfig, TxlForCausalLM)
# With label smoothing, `Trainer` shifts the labels only for the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TxlConfig.model_type] = TxlForCausalLM.__name__
