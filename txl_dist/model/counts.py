"""How large a model is and how much work it does, from its config alone."""

from collections.abc import Mapping
from functools import cache

import torch

from txl_dist.config import CompressConfig, Config, ModelConfig
from txl_dist.model.transformer import TransformerXL

LARGEST_BLOCK = 4  # layers; larger blocks take longer to compile
FEWEST_BLOCKS = 4  # with fewer, little of the reduction overlaps the backward pass


def parameter_shapes(config: Config) -> Mapping[str, torch.Size]:
    """Each parameter's shape, by name. A tied tensor appears once."""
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
    model = config.model
    tgt_len = config.train.tgt_len
    remembered = config.train.mem_len + config.compress.cmem_len
    d_model = model.d_model
    segment_rows = 3 * _linear(model)
    memory_rows = 2 * (2 * d_model * model.kv_heads * model.d_head) * remembered / tgt_len
    attention = 3 * _attention(model) * (remembered + (tgt_len + 1) / 2)
    return 2 * (model.n_layer * (segment_rows + memory_rows + attention) + 3 * _head(model))


def inference_flops_per_token(config: Config) -> float:
    """The FLOPs of scoring a token under the `eval` settings, with keys and values cached."""
    model = config.model
    settings = config.resolved_eval()
    attention = _attention(model) * (settings.lengths[1] + (settings.cmem_len or 0))
    return 2 * (model.n_layer * (_linear(model) + attention) + _head(model))


def _linear(model: ModelConfig) -> int:
    """The multiplications for a token in a layer's projections and feed-forward."""
    gates = 0 if model.gating == "none" else 12 * model.d_model
    heads = 2 * (model.n_head + model.kv_heads) * model.d_head
    feed_forward = (3 if model.activation == "swiglu" else 2) * model.d_inner
    return model.d_model * (heads + feed_forward + gates)


def _attention(model: ModelConfig) -> int:
    """The multiplications for a query and a key: by content, by position, and for the value."""
    return (2 if model.positions == "rotary" else 3) * model.n_head * model.d_head


def _head(model: ModelConfig) -> int:
    rows = len(model.cluster_ranges[0]) + len(model.cutoffs)
    return model.cluster_widths[0] * (rows + model.d_model * model.has_projections)


def layers_in_a_block(n_layer: int) -> int:
    """The layers that are compiled and sent together. One graph serves all, so it is a divisor."""
    largest = max(min(LARGEST_BLOCK, n_layer // FEWEST_BLOCKS), 1)
    return max(size for size in range(1, largest + 1) if n_layer % size == 0)
