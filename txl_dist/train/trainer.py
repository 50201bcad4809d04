"""The training loop."""

import time
from collections.abc import Callable
from typing import NamedTuple

from txl_dist import console
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.errors import RunError, TxlError
from txl_dist.train.engines.guard import Counters
from txl_dist.train.feed import Feed
from txl_dist.train.plan import RunPlan
from txl_dist.train.profiler import Profiler
from txl_dist.train.report import Reporter
from txl_dist.train.saver import Saver
from txl_dist.train.schedule import is_averaging, learning_rate
from txl_dist.train.state import load_state
from txl_dist.train.step import Batch
from txl_dist.train.validation import validate

SLOW_STEP_S = 1.0  # beside such a step a vote costs nothing, and a stop should not wait for another


class Decision(NamedTuple):
    """What the ranks agree on before a step."""

    stop: bool
    save: bool
    slow: bool  # steps take long, so the next vote should not start early
    batch: Batch | None  # with the most tail targets that any rank has; None if this rank stops


class Trainer:
    def __init__(self, plan: RunPlan, group: Group) -> None:
        self.plan, self.config, self.group = plan, plan.config, group
        self.feed, self.profiler = Feed(plan), Profiler(plan, group)
        self.state = load_state(plan, group)
        self.saver = Saver(plan, group)
        self.report = Reporter(plan, group)
        self.state.valid_loss = self.report.already_logged.get("valid/loss")
        self._last_vote_at = -float("inf")  # the first step compiles, so it counts as slow

    def run(self) -> bool:
        """Trains to the last step, or to a stop request. Returns whether all work is done."""
        state, last_step = self.state, self.plan.last_step
        try:
            with console.progress("step", last_step, state.step) as bar, self.profiler:
                self._loop(lambda note: bar.advance(note=note))
        finally:
            state.train_step.release_graph()  # NCCL cannot shut down while a graph holds its work
        return state.step >= last_step and not self.validation_is_due(state.step)

    def _loop(self, show_progress: Callable[[str | None], None]) -> None:
        state, early_vote = self.state, None
        while True:
            if self.validation_is_due(state.step):
                self.validate()
            decision = self.wait_for(early_vote or self.start_vote(state.step))
            if self.plan.is_between_updates(state.step):  # or a save would lose gradients
                if decision.stop:
                    self.save()
                    if not state.engine.counters.skipped_in_a_row:
                        self.prune()
                    return
                if self.saver.is_due(state, requested=decision.save):
                    self.save_unless_skipping()
            # Started now, the next vote is over by the time that this step is.
            can_vote_early = not (decision.slow or self._validates_at(state.step + 1))
            early_vote = self.start_vote(state.step + 1) if can_vote_early else None
            self.profiler.before_step(state.step + 1)
            assert decision.batch
            show_progress(self.train_step(decision.batch))

    def start_vote(self, steps_done: int) -> Callable[[], Decision]:
        """One exchange settles whether to stop, whether to save, and that all have their text."""
        wanted = steps_done >= self.plan.last_step or STOP.reason is not None
        stop = wanted and self.plan.is_between_updates(steps_done)
        now = time.monotonic()
        slow = now - self._last_vote_at > SLOW_STEP_S
        self._last_vote_at = now
        batch = None
        with self.group.vote(3 + len(self.config.model.cutoffs)) as vote:
            vote.values[:3] = stop, self.saver.is_requested(), slow
            if not stop:
                with self.report.meter.waiting_for_data():
                    batch = self.feed.batch(steps_done)
                vote.values[3:] = batch.tail_targets

        def decision() -> Decision:
            stop, save, slow, *tail_targets = vote.largest()
            agreed = batch and batch._replace(tail_targets=tuple(tail_targets))
            return Decision(bool(stop), bool(save), bool(slow), agreed)

        return decision

    def wait_for(self, vote: Callable[[], Decision]) -> Decision:
        try:
            return vote()
        except TxlError:
            if self.plan.is_between_updates(self.state.step):
                self.save()  # a bad shard is no reason to lose the steps before it
            raise

    def train_step(self, batch: Batch) -> str | None:
        """Returns a note for the progress bar if the step was logged."""
        state, config = self.state, self.config
        state.step += 1
        state.valid_loss = None
        losses, norm = state.train_step(state.step, batch)
        if norm is not None and is_averaging(config.optim, state.step):
            state.average.add(state.engine.tensors(WEIGHTS))
        self.report.meter.count_step()
        if state.step % config.log.every and state.step != self.plan.last_step:
            return None
        lr = learning_rate(config.optim, state.step, config.train.steps)
        return self.report.training(state.step, losses, lr, norm, self.check_counters())

    def check_counters(self) -> Counters:
        """Waits for the device, and ends a run that has diverged."""
        counters = self.state.engine.counters
        if counters.updates > self.saver.saved_updates:  # so the saved weights are good
            self.prune()
        if counters.skipped_in_a_row < self.config.train.max_skipped_steps:
            return counters
        saved = self.saver.saved_step
        kept = f"the checkpoint of step {saved:,} is kept" if saved else "nothing was saved"
        if self.saver.newest_is_untried:
            kept += " (no update has worked since: to go further back, remove it)"
        raise RunError(
            f"The run has diverged: the {counters.skipped_in_a_row} steps up to step "
            f"{self.state.step:,} all had non-finite gradients, and {kept}. "
            "Try a lower optim.lr or more optim.warmup_steps."
        )

    def validation_is_due(self, step: int) -> bool:
        return self.state.valid_loss is None and self._validates_at(step)

    def _validates_at(self, step: int) -> bool:
        every = self.config.eval.every
        if not (step and every and self.plan.is_between_updates(step)):
            return False
        return step == self.config.train.steps or any(
            n % every == 0 for n in self.plan.update_of(step)
        )

    def validate(self) -> None:
        """If a stop request cuts it short, the resumed run starts by doing it."""
        with self.report.meter.paused():
            self.state.train_step.release_graph()  # validation may need its memory
            self.state.valid_loss = validate(self.state, self.plan, self.group, self.report)
            self.saver.note_validation(self.state)

    def save_unless_skipping(self) -> None:
        """While updates are being skipped, new checkpoints would only push out the good ones."""
        if self.state.step == self.saver.saved_step or not self.check_counters().skipped_in_a_row:
            self.save()

    def save(self) -> None:
        with self.report.meter.paused():
            self.report.sync()
            self.saver.save(self.state)

    def prune(self) -> None:
        if self.saver.newest_is_untried:
            with self.report.meter.paused():
                self.saver.prune()
