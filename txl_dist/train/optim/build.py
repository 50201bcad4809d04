"""Builds the optimizer, on the model's own parameters. An engine then shards it."""

import inspect
from collections.abc import Callable

import torch
from torch import nn

from txl_dist.config import OptimConfig, plugins
from txl_dist.errors import UserError
from txl_dist.train.optim.muon import Muon

OptimizerBuilder = Callable[[nn.Module, OptimConfig], torch.optim.Optimizer]


def build_optimizer(
    model: nn.Module, optim: OptimConfig, matmul_dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    """The one that `optim.name` names. Adam is torch's: unlike DeepSpeed's it needs no compiler."""
    if optim.name == "muon":
        return Muon(model, optim, matmul_dtype)
    if optim.name not in ("adam", "adamw"):
        return plugins.resolve("optim.name", optim.name)(model, optim)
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
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"The optimizer's function gave {optimizer!r}, not a torch optimizer.")
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if {*optimized, *model.parameters()} - names.keys():
        raise UserError("Only the model's own parameters are trained and saved. Remove the others.")
    for parameter, name in names.items():
        if parameter not in optimized or not parameter.requires_grad:
            problem = "is in no group of the optimizer" if parameter.requires_grad else "is frozen"
            raise UserError(
                f"{name} {problem}, which ZeRO does not allow. To keep it fixed, give it a group "
                "with lr=0 in an optimizer of your own."
            )
    if optimizer.state:  # ZeRO replaces the parameters that it belongs to
        raise UserError(
            f"{type(optimizer).__name__} cannot be sharded: it must create its state in its first "
            "step, and not in its constructor."
        )
    if any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values()):
        raise UserError(
            f"{type(optimizer).__name__} cannot be sharded: it wraps another optimizer."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UserError(f"{type(optimizer).__name__} needs a closure, which no step here has.")
    if optim.only_compressors:
        _fix_all_but(optimizer, set(model.get_submodule("compressors").parameters()))
    return optimizer


def _fix_all_but(optimizer: torch.optim.Optimizer, trained: set[nn.Parameter]) -> None:
    """Moves all other parameters into groups whose rate is 0."""
    groups = []
    for group in optimizer.param_groups:
        groups.append(group | {"params": [p for p in group["params"] if p in trained]})
        groups.append(group | {"params": [p for p in group["params"] if p not in trained], "lr": 0})
    optimizer.param_groups = [group for group in groups if group["params"]]
