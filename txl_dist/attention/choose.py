"""What `auto` means on a GPU: the Triton kernel, but only once it has proved right and faster."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from txl_dist.attention import IMPLEMENTATIONS
from txl_dist.attention.fused import configs
from txl_dist.attention.fused.configs import sample_tensors
from txl_dist.cluster.group import Group
from txl_dist.console import log
from txl_dist.errors import UserError, one_line

# The largest error allowed, as a share of the result's norm: a few of the type's roundings.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 5e-3}
TIMED_CALLS = 10


@dataclass(frozen=True)
class AttentionShape:
    """The attention that a run will compute."""

    lanes: int
    heads: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    dropout: float = 0.0
    training: bool = False


def kernel_applies(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in TOLERANCE


def refuse_if_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if name == "triton" and not kernel_applies(device, dtype):
        raise UserError("model.attention=triton needs a GPU, and bf16 or fp16. Set it to auto.")
    if name == "tiled" and device.type != "cpu":
        raise UserError("model.attention=tiled is for CPUs. Set it to auto.")


def choose_attention(
    shape: AttentionShape, group: Group, previous: str | None = None, requested: str = "auto"
) -> str:
    """The implementation for all ranks. A resumed run keeps its `previous` one if that works."""
    if requested != "auto":
        refuse_if_unavailable(requested, group.device, shape.dtype)
        if requested == "triton":
            tune_kernel(shape, group)
        return requested
    if not kernel_applies(group.device, shape.dtype):
        return "tiled" if group.device.type == "cpu" else "sdpa"
    if previous == "sdpa":  # perhaps after a fault that has since been fixed
        log.warning("This run has used sdpa, and keeps it. model.attention=triton overrides that.")
        return previous
    # The default is checked first, so that a kernel that cannot work costs no search.
    configs.tuned.pop(_variant(shape), None)
    _, failure = _on_all_ranks(lambda: check_kernel(shape, group.device), group)
    if not failure:
        tune_kernel(shape, group)
        if previous == "triton":
            return previous
        times, failure = _on_all_ranks(
            lambda: [_time(name, shape, group.device) for name in ("triton", "sdpa")], group
        )
    if failure:
        log.warning(f"The Triton kernel failed its check ({failure}). Using sdpa.")
        return "sdpa"
    kernel_s, sdpa_s = map(max, zip(*times, strict=True))  # the slowest rank sets the pace
    if kernel_s > sdpa_s:
        log.warning(f"The Triton kernel is {kernel_s / sdpa_s:.2f} times slower. Using sdpa.")
        return "sdpa"
    return "triton"


def tune_kernel(shape: AttentionShape, group: Group) -> None:
    """Sets the kernel's tile size, warps and stages for this process, from a cached search.

    Call it on all ranks, before compiling the model or capturing a CUDA graph. In deterministic
    mode the default stays, because timings differ between starts and tile sizes round differently.
    """
    variant = _variant(shape)
    configs.tuned.pop(variant, None)
    if not all(group.gather(_can_search(shape, group.device))):
        return
    from txl_dist.attention.fused.search import best_configs  # imports Triton

    sizes = configs.Shape(shape.lanes, shape.heads, shape.queries, shape.keys)
    with _forked_rng(group.device):
        best = best_configs(variant, sizes, group)
    if best is None:
        log.warning("The search found no kernel configuration without spills. Using the default.")
        return
    configs.tuned[variant] = best
    _, failure = _on_all_ranks(lambda: check_kernel(shape, group.device), group)
    if failure:
        del configs.tuned[variant]
        log.warning(f"The tuned kernel failed its check ({failure}). Using the default.")


def check_kernel(shape: AttentionShape, device: torch.device) -> float:
    """Compares it with the plain implementation in fp32. Returns the worst relative error."""
    tensors, first_key = _inputs(shape, device, lanes=1)
    first_key += (shape.keys - shape.queries) // 3  # as with a memory not yet full
    exact = [tensor.detach().float().requires_grad_(shape.training) for tensor in tensors]
    actual = _run("triton", tensors, first_key, shape.dropout)
    pairs = zip(actual, _run("plain", exact, first_key, shape.dropout), strict=True)
    errors = [float((a.float() - b).norm() / (b.norm() + 1e-3)) for a, b in pairs]
    worst = max(math.inf if math.isnan(error) else error for error in errors)
    if worst > TOLERANCE[shape.dtype]:
        raise ArithmeticError(f"it is off by {worst:.2g} of the plain result")
    return worst


def _variant(shape: AttentionShape) -> configs.Variant:
    return configs.Variant(shape.width, shape.dtype, shape.dropout > 0, shape.training)


def _can_search(shape: AttentionShape, device: torch.device) -> bool:
    return (
        kernel_applies(device, shape.dtype)
        and not torch.are_deterministic_algorithms_enabled()
        and torch.version.hip is None  # spills are read from NVIDIA's compiler
        and find_spec("triton") is not None
    )


def _forked_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _on_all_ranks(work: Callable[[], Any], group: Group) -> tuple[list[Any], str | None]:
    """Every rank's result, and the first rank's error if any failed."""
    result = None
    failure = None
    with _forked_rng(group.device):
        try:
            result = work()
        except Exception as error:  # a missing compiler, an old card, too little shared memory...
            failure = one_line(error)
    results, failures = zip(*group.gather((result, failure)), strict=True)
    return list(results), next(filter(None, failures), None)


def _inputs(shape: AttentionShape, device: torch.device, lanes: int) -> tuple[list[Tensor], Tensor]:
    sizes = configs.Shape(lanes, shape.heads, shape.queries, shape.keys)
    tensors = sample_tensors(_variant(shape), sizes, device)
    first_key = torch.zeros(lanes, shape.queries, dtype=torch.long, device=device)
    return [tensor.detach().requires_grad_(shape.training) for tensor in tensors], first_key


def _run(name: str, tensors: list[Tensor], first_key: Tensor, dropout: float) -> list[Tensor]:
    attention: Callable[..., Tensor] = IMPLEMENTATIONS[name]
    seeds = torch.arange(1, len(first_key) + 1, dtype=torch.int32, device=first_key.device)
    out = attention(*tensors[:6], first_key, dropout, seeds, tuple(tensors[6:]) or None)
    gradients = torch.autograd.grad(out, tensors, out.detach()) if out.requires_grad else ()
    return [out.detach(), *gradients]


def _time(name: str, shape: AttentionShape, device: torch.device) -> float:
    tensors, first_key = _inputs(shape, device, shape.lanes)

    def seconds(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            last = _run(name, tensors, first_key, shape.dropout)[-1]
        last.sum().item()  # waits for the device
        return time.perf_counter() - started

    try:
        seconds(1)  # compiles
        return seconds(TIMED_CALLS)
    except torch.OutOfMemoryError:
        return math.inf
