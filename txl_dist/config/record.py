"""How a run folder is recognised, and what it remembers beside its checkpoints."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ValidationError

from txl_dist.config.schema import Config

RUN_CONFIG = "config.yaml"
DEEPSPEED_CONFIG = ".deepspeed_config.json"  # hidden, since the plain name may be the user's
RECORD_FILE = ".record.json"
CHECKPOINTS = "checkpoints"


class Origin(BaseModel):
    """Where a run's keys came from, so that a later start can tell which the user has changed."""

    preset: str | None = None  # empty if there was none, and None if that is not known
    values: dict[str, Any] = {}  # those that the user's own files set


class RunRecord(BaseModel):
    """Without a field, or the file, a run only keeps more checkpoints and logs than it needs."""

    last_saved: int | None = None
    last_good: int | None = None  # the newest checkpoint whose weights gave a healthy loss
    decays_after: list[int] = []  # with wsd: each step at which a decay has begun
    diverged: str | None = None  # the message, if the latest start ended so
    origin: Origin = Origin()
    tracked_as: str = ""  # the run's id in `log.trackers`
    tracked_up_to: int = 0  # the last step that an earlier start may have sent them

    @classmethod
    def read(cls, run_folder: Path) -> Self:
        try:
            return cls.model_validate_json((run_folder / RECORD_FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return cls()


def checkpoint_folders(run_folder: Path) -> list[Path]:
    """A run's checkpoints, newest first."""
    found = (run_folder / CHECKPOINTS).glob("step-*")
    named = (path for path in found if re.fullmatch(r"step-\d+", path.name))
    return sorted(named, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def is_run_folder(folder: Path) -> bool:
    """Whether txl_dist has trained there. Other tools use the same names, so content decides."""
    if RunRecord.read(folder).last_saved is not None:
        return True
    if (folder / RUN_CONFIG).exists():
        has_logs = (folder / "metrics.jsonl").exists() or (folder / CHECKPOINTS).is_dir()
        return has_logs and _is_resolved_config(folder / RUN_CONFIG)
    return any(_is_resolved_config(path / RUN_CONFIG) for path in checkpoint_folders(folder))


def _is_resolved_config(path: Path) -> bool:
    """Whether it has every section, as the config that a run writes does."""
    with suppress(OSError, yaml.YAMLError, TypeError, RecursionError):
        return set(yaml.safe_load(path.read_bytes())) >= Config.model_fields.keys()
    return False
