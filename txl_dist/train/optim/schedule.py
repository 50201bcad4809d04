"""The learning rate and the updates, as functions of the step alone."""

import math

from txl_dist.config import OptimConfig


def steps_in_update(optim: OptimConfig, step: int, steps: int) -> range:
    """The steps whose gradients join `step`'s in one update, which the last of them makes."""
    if step <= optim.update_every_after or step > steps:
        return range(step, step + 1)
    first = step - (step - optim.update_every_after - 1) % optim.update_every
    return range(first, min(first + optim.update_every, steps + 1))


def is_averaging(optim: OptimConfig, step: int) -> bool:
    return optim.average_after is not None and step > optim.average_after


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """The rate for `step`, counted from 1, in a run of `steps`."""
    warmup = optim.warmup_steps
    if optim.average_lr is not None and is_averaging(optim, step):
        return optim.average_lr
    if step <= warmup:
        return optim.warmup_from + (optim.lr - optim.warmup_from) * step / warmup
    if optim.schedule == "cosine":
        progress = min((step - 1 - warmup) / (optim.decay_steps or steps - warmup), 1)
        return optim.min_lr + (optim.lr - optim.min_lr) * (1 + math.cos(math.pi * progress)) / 2
    if optim.schedule == "inv_sqrt":
        return max(optim.lr * math.sqrt(max(warmup, 1) / step), optim.min_lr)
    return optim.lr
