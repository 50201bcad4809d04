"""What is compared with what, for each kind of work, and the rows that come of it."""

from dataclasses import dataclass
from typing import Any

import torch

from txl_dist.attention.choose import Trial, check_kernel
from txl_dist.bench.contest import Contestant, Result, hold
from txl_dist.bench.peer_environment import PEER_VERSION
from txl_dist.config import Config, override
from txl_dist.errors import RunError
from txl_dist.model.counts import training_flops_per_token
from txl_dist.model.precision import DTYPES, resolve_precision
from txl_dist.train.meter import peak_flops

Row = dict[str, Any]

OURS, PEER = "txl_dist.bench.ours", "txl_dist.bench.peer"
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
    device: torch.device
    peer_python: str | None
    rounds: int
    threads: int

    def check(self, config: Config) -> list[Row]:
        """The GPU kernel against the plain implementation, at this config's shape."""
        model, train = config.model, config.train
        precision = resolve_precision(config.engine.precision, self.device)
        shape = (1, model.n_head, train.tgt_len, train.tgt_len + train.mem_len, model.d_head)
        try:
            error = check_kernel(Trial(*shape, DTYPES[precision], model.dropatt, True), self.device)
        except ArithmeticError as problem:
            raise RunError(f"The Triton kernel is wrong on this GPU: {problem}.") from None
        return [{"precision": precision, "largest_relative_error": f"{error:.1e}"}]

    def compare(self, task: str, config: Config) -> list[Row]:
        results = self._hold(self.contestants(task, config))
        rows = [_row(result, baseline=results[0]) for result in results]
        if task == "train" and self.device.type == "cuda":
            flops = training_flops_per_token(config)
            peak = peak_flops(self.device, resolve_precision(config.engine.precision, self.device))
            rows = [row | {"mfu": row["tokens_per_s"] * flops / peak} for row in rows]
        return rows

    def contestants(self, task: str, config: Config) -> list[Contestant]:
        """The first is the baseline, and the last is this project as users run it."""

        def ours(label: str, *changes: str) -> Contestant:
            return Contestant(f"txl_dist{label}", f"{OURS}:{task}", override(config, changes))

        entrants = []
        if self.peer_python and task == "evaluate":
            chunks = (config.resolved_eval().tgt_len, *PEER_CHUNKS[self.device.type])
            for chunk in dict.fromkeys(chunks):
                label, options = f"{PEER_LABEL}, chunks of {chunk}", {"chunk": chunk}
                entrants.append(
                    Contestant(label, f"{PEER}:{task}", config, options, self.peer_python)
                )
        elif self.peer_python:
            entrants.append(Contestant(PEER_LABEL, f"{PEER}:{task}", config, {}, self.peer_python))
        entrants.append(ours(", plain attention", "model.attention=plain", "engine.compile=false"))
        if task == "train" and self.device.type == "cuda":
            entrants.append(
                ours(", plain, compiled", "model.attention=plain", "engine.compile=true")
            )
        return [*entrants, ours("")]

    def against_sliding(self, config: Config) -> list[Row]:
        rows = []
        for length, in_the_paper in PAPER_SPEED_UPS.items():
            window = override(config, [f"eval.mem_len={length}", "eval.same_length=true"])
            both = [Contestant(task, f"{OURS}:{task}", window) for task in ("slide", "evaluate")]
            sliding, memory = (result.tokens_per_s for result in self._hold(both))
            speeds = {"sliding_tokens_per_s": sliding, "memory_tokens_per_s": memory}
            ratios = {"speed_ratio": memory / sliding, "in_the_paper": in_the_paper}
            rows.append({"attention_length": length, **speeds, **ratios})
        return rows

    def _hold(self, contestants: list[Contestant]) -> list[Result]:
        if self.device.type == "cpu":
            return hold(contestants, self.rounds, self.threads)
        # They would not all fit on a GPU at once, and its speed is steady.
        return [hold([one], self.rounds, self.threads)[0] for one in contestants]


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
