"""The sinusoid table R of relative positions."""

import torch
from torch import Tensor


def relative_positions(
    count: int, d_model: int, clamp_len: int | None, device: torch.device
) -> Tensor:
    """[count, d_model], for distances `count - 1` down to 0.

    Always fp32, and by `outer`, which autocast leaves alone: bf16 cannot count past 256.
    """
    distances = torch.arange(count - 1, -1, -1, dtype=torch.float32, device=device)
    if clamp_len is not None:
        distances = distances.clamp(max=clamp_len)
    exponents = torch.arange(0, d_model, 2, dtype=torch.float32, device=device) / d_model
    angles = torch.outer(distances, 1 / 10000**exponents)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
