"""Reads a run's `checkpoints/` folder: which are there, which to trust, which is the best."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from txl_dist import files
from txl_dist.checkpoint.format import SavedModel
from txl_dist.cluster.group import Group
from txl_dist.config.record import CHECKPOINTS, RunRecord, checkpoint_folders, step_of
from txl_dist.console import log
from txl_dist.errors import DamagedError, UserError


class CheckpointStore:
    """A run's checkpoints. Methods that take a group must be called on every rank."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / CHECKPOINTS

    def newest_first(self) -> list[Path]:
        return checkpoint_folders(self.folder.parent)

    def steps(self) -> list[int]:
        return sorted(map(step_of, self.newest_first()))

    def find(self, step: int) -> Path:
        if step not in (steps := self.steps()):
            others = f"It has: {', '.join(map(str, steps))}." if steps else "It has none."
            raise UserError(f"{self.folder.parent} has no checkpoint of step {step}. {others}")
        return self.folder_of(step)

    def folder_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def not_diverged(self) -> list[Path]:
        """Newest first. If the run has diverged, it leaves out those after the last good one."""
        found = self.newest_first()
        record = RunRecord.read(self.folder.parent)
        has_blown_up = False
        with suppress(DamagedError, IndexError):  # it was stopped before it could be judged
            history = SavedModel.at(found[0]).training["loss_history"]
            has_blown_up = bool(history.get("blown_up_at")) and record.last_good is not None
        if not (found and (record.diverged or has_blown_up)):
            return found
        good = [folder for folder in found if step_of(folder) <= (record.last_good or 0)]
        if not good:
            raise UserError(
                f"{self.folder.parent} has diverged, and has no good checkpoint. To use its "
                f"weights all the same, name {found[0]}."
            )
        log.warning(
            f"{self.folder.parent} has diverged. Using its last good checkpoint, {good[0].name}."
        )
        return good

    def latest_valid(
        self, group: Group, *, model_only: bool = False, diverged_too: bool = True
    ) -> SavedModel | None:
        """The newest undamaged checkpoint, with a warning for each other. Ranks share the check."""
        candidates = group.run_on_rank0(self.newest_first if diverged_too else self.not_diverged)
        for folder in candidates:
            try:
                return open_verified(folder, group, model_only=model_only)
            except DamagedError as error:
                if folder == candidates[-1]:
                    raise DamagedError(
                        f"{error} No valid checkpoint is left in {self.folder}."
                    ) from None
                log.warning(f"{error} Using the checkpoint before {folder.name}.")
        return None

    def best(self) -> Path | None:
        """The checkpoint with the lowest validation loss, under the newest `eval` settings."""
        return next(iter(self.best_of_each_setting()), None)

    def best_of_each_setting(self) -> list[Path]:
        """The best checkpoint under each `eval` setting and corpus, newest first."""
        return [min(alike, key=_valid_loss).folder for alike in self._validated().values()]

    def validated_with(self, settings: dict[str, Any], fingerprint: str) -> list[SavedModel]:
        return self._validated().get(files.json_digest([settings, fingerprint]), [])

    def best_loss(self, settings: dict[str, Any], fingerprint: str) -> float:
        return min(map(_valid_loss, self.validated_with(settings, fingerprint)), default=math.inf)

    def _validated(self) -> dict[str, list[SavedModel]]:
        """The checkpoints that have a validation loss, in groups whose losses can be compared."""
        alike: dict[str, list[SavedModel]] = {}
        for folder in self.newest_first():
            with suppress(DamagedError):
                if _valid_loss(saved := SavedModel.at(folder)) is not None:
                    key = files.json_digest(
                        [saved.training["valid_settings"], saved.corpus_fingerprint]
                    )
                    alike.setdefault(key, []).append(saved)
        return alike


def _valid_loss(saved: SavedModel) -> float:
    return saved.training["valid_loss"]


def open_verified(folder: Path, group: Group, *, model_only: bool) -> SavedModel:
    with group.sync_errors():
        saved = SavedModel.at(folder)
        saved.verify(model_only=model_only, share=slice(group.rank, None, group.world_size))
    return saved


def open_model(
    path: str | Path, group: Group | None = None, *, best: bool = False, diverged_too: bool = False
) -> SavedModel:
    """Opens a checkpoint, an export, or a run's newest or best checkpoint.

    Of a run that has diverged, it opens the last good one, unless `diverged_too`.
    """
    folder = files.user_path(path)
    group = group or Group(device=torch.device("cpu"))
    store = CheckpointStore(folder)
    if best:
        chosen = group.run_on_rank0(store.best)
        if chosen is None:
            raise UserError(f"{path} is not a run with a validated checkpoint (see eval.every).")
        return open_verified(chosen, group, model_only=True)
    if group.run_on_rank0((folder / files.MANIFEST).is_file):
        return open_verified(folder, group, model_only=True)
    if saved := store.latest_valid(group, model_only=True, diverged_too=diverged_too):
        return saved
    raise UserError(
        f"There is no model at {path}. Name a run folder that has a checkpoint, "
        "a checkpoint or an exported folder."
    )
