"""What the Penn Treebank recipe adds to dropout. All of it is off by default."""

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.attention.dropout import keep_mask
from txl_dist.config import ModelConfig
from txl_dist.model.ops import send


def drop_words(
    embedded: Tensor, tokens: Tensor, config: ModelConfig, seed: Tensor | None = None
) -> Tensor:
    """Zeroes every occurrence of some word types, and scales up the rest."""
    rate = config.dropword
    if not rate:
        return embedded
    if seed is None:
        ones = torch.ones(config.cluster_ranges[-1].stop, device=tokens.device)
        scale = send(F.dropout(ones, rate)[tokens], embedded.device)
    else:
        scale = keep_mask(seed, send(tokens, embedded.device).int(), rate) / (1 - rate)
    return embedded * scale.to(embedded.dtype)[..., None]


def activation_penalties(h: Tensor, config: ModelConfig) -> dict[str, Tensor]:
    penalties = {}
    if config.activation_penalty:
        penalties["activation"] = config.activation_penalty * h.float().square().mean()
    if config.temporal_penalty and h.size(1) > 1:
        penalties["temporal"] = config.temporal_penalty * h.float().diff(dim=1).square().mean()
    return penalties
