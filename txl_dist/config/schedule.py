"""The learning rate and the updates, as functions of the step alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from txl_dist.config.schema import OptimConfig


def steps_in_update(optim: OptimConfig, step: int, steps: int) -> range:
    """The steps whose gradients join `step`'s in one update, which the last of them makes."""
    if step <= optim.update_every_after or step > steps:
        return range(step, step + 1)
    first = step - (step - optim.update_every_after - 1) % optim.update_every
    return range(first, min(first + optim.update_every, steps + 1))


class StepRange(NamedTuple):
    """The steps of one start of a run: those after `first`, up to `last`."""

    first: int
    last: int
    total: int  # in the whole run
    optim: OptimConfig

    def update_of(self, step: int) -> range:
        return steps_in_update(self.optim, step, self.total)

    def is_between_updates(self, step: int) -> bool:
        """Whether no gradients are waiting for a later step's update, which a save would lose."""
        return step in (self.first, self.update_of(step)[-1])


def is_averaging(optim: OptimConfig, step: int) -> bool:
    return optim.average_after is not None and step > optim.average_after


def last_held_step(optim: OptimConfig, steps: int) -> int | None:
    """With `wsd`, the step after which the rate decays."""
    if optim.schedule != "wsd":
        return None
    return steps - (optim.decay_steps or round(optim.decay_share * steps))


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """The rate for `step`, counted from 1, in a run of `steps`."""
    warmup = optim.warmup_steps
    final = optim.final_lr
    if optim.average_lr is not None and is_averaging(optim, step):
        return optim.average_lr
    rate = optim.lr
    if step <= warmup:
        rate = optim.warmup_from + (optim.lr - optim.warmup_from) * step / warmup
    elif optim.schedule == "cosine":
        progress = min((step - 1 - warmup) / (optim.decay_steps or max(steps - warmup, 1)), 1)
        rate = final + (optim.lr - final) * (1 + math.cos(math.pi * progress)) / 2
    elif optim.schedule == "inv_sqrt":
        rate = max(optim.lr * math.sqrt(max(warmup, 1) / step), final)
    held = last_held_step(optim, steps)
    if held is not None and held < step <= steps:
        return min(rate, final + (optim.lr - final) * (steps - step + 1) / (steps - held))
    return rate


def points_past_the_end(optim: OptimConfig, steps: int) -> Iterator[str]:
    """A sentence for each part of the schedule that a run of `steps` never reaches."""
    warmup = optim.warmup_steps
    if warmup > steps:
        sampled = range(steps, 0, -math.ceil(steps / 1000))  # a decay may begin before the end
        peak = max(learning_rate(optim, step, steps) for step in sampled)
        yield f"optim.warmup_steps={warmup} is too long: the rate gets only to {peak:.2g}."
    held = last_held_step(optim, steps)
    if held is not None and held < 0:
        yield f"optim.decay_steps={optim.decay_steps} is too long: the rate never peaks."
    elif held is not None and held < warmup <= steps:
        yield f"optim.warmup_steps={warmup} overlaps the decay: the rate never peaks."
    decay = optim.decay_steps
    if optim.schedule == "cosine" and decay and warmup + decay > steps:
        yield f"optim.decay_steps={decay} is too long: the decay never ends."
    if optim.average_after is not None and optim.average_after >= steps:
        yield f"optim.average_after={optim.average_after} is too late: averaging never starts."
    if optim.update_every > 1 and (after := optim.update_every_after) >= steps:
        yield f"optim.update_every_after={after} is too late: every step updates."
