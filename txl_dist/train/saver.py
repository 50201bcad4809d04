"""Decides when a checkpoint is due, and has it written."""

import math
import time

from txl_dist.checkpoint.store import CheckpointStore
from txl_dist.cluster.group import Group
from txl_dist.train.plan import RunPlan
from txl_dist.train.state import TrainState, save_state

REQUEST_FILE = "save-now"  # a user creates it in the run folder


class Saver:
    def __init__(self, plan: RunPlan, group: Group) -> None:
        self._plan, self._group, self._store = plan, group, CheckpointStore(plan.folder)
        self.saved_step, self._saved_at = plan.first_step, time.monotonic()
        self.newest_is_untried = plan.resumed is not None  # no update has worked from its weights
        self._scoring = plan.config.resolved_eval().scoring()
        group.on_leader(lambda: self._store.tidy(plan.first_step))

    def is_due(self, state: TrainState) -> bool:
        """Only rank 0 looks, since its wish to save becomes everyone's."""
        # While steps are being skipped, new checkpoints would only push out the good ones.
        if not self._group.is_leader or state.engine.counters.skipped_in_a_row:
            return False
        settings = self._plan.config.checkpoint
        by_step = (
            settings.every and state.step // settings.every > self.saved_step // settings.every
        )
        by_time = 0 < settings.every_minutes * 60 <= time.monotonic() - self._saved_at
        return bool(self._take_request() or by_step or by_time or self._is_best(state.valid_loss))

    def save(self, state: TrainState) -> None:
        if state.step != self.saved_step:
            save_state(state, self._plan, self._group)
            self.saved_step, self._saved_at = state.step, time.monotonic()
            self.newest_is_untried = True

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
        return loss is not None and loss < self._store.best_loss(self._scoring)
