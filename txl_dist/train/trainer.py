"""The training loop."""

import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from txl_dist import console
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import STOP
from txl_dist.errors import FinalError, StoppedError, TxlError
from txl_dist.train.checkpointing.checkpointer import Checkpointer
from txl_dist.train.checkpointing.state import TrainState
from txl_dist.train.engines.guard import Counters
from txl_dist.train.loader import Prefetcher
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.metrics.profiler import step_profiler
from txl_dist.train.optim.schedule import is_averaging, learning_rate, steps_in_update
from txl_dist.train.run_dir import RunDir
from txl_dist.train.setup import RunSetup
from txl_dist.train.task import Batch
from txl_dist.train.validation import validate, validate_again

SLOW_STEP_S = 1.0  # beside such a step a vote costs nothing, and a stop should not wait for another


class StepFlags(NamedTuple):
    """What the ranks agree on before a step."""

    stop: bool
    save: bool
    writing: bool  # some rank is still busy with an earlier save
    slow: bool  # steps take long, so the next vote should not start early
    again: bool  # some rank's batch was not ready for an early vote
    tail_targets: list[int]  # the most that any rank has
    batch: Batch  # this rank's


class Trainer:
    """Trains one run on this rank. Every rank calls every method."""

    def __init__(self, setup: RunSetup, state: TrainState, group: Group, run_dir: RunDir) -> None:
        config = setup.config
        self.setup = setup
        self.config = config
        self.group = group
        self.run_dir = run_dir
        self.batches = Prefetcher(setup.loader, setup.resume.text_skipped, setup.last_step, group)
        self.state = state
        steps = range(setup.first_step + 1, setup.last_step + 1)
        spikes = self.state.engine.counters.spikes
        self.logger = MetricsLogger(
            config, setup.corpus, group, steps, setup.engine.precision, spikes, run_dir
        )
        self.checkpointer = Checkpointer(
            config, setup.corpus, group, setup.first_step, setup.choices, self.logger, run_dir
        )
        if steps and self.checkpointer.record.diverged:
            self.checkpointer.record_divergence(None)
        self.state.valid_loss = self.logger.already_logged.get("valid/loss")
        self._has_validated = False
        self._vote: Callable[[], StepFlags] | None = None
        self._last_vote_at = -float("inf")  # the first step compiles, so it counts as slow

    def run(self) -> bool:
        """Trains to the last step, or to a stop request. Returns whether all work is done."""
        state = self.state
        with (
            console.progress("step", self.setup.last_step, state.step, lines=False) as bar,
            step_profiler(
                self.config, state.step, self.group.is_rank0, self.run_dir
            ) as profiler_step,
            state.train_step,
        ):
            self.validate_older_checkpoints()
            self.validate_if_due()  # a stop may have cut it short
            flags = self.sync_flags()
            while not flags.stop:
                bar.advance(note=self.train_step(flags))
                profiler_step()
                self.validate_if_due()
                flags = self.sync_flags()
                self.save_if_due(flags)
            self.save_last()
            finished = state.step >= self.setup.last_step and not self._validation_is_due()
            if finished:
                self.check_last_weights()
        return finished

    def train_step(self, flags: StepFlags) -> str | None:
        """Takes a step, and logs it if that is due. Returns any note for the progress bar."""
        state = self.state
        config = self.config
        state.step += 1
        state.valid_loss = None
        if not (flags.slow or self._validation_is_due()):
            self._vote = self.start_vote(early=True)  # it will be over when this step is
        PROGRESS.mark(f"step {state.step:,}")
        losses, norm = state.train_step(state.step, flags.batch, flags.tail_targets)
        PROGRESS.is_starting = False
        if norm is not None and is_averaging(config.optim, state.step):
            state.average.add(state.engine.full_state(WEIGHTS))
        self.logger.meter.count_step()
        is_logged = state.step % config.log.every == 0 or state.step == self.setup.last_step
        if not (is_logged or state.step == self.setup.first_step + 1):
            return None
        means = state.train_step.mean_over_lanes(losses)
        counters = state.engine.counters
        note = None
        if is_logged:
            lr = learning_rate(config.optim, state.step, config.train.steps)
            forward_s = state.train_step.forward_seconds()
            by_layer = state.engine.layer_norms
            norms = by_layer.read(norm, self.group) if by_layer and norm is not None else {}
            note = self.logger.training(state.step, means, lr, norm, counters, forward_s, norms)
        state.monitor.observe(state.step, means["loss"])
        self.check_health(counters)
        return note

    def validate_if_due(self) -> None:
        """Validates. If a stop request cuts that short, the resumed run starts by doing it."""
        if not self._validation_is_due():
            return
        state = self.state
        setup = self.setup
        # A crash that cannot be caught would most likely show in a start's first validation.
        must_commit = state.step == setup.last_step or not self._has_validated
        self._has_validated = True
        with self.logger.meter.paused():
            self.checkpointer.finish()  # or an earlier save would wait for the validation's end
        if must_commit or self.checkpointer.is_due(state):
            self.save_unless_skipping()
        with self.logger.meter.paused():
            if must_commit:
                self.checkpointer.finish()
            PROGRESS.mark(f"the validation of step {state.step:,}")
            state.train_step.release_graph()  # validation may need its memory
            state.valid_loss = validate(
                state, self.config, setup.corpus, setup.eval_attention, self.group, self.logger
            )
            self.checkpointer.record_validation(state)

    def validate_older_checkpoints(self) -> None:
        """Scores an earlier release's checkpoints as this one does, so that the best is known."""
        if not self.config.eval.every or self.state.step >= self.setup.last_step:
            return
        setup = self.setup
        older = self.group.run_on_rank0(self.checkpointer.validated_on_the_front)
        if losses := validate_again(
            older, self.config, setup.corpus, setup.eval_attention, self.group
        ):
            self.checkpointer.replace_losses(losses)

    def save_if_due(self, flags: StepFlags) -> None:
        if not flags.writing:
            with self.logger.meter.paused():
                self.checkpointer.advance()
        is_due = flags.save or self.checkpointer.is_due(self.state)
        if is_due and not flags.stop and self._is_between_updates():
            self.save_unless_skipping()

    def save_unless_skipping(self) -> None:
        """Starts a save, but not while updates are skipped for non-finite gradients."""
        counters = self.state.engine.counters
        self._check_skipped_steps(counters)
        if not counters.skipped_in_a_row:
            with self.logger.meter.paused():
                PROGRESS.mark(f"the save of step {self.state.step:,}")
                self.checkpointer.save(self.state)

    def save_last(self) -> None:
        PROGRESS.mark(f"the save of step {self.state.step:,}")
        self.logger.flush()
        self.checkpointer.save_before_exit(self.state)

    def sync_flags(self) -> StepFlags:
        vote = self._vote or self.start_vote()
        self._vote = None
        try:
            flags = vote()
            return self.start_vote()() if flags.again and not flags.stop else flags
        except TxlError:
            if self._is_between_updates():
                self.save_last()  # a bad shard is no reason to lose the steps before it
            self.checkpointer.finish()
            raise

    def start_vote(self, early: bool = False) -> Callable[[], StepFlags]:
        """Starts one exchange on whether to stop or save after `state.step`, and on the batch.

        An `early` one never waits for data, since the other ranks would wait in the step's
        collectives, where NCCL times out.
        """
        checkpointer = self.checkpointer
        wanted = self.state.step >= self.setup.last_step or STOP.reason is not None
        stop = wanted and self._is_between_updates()
        slow = time.monotonic() - self._last_vote_at > SLOW_STEP_S
        self._last_vote_at = time.monotonic()
        batch: Batch = {}
        again = early and not self.batches.is_ready(self.state.step + 1)
        with self.group.vote(5 + len(self.config.model.cutoffs)) as vote:
            save = checkpointer.is_requested()
            vote.values[:5] = stop, save, checkpointer.is_writing, slow, again
            try:
                if not (stop or again):
                    with self.logger.meter.waiting_for_data():
                        batch = self.batches.batch(self.state.step + 1)
                    vote.values[5:] = self.state.train_step.check(batch)
            except StoppedError:
                vote.values[0] = True

        def result() -> StepFlags:
            values = vote.largest()
            stop, save, writing, slow, again = map(bool, values[:5])
            return StepFlags(stop, save, writing, slow, again, values[5:], batch)

        return result

    def check_health(self, counters: Counters) -> None:
        """Ends a run that has diverged. A healthy loss shows that the newest checkpoint is good."""
        self._check_skipped_steps(counters)
        monitor = self.state.monitor
        if monitor.is_healthy and not counters.skipped_in_a_row:
            self.checkpointer.confirm()
        if verdict := monitor.verdict(self.state.step):
            if self._is_between_updates():
                self.save_unless_skipping()  # in case that the user knows better
            self._end_diverged(verdict)

    def check_last_weights(self) -> None:
        """No later step will show whether the last update did harm, so a forward pass does."""
        state = self.state
        if state.step == self.setup.first_step:
            if message := self.checkpointer.record.diverged:
                raise FinalError(message)
            return
        if verdict := state.monitor.final_verdict(state.step, state.train_step.loss_again()):
            self._end_diverged(verdict)
        if state.monitor.is_healthy:
            self.checkpointer.confirm()
        self.checkpointer.finish()

    def _check_skipped_steps(self, counters: Counters) -> None:
        if counters.skipped_in_a_row >= self.config.train.max_skipped_steps:
            self._end_diverged(
                f"the {counters.skipped_in_a_row} steps up to step {self.state.step:,} "
                "all had non-finite gradients"
            )

    def _end_diverged(self, verdict: str) -> NoReturn:
        self.checkpointer.finish()
        message = f"The run has diverged: {verdict}. Try a lower optim.lr or more warm-up."
        if good := self.checkpointer.record.last_good:
            message += (
                f" The last good checkpoint, of step {good:,}, is kept: run.resume_from={good} "
                "goes back to it, and run.skip_steps=N then passes over N steps' text."
            )
        self.checkpointer.record_divergence(message)
        self.checkpointer.finish()
        raise FinalError(message)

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
