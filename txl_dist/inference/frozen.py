"""Builds a model for inference."""

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_dist.config import Config
from txl_dist.model import TransformerXL
from txl_dist.model.precision import DTYPES, resolve_precision


def frozen_model(
    config: Config, weights: Mapping[str, Tensor], device: torch.device
) -> TransformerXL:
    dtype = DTYPES[resolve_precision(config.eval.precision, device)]
    with device:
        model = TransformerXL(config.model, weights)
    return model.to(dtype).eval().requires_grad_(False)
