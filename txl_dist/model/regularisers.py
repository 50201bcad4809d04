"""What the Penn Treebank recipe adds to dropout. All of it is off by default."""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.config import ModelConfig
from txl_dist.model.ops import send


def drop_words(embedded: Tensor, tokens: Tensor, config: ModelConfig) -> Tensor:
    """Zeroes every occurrence of some word types, and scales up the rest."""
    if not config.dropword:
        return embedded
    scale = F.dropout(
        torch.ones(config.cluster_ranges[-1].stop, device=tokens.device), config.dropword
    )
    return embedded * send(scale[tokens], embedded.device).to(embedded.dtype)[..., None]


def activation_penalties(h: Tensor, config: ModelConfig) -> dict[str, Tensor]:
    penalties = {}
    if config.activation_penalty:
        penalties["activation"] = config.activation_penalty * h.float().square().mean()
    if config.temporal_penalty and h.size(1) > 1:
        penalties["temporal"] = config.temporal_penalty * h.float().diff(dim=1).square().mean()
    return penalties
