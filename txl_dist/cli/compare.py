"""Compare the validation scores of runs, averaged over their seeds.

Runs that differ only in their seed form a group. Its score is the mean and the standard deviation
at the latest step that all of its runs have validated. Diverged runs are counted separately.
"""

import argparse
from typing import Any

import txl_dist
from txl_dist import console, files
from txl_dist.cli.arguments import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the run folders to compare")
    parser.add_argument(
        "--out",
        type=files.output_path,
        metavar="DIR",
        help="the folder for table.csv, and for plots of the loss against tokens and against time",
    )
    parser.add_argument("--json", action="store_true", help="print each group as a JSON object")


def run(args: argparse.Namespace) -> None:
    rows = txl_dist.compare(*args.runs, out=args.out)
    if args.json:
        for row in rows:
            print_json(row)
        return
    shown = list(map(_readable, rows))
    names = dict.fromkeys(name for row in shown for name in row)
    if not any(row["diverged"] for row in rows):
        del names["diverged"]
    title = "Validation scores, as the mean and the standard deviation over seeds"
    console.table(title, [{name: row.get(name, "") for name in names} for row in shown])
    if args.out:
        console.result(f"The table and its plots are in {args.out}")


def _readable(row: dict[str, Any]) -> dict[str, Any]:
    shown = {}
    for name, value in row.items():
        if "." in name:  # a config key, whose value must not be rounded
            shown[name] = str(value)
        elif name.endswith("_mean"):
            score = name.removesuffix("_mean")
            spread = row[f"{score}_std"]
            shown[score] = f"{value:.4f}" + ("" if spread is None else f" ± {spread:.4f}")
        elif name == "seconds":
            shown[name] = f"{value:,.0f}"
        elif not name.endswith("_std"):
            shown[name] = value
    return shown
