"""How large a model is and how much work it does, from its config alone."""

import torch

from txl_dist.config import ModelConfig
from txl_dist.model.transformer import TransformerXL


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """By parameter name. A tied tensor appears once."""
    with torch.device("meta"):
        return {name: weight.shape for name, weight in TransformerXL(config).named_parameters()}


def count_parameters(config: ModelConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def training_flops_per_token(config: ModelConfig, tgt_len: int, mem_len: int) -> float:
    """The useful multiplications and additions of one forward and backward pass.

    Not counted: masked scores, gradients for the memory's rows, recomputation, the projection
    of positions (which lanes share), and the softmax's tails (whose use depends on the text).
    """
    d_model, d_heads = config.d_model, config.n_head * config.d_head
    segment_rows = 3 * (4 * d_model * d_heads + 2 * d_model * config.d_inner)
    memory_rows = 2 * (2 * d_model * d_heads) * mem_len / tgt_len
    visible_keys = mem_len + (tgt_len + 1) / 2
    attention = 3 * 3 * d_heads * visible_keys
    head_rows = len(config.cluster_ranges[0]) + len(config.cutoffs)
    head = 3 * config.cluster_widths[0] * (head_rows + d_model * config.has_projections)
    return 2 * (config.n_layer * (segment_rows + memory_rows + attention) + head)
