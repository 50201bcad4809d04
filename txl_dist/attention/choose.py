"""What `auto` means on a GPU: the Triton kernel, but only once it has proved right and faster."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from txl_dist import console
from txl_dist.attention import IMPLEMENTATIONS
from txl_dist.cluster.group import Group
from txl_dist.errors import UserError, one_line

# The largest error allowed, as a share of the result's norm: a few of the type's roundings.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 5e-3}
TIMED_CALLS = 10


@dataclass(frozen=True)
class Trial:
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


def choose_attention(trial: Trial, group: Group, previous: str | None = None) -> str:
    """The same on every rank. `previous`, a resumed run's choice, is kept if it still works."""
    if not kernel_applies(group.device, trial.dtype):
        return "tiled" if group.device.type == "cpu" else "sdpa"
    if previous == "sdpa":  # perhaps after a fault that has since been mended
        console.warn("This run has used sdpa, and keeps it. model.attention=triton overrides that.")
        return previous
    failure, seconds = None, (0.0, 0.0)
    with torch.random.fork_rng([group.device] if group.device.type == "cuda" else []):
        try:
            check_kernel(trial, group.device)
            if previous != "triton":
                seconds = (_time("triton", trial, group.device), _time("sdpa", trial, group.device))
        except Exception as error:  # a missing compiler, an old card, too little shared memory...
            failure = one_line(error)
    failures, times = zip(*group.gather((failure, seconds)), strict=True)
    kernel_s, sdpa_s = map(max, zip(*times, strict=True))  # the slowest rank sets the pace
    if failure := next(filter(None, failures), None):
        console.warn(f"The Triton kernel failed its check ({failure}). Using sdpa.")
    elif kernel_s > sdpa_s:
        console.warn(f"The Triton kernel is {kernel_s / sdpa_s:.2f} times slower. Using sdpa.")
    else:
        return "triton"
    return "sdpa"


def check_kernel(trial: Trial, device: torch.device) -> float:
    """Compares it with the plain implementation in fp32. Returns the worst relative error."""
    tensors, first_key = _inputs(trial, device, lanes=1)
    first_key += (trial.keys - trial.queries) // 3  # as with a memory not yet full
    exact = [tensor.detach().float().requires_grad_(trial.training) for tensor in tensors]
    actual = _run("triton", tensors, first_key, 0.0)
    pairs = zip(actual, _run("plain", exact, first_key, 0.0), strict=True)
    errors = [float((a.float() - b).norm() / (b.norm() + 1e-3)) for a, b in pairs]
    if trial.dropout:
        # Whatever is dropped, the output is linear in v, so d_out . out equals d_v . v.
        out, _, _, d_v, *_ = _run("triton", tensors, first_key, trial.dropout)
        expected = float(out.float().square().sum())
        errors.append(abs(float((d_v.float() * tensors[2].detach()).sum()) / expected - 1))
    worst = max(math.inf if math.isnan(error) else error for error in errors)
    if worst > TOLERANCE[trial.dtype]:
        raise ArithmeticError(f"it is off by {worst:.2g} of the plain result")
    return worst


def _inputs(trial: Trial, device: torch.device, lanes: int) -> tuple[list[Tensor], Tensor]:
    H, D = trial.heads, trial.width
    by_row = [(lanes, rows, H, D) for rows in (trial.queries, trial.keys, trial.keys)]
    tensors = [torch.randn(shape, device=device).transpose(1, 2) for shape in by_row]
    tensors += [torch.randn(shape, device=device) for shape in ((H, trial.keys, D), (H, D), (H, D))]
    first_key = torch.zeros(lanes, trial.queries, dtype=torch.long, device=device)
    return [tensor.to(trial.dtype).requires_grad_(trial.training) for tensor in tensors], first_key


def _run(name: str, tensors: list[Tensor], first_key: Tensor, dropout: float) -> list[Tensor]:
    attention: Callable[..., Tensor] = IMPLEMENTATIONS[name]
    out = attention(*tensors, first_key, dropout)
    gradients = torch.autograd.grad(out, tensors, out.detach()) if out.requires_grad else ()
    return [out.detach(), *gradients]


def _time(name: str, trial: Trial, device: torch.device) -> float:
    tensors, first_key = _inputs(trial, device, trial.lanes)

    def seconds(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            last = _run(name, tensors, first_key, trial.dropout)[-1]
        last.sum().item()  # waits for the device
        return time.perf_counter() - started

    try:
        seconds(1)  # compiles
        return seconds(TIMED_CALLS)
    except torch.OutOfMemoryError:
        return math.inf
