"""Compressive memory (Rae et al. 2019).

A segment of T tokens pushes T rows out of each layer's memory. They are compressed to T / rate
rows, which join the compressed memory. A learnt compressor has a loss of its own: the language
loss never reaches it, and its loss reaches nothing else.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.attention.sdpa import grouped_attention
from txl_dist.config import CompressConfig
from txl_dist.model.layer import Layer
from txl_dist.model.memory import Memory
from txl_dist.model.ops import Linear

DILATIONS = (1, 2, 4)


class Compressor(nn.Module):
    """One layer's compression function.

    A convolution whose kernel equals its stride is a linear map of each group.
    """

    def __init__(self, config: CompressConfig, d_model: int) -> None:
        super().__init__()
        self.config = config
        wide = config.rate * d_model
        dilations = DILATIONS if config.function == "dilated" else ()
        self.dilated = nn.ModuleList(Linear(2 * d_model, d_model) for _ in dilations)
        self.strided = Linear(wide, d_model) if config.is_learnt else None
        decodes = config.is_learnt and config.loss == "autoencoder"
        self.transposed = Linear(d_model, wide) if decodes else None

    def compress(self, rows: Tensor, real: Tensor, usage: Tensor | None) -> Tensor:
        """[B, T, d_model] to [B, T / rate, d_model]. Each lane's `real` [B, T] rows come last."""
        rate = self.config.rate
        if usage is not None:
            return _most_used(rows, real, usage, rate)
        for dilation, convolution in zip(DILATIONS, self.dilated, strict=False):
            rows = rows.where(real[..., None], 0)
            earlier = F.pad(rows, (0, 0, dilation, 0))[:, : rows.size(1)]
            rows = rows + convolution(torch.cat([earlier, rows], dim=-1))
        groups = rows.unflatten(1, (-1, rate))
        if self.strided is not None:
            return self.strided(groups.flatten(2))
        return groups.mean(2) if self.config.function == "mean" else groups.amax(2)

    def loss(
        self, layer: Layer, h: Tensor, rows: Tensor, compressed: Tensor, real: Tensor
    ) -> Tensor:
        """The reconstruction loss. A lane with no real rows adds zero: ZeRO needs it to run."""
        if self.transposed is not None:
            errors = (self.transposed(compressed).view_as(rows) - rows).float().square().mean(2)
            return ((errors * real).sum(1) / real.sum(1).clamp(min=1)).mean()
        q = layer.project_queries(h.detach(), frozen=True)

        def by_content(memory: Tensor, visible: Tensor) -> Tensor:
            k, v = layer.project_rows(memory, frozen=True)
            visible = visible | ~visible[:, -1:]  # a softmax over nothing would be NaN
            return grouped_attention(q, k, v, visible[:, None, None]).float()

        difference = by_content(compressed, real[:, :: self.config.rate]) - by_content(rows, real)
        return (difference.square().mean((1, 2, 3)) * real[:, -1]).mean()


def initial_weights(name: str, shape: torch.Size) -> Tensor:
    """A compressor's parameter that makes it mean pooling, whose rows a trained model can read."""
    if name.endswith(".bias") or ".dilated." in name:
        return torch.zeros(shape)
    d_model = min(shape)
    repeated = torch.eye(d_model).repeat(max(shape) // d_model, 1)
    return repeated if ".transposed." in name else repeated.T * d_model / max(shape)


def _most_used(rows: Tensor, real: Tensor, usage: Tensor, rate: int) -> Tensor:
    """One real row in `rate`, in text order and at the end. Ties go to the newer row."""
    best = usage.masked_fill(~real, -1).argsort(dim=1, stable=True)[:, -(rows.size(1) // rate) :]
    chosen = best.masked_fill(~real[:, ::rate], 0).sort(dim=1).values
    return rows.take_along_dim(chosen[..., None], dim=1)


def compress_evicted(
    compressors: Sequence[Compressor],
    layers: Sequence[Layer],
    layer_inputs: Sequence[Tensor],
    memory: Memory,
    starts: Tensor | None,
    usage: Sequence[Tensor] = (),
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Each layer's new compressed rows and, in training, the compressors' loss.

    `usage`, for `most_used` alone, is the attention [B, K] that each layer's keys received.
    """
    config = compressors[0].config
    length = layer_inputs[0].size(1)
    if length % config.rate:
        raise ValueError(f"a segment of {length} tokens cannot be compressed by {config.rate}")
    whole_groups = (memory.in_view(length, starts) - memory.mem_len) // config.rate
    real = (
        torch.arange(length, 0, -1, device=memory.filled.device)
        <= whole_groups[:, None] * config.rate
    )
    leaving = slice(memory.cmem_len, memory.cmem_len + length)

    results = []
    losses = []
    for i, (compressor, h) in enumerate(zip(compressors, layer_inputs, strict=True)):
        rows = memory.rows[i][:, leaving]
        if length > memory.mem_len:  # the segment's own first rows leave too
            rows = torch.cat([rows, h.detach()[:, : length - memory.mem_len].to(rows.dtype)], dim=1)
        results.append(compressor.compress(rows, real, usage[i][:, leaving] if usage else None))
        if compressor.training and config.is_learnt:
            losses.append(compressor.loss(layers[i], h, rows, results[-1], real))
    return results, {"compression": torch.stack(losses).mean()} if losses else {}
