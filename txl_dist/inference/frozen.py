"""Builds a model for inference."""

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_dist.attention.choose import Trial, choose_attention
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.inference.streams import CHUNK
from txl_dist.model import TransformerXL
from txl_dist.model.precision import DTYPES, resolve_precision


def inference_attention(config: Config, group: Group) -> str:
    """Call it on all ranks."""
    model, dtype = config.model, _dtype(config, group.device)
    keys = config.resolved_eval().lengths[1] + CHUNK
    trial = Trial(1, model.n_head, CHUNK, keys, model.d_head, dtype)
    return choose_attention(trial, group, requested=model.attention)


def frozen_model(
    config: Config, weights: Mapping[str, Tensor], device: torch.device, attention: str
) -> TransformerXL:
    with device:
        model = TransformerXL(config.model.using(attention), weights, config.compress)
    return model.to(_dtype(config, device)).eval().requires_grad_(False)


def _dtype(config: Config, device: torch.device) -> torch.dtype:
    return DTYPES[resolve_precision(config.eval.precision, device)]
