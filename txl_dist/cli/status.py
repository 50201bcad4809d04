"""Show each run's state, step, best score and time left."""

import argparse
from datetime import timedelta
from typing import Any

import txl_dist
from txl_dist import console, files
from txl_dist.cli.arguments import print_json

MOST_KEYS = 6  # in the column of differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=files.user_path, metavar="RUN", help="one or more run folders"
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list with one object for each run"
    )


def run(args: argparse.Namespace) -> None:
    runs = txl_dist.status(*args.runs)
    if args.json:
        print_json(runs)
    else:
        console.table("Runs", list(map(_row, runs)))


def _row(run: dict[str, Any]) -> dict[str, str]:
    score = run["best_score"]
    left = run["seconds_left"]
    row = {
        "run": run["run"],
        "state": run["state"],
        "step": f"{run['step']:,}/{run['steps']:,}" if run["steps"] else "",
        "best": "" if score is None else f"{score:.3f} {run['metric']} at {run['best_step']:,}",
        "left": str(timedelta(seconds=round(left))) if left else "",
    }
    differences = [f"{key}={value}" for key, value in run["differences"].items()]
    if len(differences) > MOST_KEYS:
        differences = [f"{len(differences)} keys, which --json lists"]
    return row | {"differences": " ".join(differences)}
