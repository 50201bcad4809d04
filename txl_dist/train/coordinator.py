"""Decides, before each step and for all ranks alike, whether to stop and whether to save."""

import math
import time
from typing import NamedTuple

from txl_dist.checkpoint.checkpointer import Checkpointer
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.config.schedule import StepRange, last_held_step
from txl_dist.config.schema import CheckpointConfig
from txl_dist.errors import StoppedError
from txl_dist.train.loader import Prefetcher
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Batch

SECONDS_BETWEEN_LOOKS = 1.0  # at the run folder, since on a network one can outlast a step
SECONDS_TO_RETRY = 60.0  # after a failed save


class Decision(NamedTuple):
    """What the ranks have agreed on, and this rank's batch for the next step."""

    stop: bool
    save: bool  # before the next step
    tail_targets: list[int]  # the most that any rank has, so that all use the same shapes
    batch: Batch


class Coordinator:
    """One small all-reduce between the hosts for each step, while a GPU works on the step before.

    A rank knows only of its own signals, clock and data, and any rank's wish or error goes for all.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        steps: StepRange,
        batches: Prefetcher,
        train_step: TrainStep,
        checkpointer: Checkpointer,
        run_dir: RunDir,
        group: Group,
    ) -> None:
        self._config = config
        self._steps = steps
        self.batches = batches
        self._train_step = train_step
        self._checkpointer = checkpointer
        self._run_dir = run_dir
        self._group = group
        self._next_look = 0.0
        self._asked_at = -math.inf  # when the user last asked for a save

    def decide(self, step: int) -> Decision:
        """What to do once `step` is done. Within an update, the run neither stops nor saves."""
        may_pause = self._steps.is_between_updates(step)
        batch: Batch = {}
        tail_targets = [0] * len(self._train_step.tail_rows)
        with self._group.largest(2 + len(tail_targets)) as votes:
            stop = may_pause and (step >= self._steps.last or STOP.reason is not None)
            save = self._group.is_rank0 and self._poll_for_save() and may_pause
            try:
                if not stop:
                    batch = self.batches.batch(step + 1)
                    tail_targets = list(self._train_step.check(batch))
            except StoppedError:
                stop = True
            votes[:] = stop, save, *tail_targets
        any_stops, any_saves, *most_targets = votes
        must_save = bool(any_saves) or self.is_save_due(step)
        return Decision(bool(any_stops), must_save, most_targets, batch)

    def is_save_due(self, step: int) -> bool:
        """Whether the step count asks for a save. All ranks know that without an exchange."""
        begun = self._checkpointer.begun_step
        every = self._config.every
        before_decay = last_held_step(self._steps.optim, self._steps.total) or 0
        is_due = begun < before_decay <= step or bool(every and step // every > begun // every)
        return is_due and self._steps.is_between_updates(step)

    def _poll_for_save(self) -> bool:
        """Whether the clock or `save-now` asks for a save. It raises if the folder is gone."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            if self._run_dir.take_save_request():
                self._asked_at = now
        pause = self._config.seconds_between or math.inf
        if self._checkpointer.failures:
            pause = min(pause, SECONDS_TO_RETRY)
        begun_at = self._checkpointer.begun_at
        return self._asked_at > begun_at or now >= begun_at + pause
