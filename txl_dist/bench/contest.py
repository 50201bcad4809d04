"""Runs each contestant in a process of its own, and times them in alternating rounds.

Alternating spreads a machine's changing speed over all of them; medians drop the outliers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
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
    bytes: dict[str, float]  # the "process"'s peak; in training, activations "kept" and at "peak"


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
        self._log = running.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = running.enter_context(
            subprocess.Popen(
                [contestant.python, "-m", "txl_dist.bench.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                env=os.environ | STEADY_MALLOC | {"OMP_NUM_THREADS": str(threads)},
            )
        )
        self._speeds: list[float] = []
        config = contestant.config.flat()
        self._ask(workload=contestant.workload, config=config, **contestant.options)

    def time_a_round(self) -> None:
        self._speeds.append(self._ask(time=True)["tokens_per_s"])

    def result(self) -> Result:
        return Result(self.label, statistics.median(self._speeds), self._ask(time=False))

    def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            status, _ = self._process.wait(), self._log.seek(0)
            last_words = "".join(self._log.readlines()[-5:])
            raise RunError(f"'{self.label}' failed with exit status {status}:\n{last_words}")
        return json.loads(answer)
