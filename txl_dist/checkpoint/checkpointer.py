"""Writes a run's checkpoints in the background, and deletes old ones.

`save` copies each rank's share of the state to host memory, and returns. Then, in a thread:

    each rank writes and hashes its share
    the ranks exchange their checksums or errors, in a process group that only these threads use
    rank 0 writes the manifest, and renames the folder

So a save needs nothing more of the training loop, and is committed even if that hangs.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from txl_dist import files
from txl_dist.checkpoint.format import SavedModel, write_manifest, write_tensors
from txl_dist.checkpoint.run_dir import FolderLostError, RunDir
from txl_dist.cluster.background import in_background
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import STOP
from txl_dist.config import Config
from txl_dist.config.record import RunRecord
from txl_dist.config.schedule import last_held_step
from txl_dist.console import log, survived
from txl_dist.data.corpus import Corpus
from txl_dist.errors import FinalError, TxlError, as_run_error

MOST_FAILURES = 10  # in a row; then the run ends, since all that it trains would be lost
LAST_SAVE_TRIES = 4  # a thirtieth of `run.timeout_s` apart


class Snapshot(NamedTuple):
    """One rank's share of a run's state, in host memory."""

    training: dict[str, Any]  # for the manifest
    tensors: dict[str, dict[str, Tensor]]  # by kind and name


class Logs(Protocol):
    """What a save needs of the run's logs."""

    def save_begun(self, step: int, seconds: float) -> None: ...

    def sync(self) -> None: ...

    def saved(self, step: int, seconds: float) -> None: ...


class Checkpointer:
    """Saves a run. Call its methods on all ranks. They queue their work, which is done in order."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        run_dir: RunDir,
        first_step: int,
        logs: Logs,
        group: Group,
    ) -> None:
        self._config = config
        self._corpus = corpus
        self._run_dir = run_dir
        self._first_step = first_step
        self._logs = logs
        self._group = group
        self._writers = group.fork()
        self._scoring = config.resolved_eval().scoring()
        self._queued: Future[None] | None = None
        self._confirmed_step = 0
        self.begun_step = first_step  # of the latest save, which may be under way or have failed
        self.begun_at = time.monotonic()
        # Queued work changes these, so the ranks agree on them only after `wait`.
        self.saved_step = first_step
        self.failures: list[TxlError] = []  # since the last save that worked
        self.record, self.best_loss = group.run_on_rank0(self._open)

    def save(self, step: int, snapshot: Callable[[], Snapshot]) -> None:
        """Starts to save this step, unless that is under way or done."""
        if step == self.begun_step and not any(self._group.gather(bool(self.failures))):
            return
        started = time.monotonic()
        self.wait()  # so that only one snapshot is in memory
        if len(self.failures) >= MOST_FAILURES:
            raise self._not_saved(self.begun_step)
        if step != self.saved_step:
            self._start(step, snapshot, started)

    def save_before_exit(self, step: int, snapshot: Callable[[], Snapshot]) -> None:
        """Saves and waits. No later save can make up for this one, so it is tried a few times."""
        self.wait()
        for tries in range(LAST_SAVE_TRIES):
            if step == self.saved_step:
                return
            if tries > 0:
                self._group.run_on_rank0(self._run_dir.check_in_place)
                if any(self._group.gather(STOP.reason)):
                    break
                time.sleep(self._config.run.timeout_s / 30)
            self._start(step, snapshot, time.monotonic())
            self.wait()
        if step != self.saved_step:
            raise self._not_saved(step)

    def wait(self) -> None:
        """Waits until the run folder is up to date."""
        if self._queued:
            self._queued.result()

    def confirm(self) -> None:
        """Marks the newest checkpoint as good. Call it once later weights have proved healthy."""
        if self._confirmed_step != self.begun_step:
            self._confirmed_step = self.begun_step
            self._queue(lambda: self._update_record(last_good=self.saved_step or None))

    def record_divergence(self, message: str | None) -> None:
        self._queue(lambda: self._update_record(diverged=message))

    def record_validation(self, step: int, loss: float) -> None:
        """Gives this step's checkpoint its loss, if it has one."""

        def record() -> None:
            if step == self.saved_step:
                self._on_rank0(lambda: self._run_dir.record_loss(step, loss, self._scoring))

        if step == self.begun_step:
            self.best_loss = min(self.best_loss, loss)
            self._queue(record)

    def validated_on_the_front(self) -> list[SavedModel]:
        """Checkpoints before version 3, whose `eval.valid_tokens` were the split's first."""
        alike = self._run_dir.store.validated_with(self._scoring, self._corpus.fingerprint)
        return [saved for saved in alike if saved.manifest["version"] < 3]

    def replace_losses(self, losses: Mapping[int, float]) -> None:
        """Gives checkpoints new validation losses, by step."""

        def replace() -> float:
            for step, loss in losses.items():
                self._run_dir.record_loss(step, loss, self._scoring)
            return self._stored_best_loss()

        self.wait()
        self.best_loss = self._group.run_on_rank0(replace)

    def _start(self, step: int, take_snapshot: Callable[[], Snapshot], started: float) -> None:
        if self.failures:  # the lowest loss may have been that of a lost save
            self._group.run_on_rank0(self._run_dir.check_in_place)
            self.best_loss = self._group.run_on_rank0(self._stored_best_loss)
        self.begun_step, self.begun_at = step, time.monotonic()
        snapshot = take_snapshot()
        self._logs.save_begun(step, time.monotonic() - started)
        self._queue(lambda: self._save(step, snapshot, started))

    def _open(self) -> tuple[RunRecord, float]:
        self._run_dir.clean_up(self._first_step)
        record = RunRecord.read(self._run_dir.path)
        if record.last_good not in self._run_dir.store.steps():
            record.last_good = None
            self._run_dir.write_record(record)
        return record, self._stored_best_loss()

    def _stored_best_loss(self) -> float:
        return self._run_dir.store.best_loss(self._scoring, self._corpus.fingerprint)

    def _not_saved(self, step: int) -> TxlError:
        if isinstance(self.failures[-1], FolderLostError):
            return self.failures[-1]
        return FinalError(
            f"Step {step:,} was not saved. {self.failures[-1]} Earlier checkpoints are intact: "
            "once that is fixed, the same command resumes from the newest."
        )

    def _queue(self, work: Callable[[], None]) -> None:
        PROGRESS.mark()
        earlier = self._queued

        def in_turn() -> None:
            if earlier:
                earlier.result()
            work()

        self._queued = in_background(in_turn)

    # All that follows runs in the thread.

    def _save(self, step: int, snapshot: Snapshot, started: float) -> None:
        try:
            self._write_and_commit(step, snapshot)
        except TxlError as error:
            self.failures.append(error)
            if not isinstance(error, FolderLostError):  # which the next step reports
                log.warning(f"The save of step {step:,} failed, and will be tried again. {error}")
            return
        self.saved_step = step
        self.failures.clear()
        self._logs.saved(step, time.monotonic() - started)
        # A finished run is extended from the checkpoint before its decay, so that one is kept.
        held = last_held_step(self._config.optim, self._config.train.steps)
        decays = {*self.record.decays_after, *([held] if held and step >= held else [])}
        self._update_record(last_saved=step, decays_after=sorted(decays))

    def _write_and_commit(self, step: int, snapshot: Snapshot) -> None:
        writers = self._writers
        folder = writers.run_on_rank0(lambda: self._run_dir.begin_checkpoint(step))
        try:
            own: dict[str, files.FileDigest] = {}
            with writers.sync_errors(), as_run_error("Writing"):
                for kind in list(snapshot.tensors):  # popped, to free its memory once it is written
                    own |= write_tensors(
                        folder, kind, snapshot.tensors.pop(kind).items(), writers.rank
                    )
            digests = {
                name: digest for each in writers.gather(own) for name, digest in each.items()
            }
            with writers.sync_errors(), as_run_error("Writing"):
                if writers.is_rank0:
                    self._logs.sync()  # so that they are never behind a checkpoint
                    training = snapshot.training | {"valid_settings": self._scoring}
                    write_manifest(folder, self._config, self._corpus.tokenizer, digests, training)
                    self._run_dir.commit_checkpoint(folder, step)
        except TxlError:
            self._on_rank0(lambda: self._run_dir.abandon_checkpoint(folder))
            raise

    def _update_record(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        self._on_rank0(lambda: self._run_dir.write_record(self.record))
        # A start that saves nothing deletes nothing, nor does one that knows of no good checkpoint.
        if (good := self.record.last_good) and self.saved_step > self._first_step:
            self._on_rank0(lambda: self._prune(good))

    def _prune(self, good: int) -> None:
        steps = self._run_dir.store.steps()
        before_decays = [
            min((step for step in steps if step >= held), default=good)
            for held in self.record.decays_after
        ]
        self._run_dir.prune(self._config.checkpoint.keep, also=[good, *before_decays])

    def _on_rank0(self, housekeeping: Callable[[], object]) -> None:
        """It may fail at no cost to the run."""
        with survived(f"Housekeeping in {self._run_dir.path} failed."), suppress(FolderLostError):
            if self._group.is_rank0:
                housekeeping()
