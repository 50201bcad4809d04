"""Which of an optimizer's parameter groups can be updated on ZeRO's flat shards.

An elementwise update, such as Adam's, can. Any other, such as Muon's, needs each parameter whole,
which `engines.whole` arranges. That is the default for an optimizer that declares nothing.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from txl_dist.checkpoint.format import OptimizerLayout
from txl_dist.train.optim.independence import check_independent
from txl_dist.train.optim.muon import Muon
from txl_dist.train.optim.state import DECLARATION, ParamGroup


def mark_elementwise_groups(
    optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str], saved: OptimizerLayout | None
) -> Sequence[str]:
    """Sets `elementwise` in each group. Returns the names of those groups' state, as "exp_avg".

    A resumed run goes on as its checkpoint has the state.
    """
    groups = optimizer.param_groups
    if saved:
        for group in groups:
            group["elementwise"] = not any(names[own] in saved.whole for own in group["params"])
        return saved.kinds
    states = [_elementwise_state(optimizer, group) for group in groups]
    kinds = next((own for own in states if own is not None), [])
    for group, own in zip(groups, states, strict=True):
        group["elementwise"] = own == kinds  # a checkpoint has the same kinds for all of them
        if own is None and type(optimizer) is not Muon:
            check_independent(optimizer, group)
    return kinds


def _elementwise_state(optimizer: torch.optim.Optimizer, group: ParamGroup) -> list[str] | None:
    """The names of the group's state, if its update is known to be elementwise."""
    if DECLARATION in group:
        return list(group[DECLARATION])
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    if type(optimizer) is torch.optim.SGD and not group["dampening"]:
        return ["momentum_buffer"] * bool(group["momentum"])
    return None
