"""Linear, norms and Dropout with faster paths on a CPU; precision and device helpers."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.attention.dropout import GeneratorMasks, lane_mask
from txl_dist.config import ModelConfig
from txl_dist.errors import UserError

# Below this many multiplications, oneDNN's set-up costs more than it saves.
ONEDNN_FROM = 1 << 24
FEW_ROWS = 8
LARGE_WEIGHT = 1 << 17  # elements


def to_device(ids: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for it."""
    if ids.is_cpu and device.type == "cuda":
        return ids.contiguous().pin_memory().to(device, non_blocking=True)
    return ids.to(device)


def _eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_fp32 = x.dtype == weight.dtype == torch.float32
    if _eager_on_cpu(x) and is_fp32 and is_amd() and not torch.is_autocast_enabled("cpu"):
        is_decoding = 0 < x.numel() <= FEW_ROWS * x.size(-1) and not torch.is_grad_enabled()
        if is_decoding and weight.numel() >= LARGE_WEIGHT:
            return linear_of_few_rows(x, weight, bias)
        if x.numel() * weight.size(0) >= ONEDNN_FROM and onednn_is_faster():
            return OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def linear_of_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` at the speed of memory. On AMD, MKL reads the weight with one thread, or twice."""
    rows = x.reshape(-1, x.size(-1))
    if len(rows) == 1:
        parts = weight.unflatten(0, (math.gcd(torch.get_num_threads(), len(weight)), -1))
        product = torch.bmm(rows.expand(len(parts), -1, -1), parts.mT)
    else:
        product = (weight @ rows.T).T.contiguous()
    product = product.view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


class Linear(nn.Linear):
    """An `nn.Linear` whose weights the model sets. With `frozen`, no gradient reaches them."""

    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        return linear(x, *_parameters(self, frozen))


class LayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` that also takes `frozen`."""

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, *_parameters(self, frozen), self.eps)


class RMSNorm(nn.RMSNorm):
    """An `nn.RMSNorm` that also takes `frozen`."""

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        weight = self.weight.detach() if frozen else self.weight
        normalised = F.rms_norm(x, self.normalized_shape, weight.to(x.dtype), self.eps)
        return normalised.to(x.dtype)  # autocast may widen it


def make_norm(config: ModelConfig) -> LayerNorm | RMSNorm:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.d_model, config.norm_eps)


def _parameters(module: Linear | LayerNorm, frozen: bool) -> tuple[Tensor, Tensor | None]:
    """The weight and bias; if `frozen`, detached for this call only."""
    weight = module.weight
    bias = module.bias
    return (weight.detach(), None if bias is None else bias.detach()) if frozen else (weight, bias)


@cache
def is_amd() -> bool:
    """The faster paths go by the hardware and not by a timing, so that a restart takes the same."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()


@cache
def onednn_is_faster() -> bool:
    """MKL, torch's default, leaves AVX-512 unused on AMD processors; oneDNN does not."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkldnn.is_available() and has_avx512 and is_amd()


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    """`F.linear` through oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight, bias).detach()  # as a view, it could not be changed

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = x.flatten(0, -2).contiguous()
        d_rows = d_out.flatten(0, -2)
        # oneDNN first copies a transposed left operand, which pays only for a large weight.
        large = weight.numel() >= 1 << 19
        product = _times_transposed if large else F.linear
        return (
            _times_transposed(d_out, weight.T) if needs_x else None,
            product(d_rows.T, rows.T) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
        )


def squared_relu(x: Tensor) -> Tensor:
    if _eager_on_cpu(x) and x.requires_grad:
        return _SquaredRelu.apply(x)
    active = x.relu()
    return active * active


class _SquaredRelu(torch.autograd.Function):
    """The same numbers, with two passes over the gradient in place of four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        active = x.relu()
        ctx.save_for_backward(active)
        return active * active

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (active,) = ctx.saved_tensors
        return (d_out * active).mul_(2)


def seeded_dropout(x: Tensor, seeds: Tensor, rate: float, variational: bool) -> Tensor:
    shape = x[..., :1, :].shape if variational else x.shape
    return _masked(x, lane_mask(seeds, shape, rate), 1 / (1 - rate))


class Dropout(nn.Dropout):
    """Dropout on [B, T, width], decided by each lane's seed or else by torch's generator.

    If `variational`, one mask serves all T rows.
    """

    def __init__(self, rate: float, variational: bool = False) -> None:
        super().__init__(rate)
        self.variational = variational
        self.seeded_dropout = seeded_dropout  # an attribute, so that it can be compiled

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        if not (self.training and self.p):
            return x
        if seeds is not None:
            return self.seeded_dropout(x, seeds, self.p, self.variational)
        if self.variational:
            return x * F.dropout(torch.ones_like(x[..., :1, :]), self.p)
        if _eager_on_cpu(x):
            masks = GeneratorMasks(self.p)
            return _masked(x, masks.keep(x.shape), masks.scale)
        return F.dropout(x, self.p)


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


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if precision == "auto" else precision
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use fp16.")
    if precision == "auto":
        return "bf16" if has_bf16 else "fp16"
    return precision
