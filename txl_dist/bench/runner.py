"""Runs each benchmark case in a process of its own, and times the cases in alternating rounds.

Alternating spreads a machine's changing speed over all of them; medians drop the outliers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from txl_dist import console
from txl_dist.cluster.group import join
from txl_dist.cluster.rank_info import RankInfo
from txl_dist.config import Config, build_config
from txl_dist.errors import RunError
from txl_dist.train.metrics.throughput import peak_memory_gib

# Keeps glibc from handing memory back after each step. Page faults would otherwise slow the
# implementations that allocate most by a further 20 to 30%.
STEADY_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


@dataclass(frozen=True)
class BenchCase:
    """One implementation under one config."""

    label: str
    workload: str  # "module:function", which takes a config and `options` and gives a Workload
    config: Config
    options: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable


@dataclass(frozen=True)
class Result:
    """What was measured for a case."""

    label: str
    tokens_per_s: float
    bytes: dict[str, float]  # the "process"'s peak; in training, activations "kept" and at "peak"


def run_cases(cases: Sequence[BenchCase], rounds: int, threads: int) -> list[Result]:
    with ExitStack() as running, console.progress("timing", len(cases) * (rounds + 1)) as bar:
        workers = []
        for case in cases:
            workers.append(_Worker(case, threads, running))
            bar.advance(note=case.label)
        for _ in range(rounds):
            for worker in workers:
                worker.time_a_round()
                bar.advance(note=worker.label)
        return [worker.result() for worker in workers]


class _Worker:
    def __init__(self, case: BenchCase, threads: int, running: ExitStack) -> None:
        self.label = case.label
        self._log = running.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = running.enter_context(
            subprocess.Popen(
                [case.python, "-m", "txl_dist.bench.runner"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                env=os.environ | STEADY_MALLOC | {"OMP_NUM_THREADS": str(threads)},
            )
        )
        self._speeds: list[float] = []
        config = case.config.flat()
        self._ask(workload=case.workload, config=config, **case.options)

    def time_a_round(self) -> None:
        self._speeds.append(self._ask(time=True)["tokens_per_s"])

    def result(self) -> Result:
        return Result(self.label, statistics.median(self._speeds), self._ask(time=False))

    def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            status = self._process.wait()
            self._log.seek(0)
            last_lines = "".join(self._log.readlines()[-5:])
            raise RunError(f"'{self.label}' failed with exit status {status}:\n{last_lines}")
        return json.loads(answer)


ROUND_S = 1.0


@dataclass(frozen=True)
class Workload:
    """A step that can be repeated, with its memory already full."""

    step: Callable[[], object]
    tokens: int  # in a step
    activations: Callable[[], dict[str, int]] = dict  # measures them, in training
    close: Callable[[], None] = lambda: None  # before the process group ends


def time_round(workload: Workload, device: torch.device) -> float:
    """Tokens a second, over at least `ROUND_S` seconds."""
    started = time.perf_counter()
    steps = 0
    while time.perf_counter() - started < ROUND_S:
        workload.step()
        steps += 1
    if device.type == "cuda":
        torch.cuda.synchronize()
    return steps * workload.tokens / (time.perf_counter() - started)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print as they please
    request = json.loads(sys.stdin.readline())
    module, function = request.pop("workload").split(":")
    config = build_config(request.pop("config"))
    with join(RankInfo()) as group:
        workload = getattr(import_module(module), function)(config, group, **request)
        workload.step()
        print("{}", file=answers)
        while json.loads(sys.stdin.readline() or "{}").get("time"):
            print(json.dumps({"tokens_per_s": time_round(workload, group.device)}), file=answers)
        memory = {"process": peak_memory_gib(group.device) * 2**30}
        print(json.dumps(memory | workload.activations()), file=answers)


if __name__ == "__main__":
    serve()
