"""The tests and the benchmark on a real GPU, most telling first, within a time limit.

It installs nothing from an index, and ends with a table in Markdown. `make test-gpu` runs it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
WORKERS = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)  # most of their time is compilation
# Other folders have no GPU tests, and import extras that the node may lack.
FOLDERS = ["tests/attention", "tests/train", "tests/model", "tests/check"]
PYTEST = ["pytest", *FOLDERS, "-m", "gpu", "-q", "--tb=short", f"--numprocesses={WORKERS}"]
SECONDS_TO_REPORT = 8  # after an interrupt, pytest still prints the failures so far
BENCH = ["txl_dist", "bench", "--json", "--rounds=3", "--no-peer"]
FIRST = "test_the_defaults or test_each_head_width or test_a_presets_fast_paths"

# A stage's name, the most of the time left that it may take, and its command.
STAGES = [
    ("the kernel and the default path", 0.4, [*PYTEST, "-k", FIRST]),
    ("training enwik8_24l", 0.5, [*BENCH, "--no-plain", "--config=enwik8_24l", "train"]),
    ("the other tests", 0.6, [*PYTEST, "-k", f"not ({FIRST})"]),
    ("training lm1b_24l", 0.8, [*BENCH, "--no-plain", "--config=lm1b_24l", "train"]),
    ("evaluating enwik8_24l", 1.0, [*BENCH, "--no-plain", "--config=enwik8_24l", "evaluate"]),
]


def run_stage(command, seconds):
    """The command's exit status, or None if its time ran out, and its standard output."""
    with tempfile.TemporaryFile("w+") as out:
        words = [sys.executable, "-u", "-m", *command]
        process = subprocess.Popen(words, cwd=ROOT, stdout=out, start_new_session=True)
        try:
            status = process.wait(seconds - SECONDS_TO_REPORT)
        except subprocess.TimeoutExpired:
            status = None
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
        finally:
            with suppress(ProcessLookupError):  # with its ranks, which would hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        return status, out.read()


def result_of(status, out):
    lines = out.strip().splitlines()
    if status is None:
        failed = any(set(line.split(" ")[0]) <= set(".sFE") and "F" in line for line in lines)
        return "**failed**, and ran out of time" if failed else "ran out of time"
    if status:
        return f"**failed** with exit status {status}"
    if not lines[-1].startswith("{"):
        return lines[-1]  # pytest's counts
    row = json.loads(lines[-1])
    mfu = f", MFU {row['mfu']:.1%}" if "mfu" in row else ""
    return f"{row['tokens_per_s']:,.0f} tokens/s{mfu}, {row['peak_mib'] / 1024:.1f} GiB"


def main(minutes, wheels, packages):
    deadline = time.monotonic() + 60 * minutes
    if not torch.cuda.is_available():
        sys.exit(f"{sys.executable} sees no GPU, with torch {torch.__version__}.")
    if wheels:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.run([*pip, f"--target={packages}", *wheels.glob("*.whl")], check=True)
    paths = [str(ROOT), packages, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    table = [f"| {torch.cuda.get_device_name()}, torch {torch.__version__} | Result |", "|---|---|"]
    for name, share, command in STAGES:
        print(f"== {name}", flush=True)
        status, out = run_stage(command, share * (deadline - time.monotonic()))
        print(out, flush=True)
        table.append(f"| {name} | {result_of(status, out)} |")
    print(*table, sep="\n")
    return int(any("failed" in row or "out of time" in row for row in table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--wheels", type=Path, help="a folder of packages that this Python lacks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(arguments.minutes, arguments.wheels, folder))
