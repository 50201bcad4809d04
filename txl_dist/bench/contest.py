"""Runs each contestant in a process of its own, and times them in alternating rounds.

Alternating spreads a machine's changing speed over all of them; medians drop the outliers.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from txl_dist import console
from txl_dist.config import Config
from txl_dist.errors import RunError

# Keeps glibc from handing memory back after each step. Page faults would otherwise slow the
# implementations that allocate most by a further 20 to 30%.
STEADY_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


@dataclass(frozen=True)
class Contestant:
    label: str
    workload: str  # "module:function", which takes a config and `options` and gives a Workload
    config: Config
    options: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable


@dataclass(frozen=True)
class Result:
    label: str
    tokens_per_s: float
    peak_bytes: float
    activation_bytes: float | None


def hold(contestants: Sequence[Contestant], rounds: int, threads: int) -> list[Result]:
    with ExitStack() as running, console.progress("timing", len(contestants) * (rounds + 1)) as bar:
        workers = []
        for contestant in contestants:
            workers.append(_Worker(contestant, threads, running))
            bar.advance(note=contestant.label)
        for _ in range(rounds):
            for worker in workers:
                worker.time_a_round()
                bar.advance(note=worker.label)
    return [worker.result() for worker in workers]


class _Worker:
    def __init__(self, contestant: Contestant, threads: int, running: ExitStack) -> None:
        self.label = contestant.label
        self._process = running.enter_context(
            subprocess.Popen(
                [contestant.python, "-m", "txl_dist.bench.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | STEADY_MALLOC | {"OMP_NUM_THREADS": str(threads)},
            )
        )
        self._rounds: list[dict[str, float]] = []
        self._activations = self._ask(
            workload=contestant.workload, config=contestant.config.flat(), **contestant.options
        )["activation_bytes"]

    def time_a_round(self) -> None:
        self._rounds.append(self._ask())

    def result(self) -> Result:
        speed = statistics.median(timed["tokens_per_s"] for timed in self._rounds)
        return Result(self.label, speed, self._rounds[-1]["peak_bytes"], self._activations)

    def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RunError(f"'{self.label}' failed with exit status {self._process.wait()}.")
        return json.loads(answer)
