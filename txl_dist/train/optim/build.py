"""Builds the optimizer, on the model's own parameters. An engine then shards it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from txl_dist.config import OptimConfig
from txl_dist.errors import UserError

OptimizerBuilder = Callable[[nn.Module, OptimConfig], torch.optim.Optimizer]


def build_optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    """The default: torch's fused Adam, which unlike DeepSpeed's needs no compiler."""
    kind = torch.optim.AdamW if optim.name == "adamw" else torch.optim.Adam
    betas = (optim.beta1, optim.beta2)
    return kind(model.parameters(), optim.lr, betas, optim.eps, optim.weight_decay, fused=True)


def build_checked(
    build: OptimizerBuilder, model: nn.Module, optim: OptimConfig
) -> torch.optim.Optimizer:
    """The optimizer that `build` returns, unless an engine could not take it over."""
    if isinstance(build, type | torch.optim.Optimizer):
        raise UserError("optimizer= takes a function from (model, optim) to a torch optimizer.")
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizer = build(model, optim)
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if {*optimized, *model.parameters()} - names.keys():
        raise UserError("Only the model's own parameters are trained and saved. Remove the others.")
    for parameter, name in names.items():
        if parameter not in optimized or not parameter.requires_grad:
            raise UserError(
                f"The optimizer leaves out {name}. To freeze it, use a group with lr=0."
            )
    if build is not build_optimizer and (optimizer.state or not _can_be_sharded(optimizer)):
        raise UserError(
            f"{type(optimizer).__name__} cannot be sharded: its update must be elementwise, with "
            "state that starts at zero in its first step."
        )
    return optimizer


def _can_be_sharded(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it updates a matrix as it does the matrix's rows, starting from zeroed state."""
    whole = torch.arange(1.0, 7.0).view(2, 3)
    rows = [row.clone() for row in whole]
    groups = optimizer.param_groups

    def step(tensors: list[Tensor], lr: float) -> None:
        optimizer.param_groups = [groups[0] | {"params": tensors, "lr": lr}]
        for tensor in tensors:
            tensor.grad = tensor.square()
        optimizer.step()

    try:
        step(rows, 0.0)
        for state in optimizer.state.values():
            state.update({kind: value * 0 for kind, value in state.items()})
        for tensors in ([whole], rows) * 2:
            step(tensors, 0.1)
    except (RuntimeError, TypeError, ValueError):  # it needs matrices, or a closure
        return False
    finally:
        optimizer.param_groups = groups
        optimizer.state.clear()
    return torch.allclose(whole, torch.stack(rows))


def state_kinds(optimizer: torch.optim.Optimizer) -> list[str]:
    """The names of its state after a step, such as "exp_avg". Refuses what cannot be sharded."""
    kinds = [kind for kind in next(iter(optimizer.state.values()), {}) if kind != "step"]
    for parameter, state in optimizer.state.items():
        shapes = {kind: getattr(v, "shape", None) for kind, v in state.items() if kind != "step"}
        if shapes != dict.fromkeys(kinds, parameter.shape):
            raise UserError(
                f"{type(optimizer).__name__}'s state ({', '.join(state)}) cannot be sharded. "
                "Beside `step`, it must be a number for each weight, and alike in all groups."
            )
    return kinds
