"""Decides when a checkpoint is due, and has it written."""

import math
import time

from txl_dist.checkpoint.store import CheckpointStore
from txl_dist.cluster.group import Group
from txl_dist.train.plan import RunPlan
from txl_dist.train.state import TrainState, save_state

REQUEST_FILE = "save-now"  # a user creates it in the run folder
SECONDS_BETWEEN_LOOKS = 1.0  # for that file, which on a network file system can outlast a step


class Saver:
    def __init__(self, plan: RunPlan, group: Group) -> None:
        self._plan, self._group, self._store = plan, group, CheckpointStore(plan.folder)
        self.saved_step, self._saved_at = plan.first_step, time.monotonic()
        self.newest_is_untried = plan.resumed is not None  # no update has worked from its weights
        self.saved_updates = plan.resumed.training["engine"]["updates"] if plan.resumed else 0
        self._user_asked = False
        self._next_look = 0.0
        self._scoring = plan.config.resolved_eval().scoring()
        group.on_leader(lambda: self._store.tidy(plan.first_step))

    def is_requested(self) -> bool:
        """By the clock or by the user. Only rank 0 looks, and then all ranks vote."""
        if not self._group.is_leader:
            return False
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            self._user_asked |= self._take_request()
        minutes = self._plan.config.checkpoint.every_minutes
        return self._user_asked or 0 < minutes * 60 <= now - self._saved_at

    def is_due(self, state: TrainState, requested: bool) -> bool:
        """Call it on all ranks."""
        every = self._plan.config.checkpoint.every
        by_step = every and state.step // every > self.saved_step // every
        return bool(requested or by_step or self._is_best(state.valid_loss))

    def save(self, state: TrainState) -> None:
        if state.step != self.saved_step:
            save_state(state, self._plan, self._group)
            self.saved_step, self._saved_at = state.step, time.monotonic()
            self.saved_updates = state.engine.counters.updates
            self.newest_is_untried = True
        self._user_asked = False

    def prune(self) -> None:
        """Not part of a save, since only the next update shows whether its weights are good."""
        if self.saved_step > self._plan.first_step:  # a start that saves nothing deletes nothing
            self._group.on_leader(lambda: self._store.prune(self._plan.config.checkpoint.keep))
        self.newest_is_untried = False

    def note_validation(self, state: TrainState) -> None:
        """A step that was saved before its validation was done gets its loss now."""
        loss = state.valid_loss
        if state.step == self.saved_step and loss is not None and math.isfinite(loss):
            self._group.on_leader(lambda: self._store.record_loss(state.step, loss, self._scoring))

    def _take_request(self) -> bool:
        request = self._plan.folder / REQUEST_FILE
        if asked := request.exists():
            request.unlink(missing_ok=True)
        return asked

    def _is_best(self, loss: float | None) -> bool:
        if loss is None:
            return False
        return self._group.on_leader(lambda: loss < self._store.best_loss(self._scoring))
