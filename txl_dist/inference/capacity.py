"""Refuses evaluation lengths whose caches could never fit in memory."""

import torch

from txl_dist.cluster.group import capacity_of
from txl_dist.config import EvalConfig, ModelConfig
from txl_dist.errors import UserError


def check_fits(
    model: ModelConfig, settings: EvalConfig, device: torch.device, lanes: int = 1
) -> None:
    """It counts only what every stream holds, at 2 bytes a number, so it errs towards trying."""
    tgt_len, mem_len = settings.lengths
    rows = mem_len + (settings.cmem_len or 0) + (0 if settings.same_length else tgt_len)
    needed = 2 * model.n_layer * rows * 2 * lanes * model.kv_heads * model.d_head
    if needed > (capacity := capacity_of(device, 1)):
        raise UserError(
            f"The keys and values of {rows:,} rows in {lanes:,} lane(s) need at least "
            f"{needed / 2**30:,.0f} GiB, but the {device.type} has {capacity / 2**30:,.0f} GiB. "
            "Lower eval.mem_len, eval.cmem_len or eval.tgt_len, or draw fewer samples at once."
        )
