"""Refuses a user's optimizer that would give a wrong result once each rank has only some tensors.

Nothing in an optimizer declares that, so a copy of it takes a few steps on two small tensors.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from txl_dist.errors import UserError, one_line
from txl_dist.train.optim.state import ParamGroup, changed_settings, flatten_state

LONGEST_SIDE = 256  # some optimizers treat small tensors in a simpler way


def check_independent(optimizer: torch.optim.Optimizer, group: ParamGroup) -> None:
    """Raises unless each of the group's tensors can be updated alone, and its state be saved."""
    name = type(optimizer).__name__
    like = max(group["params"], key=lambda p: (p.ndim == 2, p.numel()), default=torch.empty(4))
    shape = [min(size, LONGEST_SIDE) for size in like.shape]
    first = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        together = _after_steps(optimizer, group, [first, 3 * first])
        (alone,) = _after_steps(optimizer, group, [first])
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} failed in a trial of step() ({one_line(error)}).") from None
    if torch.equal(alone, first):
        raise UserError(f"{name} cannot be sharded: it does not update its own param_groups.")
    if not torch.allclose(together[0], alone, atol=1e-5, equal_nan=True):
        raise UserError(f"{name} cannot be sharded: one parameter's update depends on another's.")


def _after_steps(
    optimizer: torch.optim.Optimizer, like: ParamGroup, weights: Sequence[Tensor]
) -> list[Tensor]:
    group: ParamGroup = like | {"params": [weight.clone() for weight in weights], "lr": 0.1}
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=defaultdict(dict), param_groups=[group])
    for _ in range(3):
        for weight in group["params"]:
            weight.grad = weight.cos() + weight
        copy.step()
    flatten_state("", [list(copy.state.values()), changed_settings(group, like)])  # it may raise
    return group["params"]
