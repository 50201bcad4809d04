"""The throughput benchmarks: which cases are compared, and the rows of their tables."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from txl_dist.attention.choose import training_shape
from txl_dist.attention.fused.check import check_kernel
from txl_dist.bench import workloads
from txl_dist.bench.baselines import PEER_VERSION
from txl_dist.bench.runner import BenchCase, Result, run_cases
from txl_dist.cluster.group import Group
from txl_dist.config import Config, override
from txl_dist.errors import RunError
from txl_dist.model.counts import training_flops_per_token
from txl_dist.model.ops import DTYPES, resolve_precision
from txl_dist.train.metrics.throughput import peak_flops

Row = dict[str, Any]

OURS = "txl_dist.bench.workloads"
PEER = "txl_dist.bench.baselines"
PEER_LABEL = f"transformers {PEER_VERSION}"

# On a CPU, two layers of each enwik8 shape. On a GPU, one GPU's share of each large recipe on 8.
SHAPES = {
    "cpu": {
        "enwik8_12l": ["model.n_layer=2", "train.batch_size=2"],
        "enwik8_24l": ["model.n_layer=2", "train.batch_size=1"],
    },
    "cuda": {"enwik8_24l": ["train.batch_size=8"], "lm1b_24l": ["train.batch_size=64"]},
}
PEER_CHUNKS = {"cpu": (512, 1024, 2048), "cuda": (1024,)}

# How many times faster than a sliding window the paper found memory, by attention length.
PAPER_SPEED_UPS = {800: 363, 1800: 773, 2800: 1409, 3800: 1874}


@dataclass(frozen=True)
class Bench:
    """The benchmarks for one device."""

    device: torch.device
    peer_python: str | None
    rounds: int
    threads: int
    with_plain: bool = True

    def check(self, config: Config) -> list[Row]:
        """The GPU kernel against the plain implementation, at this config's shape."""
        precision = resolve_precision(config.engine.precision, self.device)
        try:
            error = check_kernel(training_shape(config, DTYPES[precision]), self.device)
        except ArithmeticError as problem:
            raise RunError(f"The Triton kernel is wrong on this GPU: {problem}.") from None
        return [{"precision": precision, "largest_relative_error": f"{error:.1e}"}]

    def compare(self, task: str, config: Config) -> list[Row]:
        results = self._run(self.cases(task, config))
        rows = [_row(result, baseline=results[0]) for result in results]
        if task == "train" and self.device.type == "cuda":
            flops = training_flops_per_token(config)
            peak = peak_flops(self.device, resolve_precision(config.engine.precision, self.device))
            rows = [row | {"mfu": row["tokens_per_s"] * flops / peak} for row in rows]
        return rows

    def cases(self, task: str, config: Config) -> list[BenchCase]:
        """The cases to compare: first the baseline, and last this project as users run it."""

        def ours(label: str, *changes: str) -> BenchCase:
            return BenchCase(f"txl_dist{label}", f"{OURS}:{task}", override(config, changes))

        cases = []
        if self.peer_python and task == "evaluate":
            chunks = (config.resolved_eval().tgt_len, *PEER_CHUNKS[self.device.type])
            for chunk in dict.fromkeys(chunks):
                label = f"{PEER_LABEL}, chunks of {chunk}"
                options = {"chunk": chunk}
                cases.append(BenchCase(label, f"{PEER}:{task}", config, options, self.peer_python))
        elif self.peer_python:
            cases.append(BenchCase(PEER_LABEL, f"{PEER}:{task}", config, {}, self.peer_python))
        if self.with_plain:
            cases.append(ours(", plain attention", "model.attention=plain", "engine.compile=false"))
        if self.with_plain and task == "train" and self.device.type == "cuda":
            cases.append(ours(", plain, compiled", "model.attention=plain", "engine.compile=true"))
        return [*cases, ours("")]

    def against_sliding(self, config: Config) -> list[Row]:
        rows = []
        for length, in_the_paper in PAPER_SPEED_UPS.items():
            window = override(config, [f"eval.mem_len={length}", "eval.same_length=true"])
            both = [BenchCase(task, f"{OURS}:{task}", window) for task in ("slide", "evaluate")]
            sliding, memory = (result.tokens_per_s for result in self._run(both))
            speeds = {"sliding_tokens_per_s": sliding, "memory_tokens_per_s": memory}
            ratios = {"speed_ratio": memory / sliding, "in_the_paper": in_the_paper}
            rows.append({"attention_length": length, **speeds, **ratios})
        return rows

    def _run(self, cases: list[BenchCase]) -> list[Result]:
        if self.device.type == "cpu":
            return run_cases(cases, self.rounds, self.threads)
        # They would not all fit on a GPU at once, and its speed is steady.
        return [run_cases([one], self.rounds, self.threads)[0] for one in cases]


def _row(result: Result, baseline: Result) -> Row:
    row = {
        "implementation": result.label,
        "tokens_per_s": result.tokens_per_s,
        "speed_ratio": result.tokens_per_s / baseline.tokens_per_s,
        "peak_mib": result.bytes["process"] / 2**20,
    }
    if "peak" in result.bytes:
        row["activations_mib"] = result.bytes["peak"] / 2**20
        row["activations_ratio"] = result.bytes["peak"] / baseline.bytes["peak"]
        row["kept_ratio"] = result.bytes["kept"] / baseline.bytes["kept"]
    return row


STEPS_IN_A_ROUND = 3


def scaling(config: Config, group: Group, rounds: int) -> list[Row]:
    """Throughput on several ranks, and the share of a step that is not the rank's own compute."""
    alone = [BenchCase("one rank", f"{OURS}:train", config)]
    one_rank = group.run_on_rank0(lambda: run_cases(alone, rounds, torch.get_num_threads())[0])
    computing_s = _seconds(workloads.compute_alone(config, group).step, group, rounds)
    whole = workloads.train(config, group)
    step_s = _seconds(whole.step, group, rounds)
    whole.close()
    tokens_per_s = group.world_size * whole.tokens / step_s
    row = {
        "ranks": group.world_size,
        "tokens_per_s": tokens_per_s,
        "one_rank_tokens_per_s": one_rank.tokens_per_s,
        "efficiency": tokens_per_s / one_rank.tokens_per_s / group.world_size,
        "communication_share": max(1 - computing_s / step_s, 0.0),
    }
    return [row]


def _seconds(step: Callable[[], object], group: Group, rounds: int) -> float:
    """The slowest rank's time for a step. All take the same number, as collectives require."""
    times = []
    for _ in range(1 + rounds):
        started = time.perf_counter()
        for _ in range(STEPS_IN_A_ROUND):
            step()
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(max(group.gather(time.perf_counter() - started)))
    return statistics.median(times[1:]) / STEPS_IN_A_ROUND
