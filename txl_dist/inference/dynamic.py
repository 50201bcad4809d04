"""Dynamic evaluation (Krause et al. 2019): score a segment, and only then learn from it.

Their update divides by gradient statistics from the training text. Adam without its first moment
gathers them on the way instead, so no training text is needed.
"""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch

from txl_dist.config import EvalConfig, ModelConfig
from txl_dist.data.corpus import Tokens
from txl_dist.model import TransformerXL


def dynamic_lr(model: ModelConfig, settings: EvalConfig) -> float:
    """By default it falls with width and depth, as an update's effect on the output rises."""
    return settings.dynamic_lr or 0.04 / (model.d_model * model.n_layer**0.5)


@torch.inference_mode(False)
@torch.enable_grad()
def dynamic_losses(
    model: TransformerXL, text: Tokens, settings: EvalConfig, scored: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Each segment's offset and losses, up to `scored` tokens. A copy of `model` learns."""
    tgt_len, mem_len = settings.lengths
    device = model.device.type
    dtype = next(model.parameters()).dtype
    learner = deepcopy(model).float().eval().requires_grad_(True)
    learner.compressors.requires_grad_(False)  # the language loss never reaches them
    weights: list[torch.Tensor] = [
        weight for weight in learner.parameters() if weight.requires_grad
    ]
    stored = [weight.detach().clone() for weight in weights]
    lr = dynamic_lr(model.config, settings)
    optimizer = torch.optim.Adam(weights, lr, betas=(0.0, 0.999), fused=True)
    scaler = torch.GradScaler(device, enabled=dtype == torch.float16)
    memory = learner.empty_memory(1, mem_len, settings.cmem_len)
    memory.filled.fill_(mem_len * settings.zero_memory)

    for offset in range(0, scored, tgt_len):
        count = min(tgt_len, scored - offset)
        # Compression takes whole groups. The padding comes last, so no scored token sees it.
        length = count + -count % (model.compress.rate if memory.cmem_len else 1)
        ids = torch.from_numpy(text.read(offset, length + 1))[None]
        starts = None
        if settings.within_documents:
            starts = torch.from_numpy(text.starts(offset, length))[None]
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            nll, memory, _ = learner(
                ids[:, :-1],
                ids[:, 1:],
                memory,
                starts=starts,
                same_length=settings.same_length,
                clamp_len=settings.clamp_len,
            )
        yield offset + 1, nll[0, :count].detach().cpu().numpy()

        optimizer.zero_grad()
        scaler.scale(nll.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            torch._foreach_lerp_(weights, stored, settings.dynamic_decay)
