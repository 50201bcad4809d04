"""Decides when a checkpoint is due, writes it in the background, and deletes old ones.

    save       all ranks copy their share of the state to host memory
    (thread)   each rank writes and hashes its share
    advance    at a later step, the ranks exchange their checksums or errors
    (thread)   rank 0 writes the manifest and renames the folder
    advance    all ranks learn that the checkpoint exists

The threads make no collective, so they cannot disturb the order of the loop's.
"""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_dist import files
from txl_dist.checkpoint.format import SavedModel, write_manifest, write_tensors
from txl_dist.cluster.background import in_background
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import STOP
from txl_dist.config import Config
from txl_dist.config.record import RunRecord
from txl_dist.console import log, survived
from txl_dist.data.corpus import Corpus
from txl_dist.errors import FinalError, TxlError, as_run_error
from txl_dist.train.checkpointing.state import Snapshot, TrainState
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.optim.schedule import last_held_step
from txl_dist.train.run_dir import FolderLostError, RunDir

SECONDS_BETWEEN_LOOKS = 1.0  # at the run folder, since on a network one can outlast a step
SECONDS_TO_RETRY = 60.0  # after a failed save
MOST_FAILURES = 10  # in a row; then the run ends, since all that it trains would be lost
LAST_SAVE_TRIES = 4  # a thirtieth of `run.timeout_s` apart


@dataclass
class _Pending:
    """A save under way."""

    training: dict[str, Any]
    folder: Path
    work: Future[Any]
    started: float
    is_written: bool = False
    is_good: bool = False


class Checkpointer:
    """Saves a run. Call its methods on all ranks. Each checkpoint records `choices`."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        group: Group,
        first_step: int,
        choices: Mapping[str, Any],
        logger: MetricsLogger,
        run_dir: RunDir,
    ) -> None:
        self._config = config
        self._tokenizer = corpus.tokenizer
        self._group = group
        self._logger = logger
        self._run_dir = run_dir
        self._store = run_dir.store
        self._fingerprint = corpus.fingerprint
        self._scoring = config.resolved_eval().scoring()
        self._facts = {**choices, "corpus_fingerprint": corpus.fingerprint}
        self._facts |= {"world_size": group.world_size, "valid_settings": self._scoring}
        self._first_step = self._begun_step = self.saved_step = first_step
        # Its checkpoint is the one from which a finished run can be extended.
        self._before_decay = last_held_step(config.optim, config.train.steps) or math.inf
        self._pending: _Pending | None = None
        self._last_work: Future[Any] | None = None
        self._failures: list[TxlError] = []  # since the last save that worked
        self._user_asked = False
        self._next_look = 0.0
        self._seconds_between = config.checkpoint.seconds_between or math.inf
        self._due_at = time.monotonic() + self._seconds_between
        self.record, self._best_loss = group.run_on_rank0(self._open)

    @property
    def is_writing(self) -> bool:
        """Whether `advance` would wait for this rank."""
        return self._pending is not None and not self._pending.work.done()

    def is_requested(self) -> bool:
        """Whether the clock or the user asks for a save. Rank 0 raises if its folder is gone."""
        if not self._group.is_rank0:
            return False
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            self._user_asked |= self._run_dir.take_save_request()
        return self._user_asked or now >= self._due_at

    def is_due(self, state: TrainState) -> bool:
        """Whether the step count, or the best validation so far, asks for a save."""
        every = self._config.checkpoint.every
        is_best = state.valid_loss is not None and state.valid_loss < self._best_loss
        if is_best or self._begun_step < self._before_decay <= state.step:
            return True
        return bool(every and state.step // every > self._begun_step // every)

    def save(self, state: TrainState) -> None:
        """Starts a save, once the one before has ended."""
        started = time.monotonic()
        self.finish()
        self._user_asked = False
        self._due_at = time.monotonic() + self._seconds_between
        if state.step == self.saved_step:
            return
        self._begun_step = state.step
        training = deepcopy(state.scalars()) | self._facts  # a loader may change its own
        training["valid_loss"] = self._count_validation(state)
        snapshot = state.snapshot(self._config, self._group)
        try:
            folder = self._group.run_on_rank0(lambda: self._run_dir.begin_checkpoint(state.step))
        except TxlError as error:
            self._report(error, state.step)
            return
        self._logger.save_begun(state.step, time.monotonic() - started)
        writing = self._queue(lambda: self._write(folder, snapshot))
        self._pending = _Pending(training, folder, writing, started)

    def advance(self) -> None:
        """Waits for the present stage of any save under way, and starts its next."""
        if (pending := self._pending) is None:
            return
        try:
            with self._group.sync_errors(), as_run_error("Writing"):
                digests = pending.work.result()
        except TxlError as error:
            self._pending = None
            self._on_rank0(lambda: self._run_dir.abandon_checkpoint(pending.folder))
            self._report(error, pending.training["step"])
            return
        if pending.is_written:
            self._pending = None
            self.saved_step = pending.training["step"]
            self._logger.saved(self.saved_step, time.monotonic() - pending.started)
            self._failures.clear()
            good = self.saved_step if pending.is_good else self.record.last_good
            decays = set(self.record.decays_after)
            if self.saved_step >= self._before_decay:
                decays.add(int(self._before_decay))
            self._update_record(
                last_saved=self.saved_step, last_good=good, decays_after=sorted(decays)
            )
            return
        merged = {name: each for own in self._group.gather(digests) for name, each in own.items()}
        pending.is_written = True
        if self._group.is_rank0:
            pending.work = self._queue(lambda: self._commit(pending, merged))

    def finish(self) -> None:
        """Waits until the run folder is up to date."""
        while self._pending:
            self.advance()
        if self._last_work:
            wait([self._last_work])

    def save_before_exit(self, state: TrainState) -> None:
        """Saves and waits. No later save can make up for this one, so it is tried a few times."""
        for tries in range(LAST_SAVE_TRIES):
            time.sleep(self._config.run.timeout_s / 30 if tries else 0)
            self.save(state)
            self.finish()
            if state.step == self.saved_step:
                return
            if self._group.first(STOP.reason):
                break
        raise self._not_saved(state.step)

    def confirm(self) -> None:
        """Marks the newest checkpoint as good. Call it once later weights have proved healthy."""
        if self._pending:
            self._pending.is_good = True
        if self.saved_step and self.saved_step != self.record.last_good:
            self._update_record(last_good=self.saved_step)

    def record_divergence(self, message: str | None) -> None:
        self._update_record(diverged=message)

    def record_validation(self, state: TrainState) -> None:
        """A step that was saved before its validation gets its loss now."""
        step = state.step
        if self._pending and self._pending.training["step"] == step:  # its manifest is yet to come
            self._pending.training["valid_loss"] = self._count_validation(state)
        elif step == self.saved_step and (loss := self._count_validation(state)) is not None:
            self._on_rank0(lambda: self._run_dir.record_loss(step, loss, self._scoring))

    def validated_on_the_front(self) -> list[SavedModel]:
        """Checkpoints before version 3, whose `eval.valid_tokens` were the split's first."""
        alike = self._store.validated_with(self._scoring, self._fingerprint)
        return [saved for saved in alike if saved.manifest["version"] < 3]

    def replace_losses(self, losses: Mapping[int, float]) -> None:
        """Gives checkpoints new validation losses, by step."""

        def replace() -> float:
            for step, loss in losses.items():
                self._run_dir.record_loss(step, loss, self._scoring)
            return self._store.best_loss(self._scoring, self._fingerprint)

        self.finish()
        self._best_loss = self._group.run_on_rank0(replace)

    def _open(self) -> tuple[RunRecord, float]:
        self._run_dir.clean_up(self._first_step)
        record = RunRecord.read(self._run_dir.path)
        if record.last_good not in self._store.steps():
            record.last_good = None
            self._run_dir.write_record(record)
        return record, self._store.best_loss(self._scoring, self._fingerprint)

    def _write(self, folder: Path, snapshot: Snapshot) -> dict[str, files.FileDigest]:
        digests: dict[str, files.FileDigest] = {}
        for kind in list(snapshot):  # popped, to free each kind's memory once it is written
            digests |= write_tensors(folder, kind, snapshot.pop(kind).items(), self._group.rank)
        return digests

    def _commit(self, pending: _Pending, digests: dict[str, files.FileDigest]) -> None:
        self._logger.sync()  # so that they are never behind a checkpoint
        write_manifest(pending.folder, self._config, self._tokenizer, digests, pending.training)
        self._run_dir.commit_checkpoint(pending.folder, pending.training["step"])

    def _count_validation(self, state: TrainState) -> float | None:
        loss = state.valid_loss
        if loss is None or not math.isfinite(loss):
            return None
        self._best_loss = min(self._best_loss, loss)
        return loss

    def _update_record(self, **changes: Any) -> None:
        record = self.record = self.record.model_copy(update=changes)
        self._on_rank0(lambda: self._run_dir.write_record(record))
        # A start that saves nothing deletes nothing, nor does one that knows of no good checkpoint.
        if (good := record.last_good) and self.saved_step > self._first_step:
            self._on_rank0(lambda: self._prune(good))

    def _prune(self, good: int) -> None:
        steps = self._store.steps()
        before_decays = [
            min((step for step in steps if step >= held), default=good)
            for held in self.record.decays_after
        ]
        self._run_dir.prune(self._config.checkpoint.keep, also=[good, *before_decays])

    def _report(self, error: TxlError, step: int) -> None:
        self._group.run_on_rank0(self._run_dir.check_in_place)
        self._failures.append(error)
        if len(self._failures) == MOST_FAILURES:
            self.finish()
            raise self._not_saved(step)
        self._due_at = min(self._due_at, time.monotonic() + SECONDS_TO_RETRY)
        log.warning(f"The save of step {step:,} failed, and will be tried again. {error}")

    def _not_saved(self, step: int) -> FinalError:
        return FinalError(
            f"Step {step:,} was not saved. {self._failures[-1]} Earlier checkpoints are intact: "
            "once that is fixed, the same command resumes from the newest."
        )

    def _on_rank0(self, work: Callable[[], object]) -> None:
        """Queues housekeeping, which may fail at no cost to the run."""

        def guarded() -> None:
            with (
                survived(f"Housekeeping in {self._run_dir.path} failed."),
                suppress(FolderLostError),
            ):
                work()

        if self._group.is_rank0:
            self._queue(guarded)

    def _queue(self, work: Callable[[], Any]) -> Future[Any]:
        """Runs `work` in the background, after all that was queued before."""
        PROGRESS.mark()
        earlier = [self._last_work] if self._last_work else []

        def in_turn() -> Any:
            wait(earlier)
            return work()

        self._last_work = in_background(in_turn)
        return self._last_work
