"""How the Llama, Mistral, Qwen2 and Qwen3 of transformers name our sizes and weights."""

from collections.abc import Mapping

import torch

from txl_dist.config import ModelConfig

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
SETTINGS = {
    "n_layer": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "d_head": "head_dim",
    "d_inner": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_weight": "tie_word_embeddings",
    "context_len": "max_position_embeddings",
}
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_OUTSIDE_LAYERS = {
    "embedding.tables.0.weight": EMBEDDING,
    "softmax.tables.0.weight": HEAD,
    "final_norm.weight": "model.norm.weight",
}
_IN_A_LAYER = {
    "query": ["self_attn.q_proj"],
    "key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "output": ["self_attn.o_proj"],
    "attention_norm": ["input_layernorm"],
    "expand": ["mlp.gate_proj", "mlp.up_proj"],
    "contract": ["mlp.down_proj"],
    "feed_forward_norm": ["post_attention_layernorm"],
}


def their_names(name: str) -> list[str]:
    """The weights of transformers that, one above the other, make one of ours."""
    if name in _OUTSIDE_LAYERS:
        return [_OUTSIDE_LAYERS[name]]
    _, layer, module, kind = name.split(".")
    return [f"model.layers.{layer}.{theirs}.{kind}" for theirs in _IN_A_LAYER[module]]


def their_shapes(shapes: Mapping[str, torch.Size]) -> dict[str, list[int]]:
    return {
        theirs: [shape[0] // len(their_names(name)), *shape[1:]]
        for name, shape in shapes.items()
        for theirs in their_names(name)
    }


def their_settings(model: ModelConfig) -> dict[str, object]:
    """The keywords for the family's config class."""
    settings = {theirs: getattr(model, ours) for ours, theirs in SETTINGS.items()}
    rope: dict[str, object] = {"rope_type": "default", "rope_theta": model.rope_theta}
    if model.rope_scaling:
        values = (*model.rope_scaling[:3], int(model.rope_scaling[3]))
        rope |= {"rope_type": "llama3", **dict(zip(ROPE_SCALING, values, strict=True))}
    settings |= {"num_key_value_heads": model.kv_heads, "rope_parameters": rope}
    return settings | (
        {"sliding_window": model.sliding_window} if model.family == "mistral" else {}
    )
