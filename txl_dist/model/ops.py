"""Linear layers and dropout that take a faster road on a CPU, and torch's own elsewhere."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.attention.dropout import GeneratorMasks, lane_mask

# Below this many multiplications, oneDNN's set-up costs more than it saves.
ONEDNN_FROM = 1 << 24


def send(ids: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for it."""
    if ids.is_cpu and device.type == "cuda":
        return ids.contiguous().pin_memory().to(device, non_blocking=True)
    return ids.to(device)


def _eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class Linear(nn.Module):
    """As `nn.Linear`, but its weights stay unset until the model initialises or loads them."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        weight, bias = _parameters(self, frozen)
        if (
            _eager_on_cpu(x)
            and x.dtype == weight.dtype == torch.float32
            and x.numel() * weight.size(0) >= ONEDNN_FROM
            and not torch.is_autocast_enabled("cpu")
            and onednn_is_faster()
        ):
            return OneDnnLinear.apply(x, weight, bias)
        return F.linear(x, weight, bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, *_parameters(self, frozen), self.eps)


def _parameters(module: Linear | LayerNorm, frozen: bool) -> tuple[Tensor, Tensor | None]:
    """Frozen for one call only: detaching in place would stop them learning for good."""
    weight, bias = module.weight, module.bias
    return (weight.detach(), None if bias is None else bias.detach()) if frozen else (weight, bias)


@cache
def onednn_is_faster() -> bool:
    """MKL, torch's default, leaves AVX-512 unused on AMD processors; oneDNN does not.

    This is decided by the hardware and not by a timing, so that a restart decides the same.
    """
    cpu_info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpu_info.exists()
        and "AuthenticAMD" in cpu_info.read_text()
    )


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight, bias).detach()  # as a view, it could not be changed

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows, d_rows = x.flatten(0, -2).contiguous(), d_out.flatten(0, -2)
        # oneDNN first copies a transposed left operand, which pays only for a large weight.
        large = weight.numel() >= 1 << 19
        product = _times_transposed if large else F.linear
        return (
            _times_transposed(d_out, weight.T) if needs_x else None,
            product(d_rows.T, rows.T) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
        )


class Dropout(nn.Module):
    """Dropout on [B, T, width], decided by each lane's seed or else by torch's generator.

    If `variational`, one mask serves all T rows.
    """

    def __init__(self, rate: float, variational: bool = False) -> None:
        super().__init__()
        self.rate, self.variational = rate, variational

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        if not (self.training and self.rate):
            return x
        if seeds is not None:
            shape = x[..., :1, :].shape if self.variational else x.shape
            return _masked(x, lane_mask(seeds, shape, self.rate), 1 / (1 - self.rate))
        if self.variational:
            return x * F.dropout(torch.ones_like(x[..., :1, :]), self.rate)
        if _eager_on_cpu(x):
            masks = GeneratorMasks(self.rate)
            return _masked(x, masks.keep(x.shape), masks.scale)
        return F.dropout(x, self.rate)


def _masked(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    return _CpuDropout.apply(x, keep, scale) if _eager_on_cpu(x) else x * keep * scale


class _CpuDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        keep = keep.view(torch.int8).expand_as(x)  # torch converts int8 faster than bool
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(d_out.dtype).mul_(d_out).mul_(ctx.scale), None, None
