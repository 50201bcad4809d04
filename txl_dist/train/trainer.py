"""The training loop."""

import math

import torch

from txl_dist import console
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group, Wishes
from txl_dist.cluster.stop import STOP
from txl_dist.data.lanes import derive_seed
from txl_dist.errors import RunError, TxlError
from txl_dist.train.engines.base import MicroBatch
from txl_dist.train.feed import Feed
from txl_dist.train.plan import RunPlan
from txl_dist.train.profiler import Profiler
from txl_dist.train.report import Reporter
from txl_dist.train.saver import Saver
from txl_dist.train.schedule import is_averaging, learning_rate
from txl_dist.train.state import load_state
from txl_dist.train.validation import validate


class Trainer:
    def __init__(self, plan: RunPlan, group: Group) -> None:
        self.plan, self.config, self.group = plan, plan.config, group
        self.feed, self.profiler = Feed(plan), Profiler(plan, group)
        self.saver, self.state = Saver(plan, group), load_state(plan)
        self.report = Reporter(plan, group)
        self.state.valid_loss = self.report.already_logged.get("valid/loss")

    def run(self) -> bool:
        """Trains to the last step, or to a stop request. Returns whether all work is done."""
        state, last_step = self.state, self.plan.last_step
        with console.progress("step", last_step, state.step) as bar, self.profiler:
            while True:
                if self.validation_is_due():
                    self.validate()
                wishes, batches = self.agree_on_next_step()
                if wishes.save or wishes.stop:
                    self.save()
                if wishes.stop:
                    self.prune()
                    return state.step >= last_step and not self.validation_is_due()
                self.profiler.before_step(state.step + 1)
                bar.advance(note=self.train_step(batches))

    def agree_on_next_step(self) -> tuple[Wishes, list[MicroBatch]]:
        """One exchange settles whether to stop, whether to save, and that all have their text."""
        try:
            with self.group.together() as wishes:
                if self.has_just_updated():  # otherwise a save would lose the pending gradients
                    wishes.stop = self.state.step >= self.plan.last_step or STOP.reason is not None
                    wishes.save = self.saver.is_due(self.state)
                with self.report.meter.waiting_for_data():
                    batches = [] if wishes.stop else self.feed.batches(self.state.step)
        except TxlError:
            if self.has_just_updated():
                self.save()  # a bad shard is no reason to lose the steps before it
            raise
        return wishes, batches

    def train_step(self, batches: list[MicroBatch]) -> str | None:
        """Returns a note for the progress bar if the step was logged."""
        state, engine, losses = self.state, self.state.engine, []
        state.step, state.valid_loss = state.step + 1, None
        update = self.plan.update_of(state.step)
        weight, updates = 1 / (len(batches) * len(update)), state.step == update[-1]
        for i, (lanes, batch) in enumerate(zip(self.plan.micro_batches, batches, strict=True)):
            self._seed_dropout(lanes.start)
            last = updates and i == len(batches) - 1
            loss, state.memories[i] = engine.accumulate(batch, state.memories[i], weight, last)
            losses.append(loss)
        lr = learning_rate(self.config.optim, state.step, self.config.train.steps)
        norm = self.update(lr) if updates else None
        self.report.meter.count_step()
        if state.step % self.config.log.every and state.step != self.plan.last_step:
            return None
        return self.report.training(state.step, losses, lr, norm, engine.counters)

    def update(self, lr: float) -> float:
        norm = self.state.engine.step(lr)
        if not math.isfinite(norm):
            self._recover_from_skipped_step()
        self.prune()
        if is_averaging(self.config.optim, self.state.step):
            self.state.average.add(self.state.engine.tensors(WEIGHTS))
        return norm

    def has_just_updated(self) -> bool:
        step = self.state.step
        return step in (self.plan.first_step, self.plan.update_of(step)[-1])

    def validation_is_due(self) -> bool:
        step, every = self.state.step, self.config.eval.every
        if not (step and every and self.has_just_updated()) or self.state.valid_loss is not None:
            return False
        return step == self.config.train.steps or any(
            n % every == 0 for n in self.plan.update_of(step)
        )

    def validate(self) -> None:
        """If a stop request cuts it short, the resumed run starts by doing it."""
        with self.report.meter.paused():
            self.state.valid_loss = validate(self.state, self.plan, self.group, self.report)
            self.saver.note_validation(self.state)

    def save(self) -> None:
        with self.report.meter.paused():
            self.report.sync()
            self.saver.save(self.state)

    def prune(self) -> None:
        if self.saver.newest_is_untried and not self.state.engine.counters.skipped_in_a_row:
            with self.report.meter.paused():
                self.saver.prune()

    def _seed_dropout(self, first_lane: int) -> None:
        seed = derive_seed("dropout", self.config.run.seed, self.state.step, first_lane)
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _recover_from_skipped_step(self) -> None:
        state = self.state
        state.memories = [memory.without_non_finite() for memory in state.memories]
        in_a_row = state.engine.counters.skipped_in_a_row
        if in_a_row >= self.config.train.max_skipped_steps:
            saved = self.saver.saved_step
            kept = f"the checkpoint of step {saved:,} is kept" if saved else "nothing was saved"
            if self.saver.newest_is_untried:
                kept += " (no update has worked since: to go further back, remove it)"
            raise RunError(
                f"The run has diverged: the {in_a_row} steps up to step {state.step:,} all had "
                f"non-finite gradients, and {kept}. "
                "Try a lower optim.lr or more optim.warmup_steps."
            )
