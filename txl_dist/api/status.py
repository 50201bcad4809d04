"""How far a run has got, from its folder alone. It needs no torch, so it answers at once."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from txl_dist import files
from txl_dist.checkpoint.run_lock import is_in_use, is_our_lock
from txl_dist.config.load import build_config, read_keys
from txl_dist.config.record import RUN_CONFIG, RunRecord, checkpoint_folders, is_run_folder, step_of
from txl_dist.console import log
from txl_dist.errors import UserError


def status(*runs: str | Path) -> list[dict[str, Any]]:
    """Reports on runs from their folders, as `txl status` does.

    Args:
        *runs: Run folders. Others among them are left out, with a warning.

    Returns:
        For each run: its state, step, best score and time left, and the keys in which it differs.

    Example:
        >>> status("runs/demo")[0]["state"]
    """
    found = list(map(_read, run_folders(runs)))
    configs = [run.pop("config") for run in found]
    known = list(filter(None, configs))
    keys = [key for key in next(iter(known), ()) if any(c[key] != known[0][key] for c in known)]
    for run, config in zip(found, configs, strict=True):
        run["differences"] = {key: config[key] for key in keys if config and key != "run.dir"}
    return found


def run_folders(runs: Sequence[str | Path]) -> list[Path]:
    """Those that are run folders. A shell's glob may name others too."""
    folders = list(map(files.user_path, runs))
    others = [folder for folder in folders if not _is_run(folder)]
    if folders and not any(folder.exists() for folder in folders):
        raise UserError(
            f"{folders[0]} does not exist. If its job is queued or starting, try later."
        )
    if len(others) == len(folders):
        raise UserError(
            f"{next(iter(folders), None)} is not a run folder. Name the run.dir of a run."
        )
    if others:
        log.warning(f"Left out, as they are not run folders: {', '.join(map(str, others))}")
    return [folder for folder in folders if folder not in others]


def _is_run(folder: Path) -> bool:
    return is_run_folder(folder) or is_our_lock(folder)


def _read(folder: Path) -> dict[str, Any]:
    has_config = (folder / RUN_CONFIG).is_file()
    config = build_config(read_keys(folder / RUN_CONFIG)).public() if has_config else None
    saved = max(map(step_of, checkpoint_folders(folder)), default=0)
    last: dict[str, Any] = {}
    best: dict[str, Any] = {}
    for record in logged_rows(folder):
        last = record if "train/loss" in record else last
        if record.get("valid/loss") is not None and record["valid/loss"] < best.get(
            "valid/loss", math.inf
        ):
            best = record

    state = "stopped"
    if is_in_use(folder):
        state = "running"
    elif RunRecord.read(folder).diverged:
        state = "diverged"
    elif config and saved >= config.train.steps:
        state = "finished"
    metric = next((name for name in ("bpc", "bits_per_token") if f"valid/{name}" in best), "ppl")
    return {
        "run": str(folder),
        "state": state,
        "step": max(last.get("step", 0), saved),
        "saved_step": saved,
        "steps": config and config.train.steps,
        "loss": last.get("train/loss"),
        "best_loss": best.get("valid/loss"),
        "best_step": best.get("step"),
        "metric": metric if best else None,
        "best_score": best.get(f"valid/{metric}"),
        "seconds_left": 0 if state == "finished" else last.get("progress/left_s"),
        "config": config and config.flat(),
    }


def logged_rows(folder: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError):  # the last may be half written
                if isinstance(record := json.loads(line), dict):
                    yield record
