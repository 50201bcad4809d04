"""The training loop. `run.py` sets it up."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from txl_dist import console
from txl_dist.checkpoint.checkpointer import Checkpointer
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.config.schedule import StepRange
from txl_dist.errors import FinalError, TxlError
from txl_dist.train.coordinator import Coordinator, Decision
from txl_dist.train.divergence import DivergedError
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.metrics.profiler import StepProfiler
from txl_dist.train.replay import StepResult
from txl_dist.train.state import TrainState
from txl_dist.train.validation import Validator


@dataclass
class Trainer:
    """Trains one run on this rank. Every rank calls every method."""

    state: TrainState
    steps: StepRange
    coordinator: Coordinator
    checkpointer: Checkpointer
    validator: Validator
    logger: MetricsLogger
    profiler: StepProfiler
    group: Group

    def run(self) -> bool:
        """Trains to the last step, or to a stop request. Returns whether all work is done."""
        with self._running() as show_progress:
            self.rescore_older_checkpoints()
            self.validate_and_keep_best_if_due()  # a stop may have cut it short
            while not (decision := self.decide()).stop:
                if decision.save:
                    self.save()
                result = self.train_step(decision)
                show_progress(self.log_if_due(result))
                self.validate_and_keep_best_if_due()
            self.save_last()
            return self.check_finished()

    def decide(self) -> Decision:
        try:
            return self.coordinator.decide(self.state.step)
        except TxlError:
            if self.steps.is_between_updates(self.state.step):
                self.save_last()  # a bad shard is no reason to lose the steps before it
            raise

    def train_step(self, decision: Decision) -> StepResult:
        result = self.state.advance(decision.batch, decision.tail_targets)
        self.logger.meter.count_step()
        return result

    def log_if_due(self, result: StepResult) -> str | None:
        """Logs the step and judges its loss, which waits for the device. Returns a line on it."""
        state = self.state
        is_due = self.logger.is_due(state.step)
        if not (is_due or state.step == self.steps.first + 1):
            return None
        losses = state.train_step.mean_over_lanes(result.losses)
        note = self.logger.training(state, losses, result.norm) if is_due else None
        if "loss" in losses:
            state.monitor.observe(state.step, losses["loss"])
        if not self._count_skipped_updates() and state.monitor.is_healthy:
            self.checkpointer.confirm()
        state.monitor.check_loss(state.step)
        return note

    def save(self) -> None:
        """Starts a save, but not while updates are skipped for non-finite gradients."""
        if not self._count_skipped_updates():
            with self.logger.meter.paused():
                PROGRESS.mark(f"the save of step {self.state.step:,}")
                self.checkpointer.save(self.state.step, self.state.snapshot)

    def save_last(self) -> None:
        PROGRESS.mark(f"the save of step {self.state.step:,}")
        self.logger.flush()
        self.checkpointer.save_before_exit(self.state.step, self.state.snapshot)

    def validate_and_keep_best_if_due(self) -> None:
        """Validates. If a stop request cuts that short, the resumed run starts by doing it."""
        state = self.state
        if not self.validator.is_due(state):
            return
        # A crash that cannot be caught would most likely show in a start's first validation.
        must_commit = state.step == self.steps.last or not self.validator.has_run
        if must_commit or self.coordinator.is_save_due(state.step):
            self.save()
        with self.logger.meter.paused():
            if must_commit:
                self.checkpointer.wait()
            loss = state.valid_loss = self.validator.validate(state)
        if loss is not None and math.isfinite(loss):
            if loss < self.checkpointer.best_loss:
                self.save()
            self.checkpointer.record_validation(state.step, loss)

    def rescore_older_checkpoints(self) -> None:
        """Scores an earlier release's checkpoints as this one does, so that the best is known."""
        if self.state.step < self.steps.last:
            older = self.group.run_on_rank0(self.checkpointer.validated_on_the_front)
            if losses := self.validator.validate_again(older):
                self.checkpointer.replace_losses(losses)

    def check_finished(self) -> bool:
        """No later step will show whether the last update did harm, so a forward pass does."""
        state = self.state
        if state.step < self.steps.last or self.validator.is_due(state):
            return False
        if state.step > self.steps.first:
            state.monitor.check_last_weights(state.step, state.train_step.loss_again())
            if state.monitor.is_healthy:
                self.checkpointer.confirm()
        elif message := self.checkpointer.record.diverged:
            raise FinalError(message)
        return True

    def _count_skipped_updates(self) -> int:
        """How many of the latest updates had non-finite gradients. It raises after too many."""
        in_a_row = self.state.counters().skipped_in_a_row
        self.state.monitor.check_skipped(self.state.step, in_a_row)
        return in_a_row

    @contextmanager
    def _running(self) -> Iterator[Callable[[str | None], None]]:
        """Yields what to call after each step. On any exit, a save that has begun is finished."""
        with (
            console.progress("step", self.steps.last, self.state.step, lines=False) as bar,
            self.profiler,
            self.state.train_step,
            self.state.replicas or nullcontext(),
        ):

            def show_progress(note: str | None) -> None:
                bar.advance(note=note)
                self.profiler.step()

            try:
                yield show_progress
            except DivergedError as verdict:
                raise self._end_diverged(verdict) from None
            finally:
                self.checkpointer.wait()

    def _end_diverged(self, verdict: DivergedError) -> FinalError:
        state = self.state
        if self.steps.is_between_updates(state.step) and not state.counters().skipped_in_a_row:
            self.save()  # in case that the user knows better
        self.checkpointer.wait()
        message = f"The run has diverged: {verdict}. Try a lower optim.lr or more warm-up."
        if good := self.checkpointer.record.last_good:
            message += (
                f" The last good checkpoint, of step {good:,}, is kept: run.resume_from={good} "
                "goes back to it, and run.skip_steps=N then passes over N steps' text."
            )
        self.checkpointer.record_divergence(message)
        return FinalError(message)
