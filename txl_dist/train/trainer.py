"""The training loop."""

import time
from collections.abc import Callable
from typing import NamedTuple

from txl_dist import console
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.errors import RunError, TxlError
from txl_dist.train.checkpointing.checkpointer import Checkpointer
from txl_dist.train.engines.guard import Counters
from txl_dist.train.loader import Prefetcher
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.metrics.profiler import step_profiler
from txl_dist.train.optim.schedule import is_averaging, learning_rate, steps_in_update
from txl_dist.train.setup import RunSetup
from txl_dist.train.task import Batch
from txl_dist.train.validation import validate

SLOW_STEP_S = 1.0  # beside such a step a vote costs nothing, and a stop should not wait for another


class StepFlags(NamedTuple):
    """What the ranks agree on before a step."""

    stop: bool
    save: bool
    slow: bool  # steps take long, so the next vote should not start early
    tail_targets: list[int]  # the most that any rank has
    batch: Batch  # this rank's


class Trainer:
    """Trains one run on this rank. Every rank calls every method."""

    def __init__(self, setup: RunSetup, group: Group) -> None:
        config = setup.config
        self.setup = setup
        self.config = config
        self.group = group
        self.batches = Prefetcher(setup.loader, setup.last_step, group.device)
        self.state = setup.create_state(group)
        self.checkpointer = Checkpointer(config, setup.corpus, group, setup.resumed, setup.choices)
        steps = range(setup.first_step + 1, setup.last_step + 1)
        self.logger = MetricsLogger(config, setup.corpus, group, steps, setup.engine.precision)
        self.state.valid_loss = self.logger.already_logged.get("valid/loss")
        self._vote: Callable[[], StepFlags] | None = None
        self._last_vote_at = -float("inf")  # the first step compiles, so it counts as slow

    def run(self) -> bool:
        """Trains to the last step, or to a stop request. Returns whether all work is done."""
        state = self.state
        with (
            console.progress("step", self.setup.last_step, state.step) as bar,
            step_profiler(self.config, state.step, self.group.is_rank0) as profiler_step,
            state.train_step,
        ):
            self.validate_if_due()  # a stop may have cut it short
            flags = self.sync_flags()
            while not flags.stop:
                bar.advance(note=self.train_step(flags))
                profiler_step()
                self.validate_if_due()
                flags = self.sync_flags()
                self.save_if_due(flags)
            self.save_last()
        return state.step >= self.setup.last_step and not self._validation_is_due()

    def train_step(self, flags: StepFlags) -> str | None:
        """Takes a step, and logs it if that is due. Returns any note for the progress bar."""
        state = self.state
        config = self.config
        state.step += 1
        state.valid_loss = None
        if not (flags.slow or self._validation_is_due()):
            self._vote = self.start_vote()  # it will be over by the time that this step is
        losses, norm = state.train_step(state.step, flags.batch, flags.tail_targets)
        if norm is not None and is_averaging(config.optim, state.step):
            state.average.add(state.engine.full_state(WEIGHTS))
        self.logger.meter.count_step()
        if state.step % config.log.every and state.step != self.setup.last_step:
            return None
        lr = learning_rate(config.optim, state.step, config.train.steps)
        return self.logger.training(state.step, losses, lr, norm, self.check_counters())

    def validate_if_due(self) -> None:
        """Validates. If a stop request cuts that short, the resumed run starts by doing it."""
        if not self._validation_is_due():
            return
        state = self.state
        setup = self.setup
        with self.logger.meter.paused():
            state.train_step.release_graph()  # validation may need its memory
            state.valid_loss = validate(
                state, self.config, setup.corpus, setup.eval_attention, self.group, self.logger
            )
            self.checkpointer.record_validation(state)

    def save_if_due(self, flags: StepFlags) -> None:
        """Saves, but not while updates are skipped: that would push out the good checkpoints."""
        if flags.stop or not self._is_between_updates():
            return
        due = self.checkpointer.is_due(self.state, requested=flags.save)
        if due and not self.check_counters().skipped_in_a_row:
            self.save()

    def save_last(self) -> None:
        self.save()
        if not self.state.engine.counters.skipped_in_a_row:
            self.checkpointer.prune()

    def save(self) -> None:
        with self.logger.meter.paused():
            self.logger.sync()
            self.checkpointer.save(self.state)

    def sync_flags(self) -> StepFlags:
        vote = self._vote or self.start_vote()
        self._vote = None
        try:
            return vote()
        except TxlError:
            if self._is_between_updates():
                self.save()  # a bad shard is no reason to lose the steps before it
            raise

    def start_vote(self) -> Callable[[], StepFlags]:
        """Starts one exchange on whether to stop or save after `state.step`, and on the batch."""
        wanted = self.state.step >= self.setup.last_step or STOP.reason is not None
        stop = wanted and self._is_between_updates()
        slow = time.monotonic() - self._last_vote_at > SLOW_STEP_S
        self._last_vote_at = time.monotonic()
        batch: Batch = {}
        with self.group.vote(3 + len(self.config.model.cutoffs)) as vote:
            vote.values[:3] = stop, self.checkpointer.is_requested(), slow
            if not stop:
                with self.logger.meter.waiting_for_data():
                    batch = self.batches.batch(self.state.step + 1)
                vote.values[3:] = self.state.train_step.check(batch)

        def result() -> StepFlags:
            stop, save, slow, *tail_targets = vote.largest()
            return StepFlags(bool(stop), bool(save), bool(slow), tail_targets, batch)

        return result

    def check_counters(self) -> Counters:
        """Waits for the device, and ends a run that has diverged."""
        counters = self.state.engine.counters
        if counters.updates > self.checkpointer.saved_updates:  # so the saved weights are good
            with self.logger.meter.paused():
                self.checkpointer.prune()
        if counters.skipped_in_a_row < self.config.train.max_skipped_steps:
            return counters
        saved = self.checkpointer.saved_step
        kept = f"the checkpoint of step {saved:,} is kept" if saved else "nothing was saved"
        if self.checkpointer.latest_unconfirmed:
            kept += " (no update has worked since: to go further back, remove it)"
        raise RunError(
            f"The run has diverged: the {counters.skipped_in_a_row} steps up to step "
            f"{self.state.step:,} all had non-finite gradients, and {kept}. "
            "Try a lower optim.lr or more optim.warmup_steps."
        )

    def _is_between_updates(self) -> bool:
        """Whether no gradients are waiting for a later step's update, which a save would lose."""
        update = steps_in_update(self.config.optim, self.state.step, self.config.train.steps)
        return self.state.step in (self.setup.first_step, update[-1])

    def _validation_is_due(self) -> bool:
        step = self.state.step
        every = self.config.eval.every
        steps = self.config.train.steps
        if self.state.valid_loss is not None or not (step and every and self._is_between_updates()):
            return False
        update = steps_in_update(self.config.optim, step, steps)
        return step == steps or any(n % every == 0 for n in update)
