"""Where the host's time goes in a training step, and what the step asks of device and network.

It runs the real training loop: some steps to warm up, some under timers, and some under counters.
"""

import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.cluster.group import Group
from txl_dist.config import Config, build_config
from txl_dist.train.build import build_state, build_trainer
from txl_dist.train.place import place_run
from txl_dist.train.replay import StepResult
from txl_dist.train.resolve import Components, resolve_run
from txl_dist.train.trainer import Trainer

# With next to no arithmetic, these layers cost a CPU about what their launches cost a GPU's host.
THIN_STEP = [
    "model.n_layer=24",
    "model.d_model=8",
    "model.d_head=8",
    "model.d_inner=8",
    "model.n_head=1",
    "model.dropout=0.1",
    "train.batch_size=2",
    "train.tgt_len=4",
    "train.mem_len=4",
    "engine.compile=true",
    "log.every=10",
]
PHASES = ("data", "vote", "forward", "backward", "update", "log", "other")
COUNTS = ("operator_calls", "collectives", "bytes_sent", "device_reads")

# Operators whose result, or whose result's shape, the host has to wait for.
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Phases:
    """Charges time to the innermost phase that is running."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.current = "other"
        self._since = time.perf_counter()

    def watch(self, owner: object, method: str, phase: str) -> None:
        function = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            outer = self._switch(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(outer)

        setattr(owner, method, timed)

    def take_seconds(self) -> dict[str, float]:
        self._switch(self.current)
        seconds = self.seconds
        self.seconds = defaultdict(float)
        return seconds

    def _switch(self, phase: str) -> str:
        now = time.perf_counter()
        outer = self.current
        self.seconds[outer] += now - self._since
        self.current = phase
        self._since = now
        return outer


class OperatorCounter(TorchDispatchMode):
    """Counts what reaches torch's dispatcher. A compiler's generated kernels do not."""

    def __init__(self, world_size: int, phase: Callable[[], str] = lambda: "other") -> None:
        super().__init__()
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._world_size = world_size
        self._phase = phase

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled layers would run uncompiled

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        counts = self.counts[self._phase()]
        if op.namespace == "c10d":
            counts["collectives"] += 1
            counts["bytes_sent"] += self._ring_bytes(op.name(), args)
        elif op.namespace != "profiler":
            counts["operator_calls"] += 1
            counts["device_reads"] += reads_from_device(op, args, result)
        return result

    def _ring_bytes(self, name: str, args: Any) -> int:
        """What each rank sends if the collective runs on a ring, as NCCL's large ones do."""
        whole = max(sum(tensor.nbytes for tensor in _tensors(argument)) for argument in args)
        rounds = 2 if "allreduce" in name else 1
        return rounds * whole * (self._world_size - 1) // self._world_size


def reads_from_device(op: Any, args: Any, result: Any) -> bool:
    """Whether the host waits for the operator's result; on a CPU, whether it would on a GPU."""
    if op is torch.ops.aten.index.Tensor:  # tagged, but only a mask gives it an unknown shape
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    from_gpu = any(tensor.is_cuda for tensor in _tensors(args))
    to_host = from_gpu and any(tensor.is_cpu for tensor in _tensors(result))
    return to_host or not _READING_TAGS.isdisjoint(op.tags)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Measured(Exception):
    """Ends the loop, which by itself would save a checkpoint."""


def host_costs(config: Config, group: Group, rounds: int) -> list[dict[str, Any]]:
    """A row for each phase and one for their total: this rank's costs in a mean step.

    A round is `log.every` steps. Times are from the median round.
    """
    steps = config.log.every
    phases = Phases()
    times = []
    counter = OperatorCounter(group.world_size, lambda: phases.current)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as counting, suppress(_Measured):
        run_dir = RunDir(Path(folder))
        counting.enter_context(run_dir.claimed())
        run = resolve_run(_without_pauses(config, folder, rounds), Components(), group)
        placed = place_run(run, group)
        trainer = build_trainer(run, placed, build_state(run, placed, group), run_dir)
        _watch(trainer, phases)
        log_if_due = trainer.log_if_due

        def measured(result: StepResult) -> None:
            log_if_due(result)
            if trainer.state.step % steps:
                return
            times.append(phases.take_seconds())
            if len(times) == 1 + rounds:
                counting.enter_context(counter)
            elif len(times) == 2 + rounds:
                raise _Measured

        trainer.log_if_due = measured  # type: ignore[method-assign]
        trainer.run()

    timed = times[1 : 1 + rounds]
    median = statistics.median_low(sum(seconds.values()) for seconds in timed)
    seconds = next(seconds for seconds in timed if sum(seconds.values()) == median)
    rows = {
        phase: {"ms": 1000 * seconds[phase] / steps}
        | {name: counter.counts[phase][name] / steps for name in COUNTS}
        for phase in PHASES
    }
    rows["total"] = {name: sum(row[name] for row in rows.values()) for name in ("ms", *COUNTS)}
    return [{"phase": phase, **row} for phase, row in rows.items()]


def _without_pauses(config: Config, folder: str, rounds: int) -> Config:
    values = config.flat() | {
        "run.dir": folder,
        "train.steps": (rounds + 3) * config.log.every,
        "train.stop_at": None,
        "eval.every": 0,
        "checkpoint.every": 0,
        "checkpoint.every_s": 0,
    }
    return build_config(values)


def _watch(trainer: Trainer, phases: Phases) -> None:
    engine = trainer.state.engine
    phases.watch(trainer.coordinator.batches, "batch", "data")
    phases.watch(trainer, "decide", "vote")
    phases.watch(engine.module, "forward", "forward")
    phases.watch(engine, "accumulate", "backward")  # what remains of it beside the forward pass
    phases.watch(engine, "step", "update")
    phases.watch(trainer, "log_if_due", "log")
