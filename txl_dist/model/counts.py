"""How large a model is and how much work it does, from its config alone."""

from collections.abc import Mapping
from functools import cache

import torch

from txl_dist.config import CompressConfig, Config, ModelConfig
from txl_dist.model.transformer import TransformerXL


def parameter_shapes(config: Config) -> Mapping[str, torch.Size]:
    """By parameter name. A tied tensor appears once."""
    return _shapes(config.model, config.compress)


@cache  # planning asks again for each micro-batch size and stage that it tries
def _shapes(config: ModelConfig, compress: CompressConfig) -> Mapping[str, torch.Size]:
    with torch.device("meta"):
        model = TransformerXL(config, compress=compress)
    return {name: weight.shape for name, weight in model.named_parameters()}


def count_parameters(config: Config) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def training_flops_per_token(config: Config) -> float:
    """The useful multiplications and additions of one forward and backward pass.

    Not counted: masked scores, gradients for the memory's rows, recomputation, compression, the
    projection of positions (which lanes share), and the softmax's tails (whose use varies).
    """
    model, tgt_len = config.model, config.train.tgt_len
    remembered = config.train.mem_len + config.compress.cmem_len
    d_model, d_heads = model.d_model, model.n_head * model.d_head
    segment_rows = 3 * (4 * d_model * d_heads + 2 * d_model * model.d_inner)
    memory_rows = 2 * (2 * d_model * d_heads) * remembered / tgt_len
    attention = 3 * 3 * d_heads * (remembered + (tgt_len + 1) / 2)
    head_rows = len(model.cluster_ranges[0]) + len(model.cutoffs)
    head = 3 * model.cluster_widths[0] * (head_rows + d_model * model.has_projections)
    return 2 * (model.n_layer * (segment_rows + memory_rows + attention) + head)
