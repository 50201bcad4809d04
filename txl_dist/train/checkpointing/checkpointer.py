"""Decides when a checkpoint is due, writes it, and deletes old ones."""

import math
import time
from collections.abc import Mapping
from typing import Any

from txl_dist import files
from txl_dist.checkpoint.format import SavedModel, write_manifest
from txl_dist.checkpoint.store import CheckpointStore
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.data.corpus import Corpus
from txl_dist.train.checkpointing.state import TrainState

REQUEST_FILE = "save-now"  # a user creates it in the run folder
SECONDS_BETWEEN_LOOKS = 1.0  # for that file, which on a network file system can outlast a step


class Checkpointer:
    """Saves a run. Call its methods on all ranks. Each checkpoint records `choices`."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        group: Group,
        resumed: SavedModel | None,
        choices: Mapping[str, Any],
    ) -> None:
        self._config = config
        self._tokenizer = corpus.tokenizer
        self._group = group
        self._folder = files.user_path(config.run.dir)
        self._store = CheckpointStore(self._folder)
        self._scoring = config.resolved_eval().scoring()
        self._facts = {**choices, "corpus_fingerprint": corpus.fingerprint}
        self._first_step = resumed.training["step"] if resumed else 0
        self.saved_step = self._first_step
        self.saved_updates = resumed.training["engine"]["updates"] if resumed else 0
        self.latest_unconfirmed = resumed is not None  # no update has worked from its weights
        self._saved_at = time.monotonic()
        self._user_asked = False
        self._next_look = 0.0
        group.run_on_rank0(lambda: self._store.clean_up(self._first_step))

    def is_requested(self) -> bool:
        """Whether the clock or the user asks for a save. Only rank 0 looks."""
        if not self._group.is_rank0:
            return False
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS
            if (request := self._folder / REQUEST_FILE).exists():
                request.unlink(missing_ok=True)
                self._user_asked = True
        minutes = self._config.checkpoint.every_minutes
        return self._user_asked or 0 < minutes * 60 <= now - self._saved_at

    def is_due(self, state: TrainState, requested: bool) -> bool:
        every = self._config.checkpoint.every
        if requested or (every and state.step // every > self.saved_step // every):
            return True
        if (loss := state.valid_loss) is None:
            return False
        return self._group.run_on_rank0(lambda: loss < self._store.best_loss(self._scoring))

    def save(self, state: TrainState) -> None:
        self._user_asked = False
        if state.step == self.saved_step:
            return
        loss = state.valid_loss
        training = state.scalars() | self._facts | {"valid_settings": self._scoring}
        training["valid_loss"] = loss if loss is not None and math.isfinite(loss) else None
        with self._store.create(state.step, self._group) as folder:
            digests = state.write_tensors(folder, self._config, self._group)
            self._group.run_on_rank0(
                lambda: write_manifest(folder, self._config, self._tokenizer, digests, training)
            )
        self.saved_step = state.step
        self.saved_updates = training["engine"]["updates"]
        self.latest_unconfirmed = True
        self._saved_at = time.monotonic()

    def prune(self) -> None:
        """Deletes old checkpoints. Call it once an update has shown that the latest is good."""
        # A start that saves nothing deletes nothing.
        if self.latest_unconfirmed and self.saved_step > self._first_step:
            self._group.run_on_rank0(lambda: self._store.prune(self._config.checkpoint.keep))
        self.latest_unconfirmed = False

    def record_validation(self, state: TrainState) -> None:
        """A step that was saved before its validation was done gets its loss now."""
        loss = state.valid_loss
        if state.step == self.saved_step and loss is not None and math.isfinite(loss):
            self._group.run_on_rank0(
                lambda: self._store.record_loss(state.step, loss, self._scoring)
            )
