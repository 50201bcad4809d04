"""The one owner of a run folder. Every write and deletion in the folder goes through it.

It holds the folder open, and names files relative to that. So if the folder is moved, and another
job starts at its old path, nothing that this job does can reach the other's files.
"""

import itertools
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from txl_dist import files
from txl_dist.checkpoint.format import CONFIG_FILE, MODEL, SavedModel
from txl_dist.checkpoint.run_lock import LOCK_FILE, is_our_lock, lock_run_dir
from txl_dist.checkpoint.store import CheckpointStore
from txl_dist.config import Config, to_yaml
from txl_dist.config.record import (
    CHECKPOINTS,
    DEEPSPEED_CONFIG,
    RECORD_FILE,
    RUN_CONFIG,
    RunRecord,
    is_run_folder,
    step_of,
)
from txl_dist.errors import FinalError, UserError

METRICS = "metrics.jsonl"
STARTS = "starts.jsonl"
TENSORBOARD = "tensorboard"
SET_ASIDE = "set-aside"
SAVE_REQUEST = "save-now"  # a user creates it
_SETTINGS_AND_LOGS = (RUN_CONFIG, DEEPSPEED_CONFIG, METRICS, TENSORBOARD)


def trace_name(step: int | None) -> str:
    return f"trace-step-{step}.json"


class FolderLostError(FinalError):
    """The run folder is no longer at its path."""


class RunDir:
    """A run folder. Any rank can read `store`, but only the one that has `claimed` it can write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = CheckpointStore(path)
        self._descriptor: int
        self._lock: os.stat_result

    @contextmanager
    def claimed(self) -> Iterator[str]:
        """Locks the folder, which must be new or a run's. Yields the owner's description."""
        self._refuse_if_foreign()
        with lock_run_dir(self.path) as owner:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._lock = os.stat(LOCK_FILE, dir_fd=self._descriptor)
                yield owner
            finally:
                os.close(self._descriptor)
                self._descriptor = -1  # a thread that is still at work must not reach another file

    def check_in_place(self) -> None:
        """Raises if the path no longer leads to the folder that was claimed."""
        try:
            is_same = os.path.samestat((self.path / LOCK_FILE).stat(), self._lock)
        except (FileNotFoundError, NotADirectoryError):
            is_same = False
        except OSError:  # a file system that is briefly away; a write will report it
            return
        if not is_same:
            raise FolderLostError(
                f"{self.path} was moved or deleted while this job ran, so the job stops. If it was "
                "moved, `txl train NEW_PATH` resumes it from its last checkpoint."
            )

    # Settings and logs

    def write_record(self, record: RunRecord) -> None:
        self._replace(RECORD_FILE, record.model_dump_json() + "\n")

    def write_settings(self, config: Config, deepspeed_config: dict[str, Any]) -> None:
        """What the next start inherits."""
        self._replace(RUN_CONFIG, to_yaml(config))
        if deepspeed_config or (self.path / DEEPSPEED_CONFIG).exists():
            settings = _without_keys_to_services(deepspeed_config)
            self._replace(DEEPSPEED_CONFIG, json.dumps(settings, indent=1) + "\n")

    def add_start(self, description: dict[str, Any]) -> None:
        earlier = (self.path / STARTS).read_text() if (self.path / STARTS).exists() else ""
        self._replace(STARTS, f"{earlier}{json.dumps(description)}\n")

    def open(self, name: str, mode: str, buffering: int = -1) -> IO[bytes]:
        """A log. After a move, it is the one in the moved folder."""
        self._make_folder(os.path.dirname(name))  # noqa: PTH120
        opener = partial(os.open, mode=0o666, dir_fd=self._descriptor)
        return open(name, mode, buffering, opener=opener)

    def last_logged_step(self) -> int:
        with suppress(FileNotFoundError):
            for line in reversed((self.path / METRICS).read_bytes().splitlines()):
                with suppress(ValueError, KeyError, TypeError):
                    return int(json.loads(line)["step"])
        return 0

    def new_file(self, name: str) -> Path:
        """The path for a library that writes by name."""
        self.check_in_place()
        return self.path / name

    def take_save_request(self) -> bool:
        self.check_in_place()
        if is_asked := (self.path / SAVE_REQUEST).exists():
            with suppress(FileNotFoundError):
                os.unlink(SAVE_REQUEST, dir_fd=self._descriptor)
        return is_asked

    def set_aside(self, after_step: int, checkpoints: Collection[Path]) -> Path:
        """Copies the settings and logs to a new folder, and moves the checkpoints there."""
        names = (f"{SET_ASIDE}/{n}-after-step-{after_step}" for n in itertools.count(1))
        aside = next(name for name in names if not (self.path / name).exists())
        self._make_folder(f"{aside}/{CHECKPOINTS}")
        for name in _SETTINGS_AND_LOGS:
            if (source := self.path / name).exists():
                copy = shutil.copytree if source.is_dir() else shutil.copy2
                copy(source, self.new_file(f"{aside}/{name}"))
        for folder in checkpoints:
            self._rename(self._name(folder), f"{aside}/{self._name(folder)}")
        return self.path / aside

    # Checkpoints

    def begin_checkpoint(self, step: int) -> Path:
        """A hidden folder for all ranks to fill. Its name is in no other run folder."""
        self.check_in_place()
        folder = files.partial_name(self.store.folder_of(step))
        self._make_folder(self._name(folder))
        return folder

    def commit_checkpoint(self, folder: Path, step: int) -> None:
        """Makes it a checkpoint, by one rename."""
        if (final := self.store.folder_of(step)).exists():  # a save that failed after its rename
            self._discard(final)
        self._commit(self._name(folder), self._name(final))

    def abandon_checkpoint(self, folder: Path) -> None:
        shutil.rmtree(self._name(folder), ignore_errors=True, dir_fd=self._descriptor)

    def copy_checkpoint(self, saved: SavedModel) -> None:
        """Takes in another run's checkpoint. An earlier release's may hold credentials."""
        step = saved.training["step"]
        folder = self.begin_checkpoint(step)
        shutil.copytree(saved.folder, folder, ignore=lambda *_: [CONFIG_FILE], dirs_exist_ok=True)
        (folder / CONFIG_FILE).write_text(to_yaml(saved.config))
        digests = saved.manifest["files"] | {CONFIG_FILE: files.file_digest(folder / CONFIG_FILE)}
        MODEL.write(folder, saved.manifest | {"files": digests})
        self.commit_checkpoint(folder, step)

    def record_loss(self, step: int, loss: float, settings: dict[str, Any]) -> None:
        """Gives a checkpoint the loss of a validation that came after its save."""
        folder = self.store.folder_of(step)
        manifest = MODEL.read(folder)
        manifest["version"] = MODEL.version  # which says how the loss was taken
        manifest["training"] |= {"valid_loss": loss, "valid_settings": settings}
        self._replace(self._name(folder / files.MANIFEST), MODEL.text_of(manifest))

    def clean_up(self, resumed_step: int) -> None:
        """Removes what killed saves left, and renames the damaged checkpoints that were skipped."""
        for folder in self.store.folder.glob(f".*{files.PARTIAL}*"):
            self.abandon_checkpoint(folder)
        for folder in self.store.newest_first():
            if step_of(folder) > resumed_step:
                damaged = folder.with_name(f"damaged-{folder.name}-{secrets.token_hex(2)}")
                self._rename(self._name(folder), self._name(damaged))

    def prune(self, keep: int, also: Collection[int]) -> None:
        """Keeps the newest, the best, and the checkpoints of the steps in `also`."""
        best = self.store.best_of_each_setting()
        for folder in self.store.newest_first()[keep:]:
            if folder not in best and step_of(folder) not in also:
                self._discard(folder)

    def _refuse_if_foreign(self) -> None:
        """A run overwrites, truncates and deletes under these names, so they must be a run's."""
        path = self.path
        names = [files.MANIFEST]
        if not is_run_folder(path):
            names += [*_SETTINGS_AND_LOGS, RECORD_FILE, STARTS]
            names += [CHECKPOINTS] * any((path / CHECKPOINTS).glob("[!.]*"))
            names += [] if is_our_lock(path) else [LOCK_FILE]
        if found := next((name for name in names if (path / name).exists()), None):
            raise UserError(
                f"{path} is not a run folder, and has a {found}. Choose another run.dir."
            )

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.path))

    def _make_folder(self, name: str) -> None:
        for folder in itertools.accumulate(Path(name).parts, os.path.join):
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=self._descriptor)

    def _rename(self, old: str, new: str) -> None:
        self.check_in_place()  # what to rename was decided by reading at the path
        os.replace(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def _commit(self, old: str, new: str) -> None:
        files.sync(old, self._descriptor)
        self._rename(old, new)
        files.sync(Path(new).parent, self._descriptor)

    def _replace(self, name: str, text: str) -> None:
        self.check_in_place()
        partial_name = str(files.partial_name(Path(name)))
        try:
            with self.open(partial_name, "wb") as file:
                file.write(text.encode())
            self._commit(partial_name, name)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial_name, dir_fd=self._descriptor)

    def _discard(self, folder: Path) -> None:
        """Deletes a checkpoint so that a kill halfway leaves nothing under its name."""
        hidden = files.partial_name(folder)
        self._rename(self._name(folder), self._name(hidden))
        self.abandon_checkpoint(hidden)


def _without_keys_to_services(settings: Any) -> Any:
    """DeepSpeed's settings, less a tracker's `api_key`. Trackers also read it from a variable."""
    if not isinstance(settings, dict):
        return settings
    return {k: _without_keys_to_services(v) for k, v in settings.items() if k != "api_key"}
