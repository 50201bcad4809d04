"""Two layers and an optimizer of your own, used without changing txl_dist.

PYTHONPATH=examples txl train model.layer=research:SwiGLU optim.name=research:adafactor
PYTHONPATH=examples txl eval runs/demo --trust-code
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import txl_dist
from txl_dist.config import OptimConfig

__version__ = "1.0"  # checkpoints record it


class SwiGLU(txl_dist.Layer):
    """A layer with a gated feed-forward (Shazeer 2020)."""

    def __init__(self, config: txl_dist.ModelConfig) -> None:
        super().__init__(config)
        self.gate = nn.Linear(config.d_model, config.d_inner, bias=False)

    def feed_forward(self, h: Tensor, seeds: Tensor | None) -> Tensor:
        return self.contract(self.dropout(F.silu(self.gate(h)) * self.expand(h), seeds))


class Rotary(txl_dist.Layer):
    """A layer with rotary positions (Su et al. 2021) in place of the paper's relative ones."""

    has_relative_positions = False

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        pairs = heads.size(-1) // 2
        speeds = 10_000 ** -(torch.arange(pairs, device=heads.device) / pairs)
        angles = positions[:, None, :, None] * speeds
        x, y, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        turned = [x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()]
        return torch.cat([*turned, rest], dim=-1)


def adafactor(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    """Its state is a mean for each row and column, so it needs each matrix whole."""
    return torch.optim.Adafactor(model.parameters(), lr=optim.lr)
