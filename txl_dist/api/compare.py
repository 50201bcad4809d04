"""`txl compare`: a study's runs in groups, with each group's mean and spread over its seeds."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_dist import files
from txl_dist.api.arguments import checked_arguments
from txl_dist.api.reports import report_folder, write_csv
from txl_dist.api.status import logged_rows, run_folders
from txl_dist.config.load import ACT_ONCE, build_config, read_keys
from txl_dist.config.record import RUN_CONFIG, RunRecord, checkpoint_folders
from txl_dist.console import log
from txl_dist.errors import UserError

# Keys, or their beginnings, that change nothing in what a run learns or in how it is scored.
_INCIDENTAL = (
    "run.dir",
    "run.timeout_s",
    "data.cache_",
    "checkpoint.",
    "log.",
    *ACT_ONCE,
    "eval.every",
    "eval.sample_tokens",
    "eval.lanes",
)
_SCORES = ("loss", "bpc", "bits_per_token", "ppl", "bpb")
_AXES = {"tokens": "tokens trained on", "wall_s": "training time (seconds)"}


class _Run(NamedTuple):
    folder: Path
    seed: int
    settings: dict[str, Any]
    validations: dict[int, dict[str, Any]]  # by step, all that was logged there
    has_diverged: bool


@checked_arguments
def compare(*runs: str | Path, out: str | Path | None = None) -> list[dict[str, Any]]:
    """Groups runs that differ only in their seed, as `txl compare` does.

    Args:
        *runs: Run folders. Others among them are left out, with a warning.
        out: A folder for `table.csv`, and for plots of the loss against tokens and against time.

    Returns:
        A row for each group, with the keys in which the groups differ. It has the mean and the
        standard deviation of each score, at the latest step that all of its runs have validated.

    Example:
        >>> compare("runs/demo", out="comparison")[0]["loss_mean"]  # doctest: +SKIP
    """
    found = list(map(_read, {own.resolve(): own for own in run_folders(runs)}.values()))
    keys = [k for k, v in found[0].settings.items() if any(own.settings[k] != v for own in found)]
    if "data.path" in keys and len({own.settings["corpus"] for own in found}) == 1:
        keys.remove("data.path")  # a copy of the same corpus
    elif "corpus" in keys and {"data.path", "data.mix"} & set(keys):
        keys.remove("corpus")
    groups: dict[str, list[_Run]] = defaultdict(list)
    for run in sorted(found, key=lambda run: [_in_order(run.settings[key]) for key in keys]):
        label = " ".join(f"{key}={run.settings[key]}" for key in keys)
        groups[label or "all runs"].append(run)
    rows = [{key: own[0].settings[key] for key in keys} | _summary(own) for own in groups.values()]
    if out:
        from txl_dist.analysis.curves import training_plot  # it imports matplotlib and torch

        folder = report_folder(out)
        write_csv(folder / "table.csv", rows)
        for (axis, label), name in zip(_AXES.items(), ("tokens", "time"), strict=True):
            curves = {
                group: (_logged(own, f"progress/{axis}").mean(0), _logged(own, "valid/loss"))
                for group, own in groups.items()
                if _shared_steps(own)
            }
            (folder / f"loss_by_{name}.png").write_bytes(training_plot(curves, label))
    return rows


def _in_order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (-np.inf, str(value))


def _read(folder: Path) -> _Run:
    by_step: dict[int, dict[str, Any]] = defaultdict(dict)
    for row in logged_rows(folder):
        by_step[row.get("step", 0)] |= row
    validations = {step: row for step, row in by_step.items() if "valid/loss" in row}
    has_diverged = bool(RunRecord.read(folder).diverged)
    if not (validations or has_diverged):
        raise UserError(
            f"{folder} has no validation to compare. Leave it out, or train with eval.every set."
        )
    config = build_config(read_keys(folder / RUN_CONFIG)).public()
    settings = {k: v for k, v in config.flat().items() if not k.startswith(_INCIDENTAL)}
    for step, row in validations.items():  # the first release did not log these
        row.setdefault("progress/tokens", step * config.train.batch_size * config.train.tgt_len)
    saved = (json.loads((own / files.MANIFEST).read_bytes()) for own in checkpoint_folders(folder))
    settings["corpus"] = next((own["training"]["corpus_fingerprint"][:8] for own in saved), None)
    return _Run(folder, settings.pop("run.seed"), settings, validations, has_diverged)


def _healthy(runs: Sequence[_Run]) -> list[_Run]:
    return [run for run in runs if not run.has_diverged]


def _shared_steps(runs: Sequence[_Run]) -> list[int]:
    each = [set(run.validations) for run in _healthy(runs)]
    return sorted(set.intersection(*each)) if each else []


def _logged(runs: Sequence[_Run], tag: str) -> np.ndarray:
    """[runs, steps], with NaN where a run has no number."""
    steps = _shared_steps(runs)
    return np.array([[run.validations[n].get(tag) for n in steps] for run in _healthy(runs)], float)


def _summary(runs: Sequence[_Run]) -> dict[str, Any]:
    healthy, steps = _healthy(runs), _shared_steps(runs)
    names = ", ".join(str(run.folder) for run in runs)
    if len({run.seed for run in runs}) < len(runs):
        raise UserError(
            f"Two of {names} have the same settings and the same seed, so their spread would look "
            "too small. Leave one out."
        )
    row: dict[str, Any] = {"runs": len(healthy), "diverged": len(runs) - len(healthy)}
    if not healthy:
        return row
    if not steps:
        raise UserError(f"{names} have validated at no common step. Give them one eval.every.")
    if steps[-1] < (total := runs[0].settings["train.steps"]):
        log.warning(
            f"{names}: compared at step {steps[-1]:,} of {total:,}, since not all have ended."
        )
    row |= {"step": steps[-1], "tokens": int(_logged(runs, "progress/tokens")[:, -1].mean())}
    row["seconds"] = float(_logged(runs, "progress/wall_s")[:, -1].mean())
    for name in _SCORES:
        if all(f"valid/{name}" in run.validations[steps[-1]] for run in healthy):
            scores = _logged(runs, f"valid/{name}")[:, -1]
            spread = float(scores.std(ddof=1)) if len(scores) > 1 else None
            row |= {f"{name}_mean": float(scores.mean()), f"{name}_std": spread}
    return row
