"""Training speed against the network's bandwidth, on two hosts in network namespaces.

The hosts are this machine's own, joined by a virtual link whose rate `tc` limits. Making them needs
root and iproute2. This file is also the program that each host runs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from txl_dist.bench.runner import STEADY_MALLOC
from txl_dist.bench.workloads import random_tokens
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.cluster.group import Group, join
from txl_dist.cluster.peers import Peers
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import Config, load_config, override, to_yaml
from txl_dist.errors import RunError, UserError
from txl_dist.model import TransformerXL
from txl_dist.model.counts import training_flops_per_token
from txl_dist.planning.memory import Placement
from txl_dist.planning.timing import step_cost
from txl_dist.planning.traffic import Hardware
from txl_dist.train.build import build_state, build_trainer
from txl_dist.train.place import place_run
from txl_dist.train.resolve import Components, resolve_run

ADDRESSES = ("10.77.0.1", "10.77.0.2")
MODES = ("exact", "replicas", "ddp")
TIMED_STEPS = 10  # in a round; with replicas, a round is `train.sync_every` steps

Step = Callable[[], object]


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """The names of two network namespaces at `ADDRESSES`, joined by a link named `wire`."""
    names = [f"txl-{os.getpid()}-{number}" for number in range(2)]
    if not (shutil.which("ip") and shutil.which("tc")):
        raise UserError("Making hosts in network namespaces needs iproute2. Install it.")
    with ExitStack() as stack:
        for name in names:
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        pair = ["wire", "type", "veth", "peer", "name", "wire", "netns", names[1]]
        _run("ip", "-n", names[0], "link", "add", *pair)
        for name, address in zip(names, ADDRESSES, strict=True):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _run("ip", "-n", name, "link", "set", device, "up")
        yield names


def _run(*words: str) -> None:
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        raise UserError(f"`{' '.join(words)}` failed ({done.stderr.strip()}). It needs root.")


def scaling_by_bandwidth(
    config: Config, rates: Sequence[float], rounds: int
) -> list[dict[str, Any]]:
    """A row for each mode and each rate in Mbit/s. Efficiency is against that mode's free link."""
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "bench.yaml").write_text(to_yaml(config))
        env = os.environ | {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        env |= STEADY_MALLOC | {"CUDA_VISIBLE_DEVICES": ""}  # or NCCL would go round the link
        program = [
            sys.executable,
            "-m",
            "txl_dist.bench.network",
            folder,
            json.dumps([rates, rounds]),
        ]
        ranks = []
        for rank, host in enumerate(hosts):
            words = ["ip", "netns", "exec", host, *program]
            ranks.append(
                stack.enter_context(subprocess.Popen(words, env=env | {"RANK": str(rank)}))
            )
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            raise RunError("A host of the benchmark failed. Its message is above.")
        return json.loads(Path(folder, "rows.json").read_text())


def _on_each_host(folder: Path, rates: Sequence[float], rounds: int) -> None:
    config = load_config(folder / "bench.yaml")
    quiet = ["eval.every=0", "checkpoint.every=0", "checkpoint.every_s=0", "train.steps=1000000"]
    with join(get_rank_info()) as group, ExitStack() as stack:
        configs, steps = {}, {}
        for mode, replicas in (("exact", 1), ("replicas", 2)):
            own = override(
                config, [*quiet, f"train.replicas={replicas}", f"run.dir={folder / mode}"]
            )
            configs[mode], steps[mode] = _trainer_step(own, group, stack)
        steps["ddp"] = _ddp_step(configs["exact"])
        counts = dict.fromkeys(MODES, TIMED_STEPS) | {"replicas": config.train.sync_every}

        # In rounds, so that a drift in the machine's speed reaches every rate alike.
        times: dict[tuple[str, float | None], list[float]] = {}
        bandwidth = dict.fromkeys((None, *rates), 0.0)
        for _ in range(rounds):
            for rate in (None, *rates):
                _limit_link(rate, group)
                measured = Peers.in_replica(1).bandwidth(group.device, 1 << 20, tries=1)
                bandwidth[rate] = max(bandwidth[rate], measured)
                for mode in MODES:
                    times.setdefault((mode, rate), []).append(
                        _time(steps[mode], counts[mode], group)
                    )
        seconds = {key: min(own) for key, own in times.items()}  # other load only ever adds time
        if group.is_rank0:
            (folder / "rows.json").write_text(json.dumps(list(_rows(seconds, bandwidth, configs))))


def _rows(
    seconds: dict[tuple[str, float | None], float],
    bandwidth: dict[float | None, float],
    configs: dict[str, Config],
) -> Iterator[dict[str, Any]]:
    # The planner gets the measured rates. Replicas on the free link do nothing but compute.
    train = configs["exact"].train
    flops = training_flops_per_token(configs["exact"]) * train.tgt_len * train.batch_size / 2
    tflops = flops / seconds["replicas", None] / 1e12
    place = Placement(2, "fp32", on_gpu=False, nodes=2)
    for (mode, rate), step_s in sorted(seconds.items(), key=lambda item: MODES.index(item[0][0])):
        hardware = Hardware(tflops, bandwidth[None], float("inf"), 8 * bandwidth[rate])
        cost = step_cost(configs[mode], place, 1, hardware) if mode in configs else None
        yield {
            "mode": mode,
            "mbit_per_s": rate,  # None on the free link
            "step_ms": 1000 * step_s,
            "efficiency": seconds[mode, None] / step_s,
            "planned_ms": cost and 1000 * (cost.compute + cost.exposed),
            "communication_over_compute": cost and cost.communication / cost.compute,
        }


def _limit_link(mbit_per_s: float | None, group: Group) -> None:
    """Of this host's sending."""
    limit = ["tbf", "rate", f"{mbit_per_s}mbit", "burst", "64kb", "latency", "400ms"]
    _run("tc", "qdisc", "replace", "dev", "wire", "root", *(limit if mbit_per_s else ["pfifo"]))
    group.gather(None)


def _time(step: Step, steps: int, group: Group) -> float:
    group.gather(None)
    started = time.perf_counter()
    for _ in range(steps):
        step()
    return max(group.gather(time.perf_counter() - started)) / steps


def _trainer_step(config: Config, group: Group, stack: ExitStack) -> tuple[Config, Step]:
    """The resolved config, and a step of the real training loop."""
    run_dir = RunDir(Path(config.run.dir))
    group.run_on_rank0(lambda: stack.enter_context(run_dir.claimed()))
    run = resolve_run(config, Components(), group)
    placed = place_run(run, group)
    trainer = build_trainer(run, placed, build_state(run, placed, group), run_dir)

    def step() -> None:
        trainer.log_if_due(trainer.train_step(trainer.decide()))

    # So that each round begins and ends with no exchange under way, and holds a whole one.
    for _ in range(config.train.delay + 1):
        step()
    return run.config, step


def _ddp_step(config: Config) -> Step:
    """The same model under torch's `DistributedDataParallel`, with Adam."""
    lanes = config.train.batch_size // 2
    model = TransformerXL(config.model, config.compress)
    parallel = DistributedDataParallel(model)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    ids = random_tokens(config, lanes, config.train.tgt_len + 1)

    def steps() -> Iterator[None]:
        memory = model.empty_memory(lanes, config.train.mem_len)
        for _ in count():
            nll, memory, auxiliary = parallel(ids[:, :-1], ids[:, 1:], memory)
            (nll.mean() + sum(auxiliary.values())).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
            adam.step()
            adam.zero_grad()
            yield

    step = steps().__next__
    step(), step()  # it arranges its buckets in the second
    return step


if __name__ == "__main__":
    _on_each_host(Path(sys.argv[1]), *json.loads(sys.argv[2]))
