"""Translates a state dict with the names of the authors' PyTorch code into this model's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_dist.config import ModelConfig

_LAYER_NAMES = {
    "output.weight": "dec_attn.o_net.weight",
    "attention_norm.weight": "dec_attn.layer_norm.weight",
    "attention_norm.bias": "dec_attn.layer_norm.bias",
    "expand.weight": "pos_ff.CoreNet.0.weight",
    "expand.bias": "pos_ff.CoreNet.0.bias",
    "contract.weight": "pos_ff.CoreNet.3.weight",
    "contract.bias": "pos_ff.CoreNet.3.bias",
    "feed_forward_norm.weight": "pos_ff.layer_norm.weight",
    "feed_forward_norm.bias": "pos_ff.layer_norm.bias",
}


def from_original(state: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Weights, or their gradients, by this model's names. A tied tensor is read only once."""
    weights = _embedding_and_softmax(state, config)
    relative = config.positions == "relative"
    if relative and not config.untie_r:
        weights["u_and_v"] = torch.stack([state["r_w_bias"], state["r_r_bias"]])
    for i in range(config.n_layer):
        layer = {ours: state[f"layers.{i}.{theirs}"] for ours, theirs in _LAYER_NAMES.items()}
        attention = f"layers.{i}.dec_attn"
        width = config.n_head * config.d_head
        if relative:
            layer["position.weight"] = state[f"{attention}.r_net.weight"]
            query, key_value = state[f"{attention}.qkv_net.weight"].tensor_split([width])
        else:
            query, key_value = (state[f"{attention}.{net}.weight"] for net in ("q_net", "kv_net"))
        layer["query.weight"] = query
        layer["key_value.weight"] = key_value
        if config.untie_r:
            biases = [state[f"layers.{i}.dec_attn.{name}"] for name in ("r_w_bias", "r_r_bias")]
            layer["u_and_v"] = torch.stack(biases)
        weights |= {f"layers.{i}.{name}": tensor for name, tensor in layer.items()}
    return weights


def _embedding_and_softmax(state: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    def rows(name: str, cluster: int) -> Tensor:
        """With div_val 1 the original keeps all clusters in one table."""
        if config.div_val > 1:
            return state[name.format(cluster)]
        words = config.cluster_ranges[cluster]
        return state[name.format(0)][words.start : words.stop]

    weights = {}
    for i in range(len(config.cluster_ranges)):
        weights[f"embedding.tables.{i}.weight"] = rows("word_emb.emb_layers.{}.weight", i)
        weights[f"softmax.tables.{i}.bias"] = rows("crit.out_layers.{}.bias", i)
        if not config.tie_weight:
            weights[f"softmax.tables.{i}.weight"] = rows("crit.out_layers.{}.weight", i)
        if config.has_projections and (i == 0 or config.div_val > 1):
            weights[f"embedding.projections.{i}.weight"] = state[f"word_emb.emb_projs.{i}"]
        if config.has_projections and (i == 0 or not config.tie_projs):
            weights[f"softmax.projections.{i}.weight"] = state[f"crit.out_projs.{i}"]
    if config.cutoffs:
        # The original gives tail i the head's column -i.
        weights["softmax.tail_entries.weight"] = state["crit.cluster_weight"].flip(0)
        weights["softmax.tail_entries.bias"] = state["crit.cluster_bias"].flip(0)
    return weights
