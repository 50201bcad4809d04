"""All that a run needs to go on, and how it is written to and read from a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from txl_dist.checkpoint.checkpointer import Snapshot
from txl_dist.checkpoint.format import (
    AVERAGE,
    MEMORY,
    OPTIMIZER,
    ORDER,
    WEIGHTS,
    SavedModel,
    host_copy,
    kind_in_replica,
    memory_tensors,
    order_tensors,
)
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.config import Config
from txl_dist.config.schedule import is_averaging
from txl_dist.model.counts import parameter_shapes
from txl_dist.train.divergence import LossHistory, LossMonitor
from txl_dist.train.engines.base import Engine
from txl_dist.train.engines.guard import Counters
from txl_dist.train.loader import Loader
from txl_dist.train.optim.average import WeightAverage
from txl_dist.train.replay import StepResult
from txl_dist.train.replicas import Replicas
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Batch


@dataclass
class TrainState:
    """A run's state. The learning rate and the dropout masks follow from `step`."""

    config: Config
    group: Group
    engine: Engine
    train_step: TrainStep  # holds the lanes' memory
    loader: Loader
    monitor: LossMonitor
    facts: dict[str, Any]  # of this start, which a checkpoint records for the next
    replicas: Replicas | None = None
    text_skipped: int = 0  # steps by which the loader runs ahead
    step: int = 0
    average: WeightAverage = field(default_factory=WeightAverage)
    valid_loss: float | None = None  # if this very step has been validated; NaN if that failed

    def advance(self, batch: Batch, tail_targets: Sequence[int]) -> StepResult:
        """Takes the next step."""
        self.step += 1
        self.valid_loss = None
        PROGRESS.mark(f"step {self.step:,}")
        result = self.train_step(self.step, batch, tail_targets)
        if result.norm is not None and is_averaging(self.config.optim, self.step):
            self.average.add(self.engine.full_state(WEIGHTS))
        if self.replicas:
            self.replicas.after_step(self.step)
        PROGRESS.is_starting = False
        return result

    def counters(self) -> Counters:
        """The engine's, or those of the replica that skips the most. Call it on all ranks."""
        own = self.engine.counters
        everyones = self.group.gather(own) if self.replicas else [own]
        return max(everyones, key=lambda each: (each.skipped_in_a_row, each.skipped))

    def weights_to_score(self) -> Mapping[str, Tensor]:
        """Those that a checkpoint of this step would give to inference."""
        if self.replicas:
            return self.replicas.synchronised_weights()
        return self.average.weights or self.engine.full_state(WEIGHTS)

    def load(self, saved: SavedModel, with_memory: bool = True) -> None:
        """Resumes from a checkpoint, whose weights the engine already has."""
        config = self.config
        training = saved.training
        self.step = training["step"]
        engine = self.engine
        for kind in engine.state_kinds:
            engine.load_state(kind, saved.of_replica(kind, engine.replica))
        engine.whole.load_state(saved.of_replica(OPTIMIZER, engine.replica))
        counters = training["replicas"]["engines"] if training["replicas"] else [training["engine"]]
        engine.load_counters(Counters(**counters[engine.replica % len(counters)]))
        if self.replicas:
            self.replicas.load(saved)
        if is_averaging(config.optim, self.step):
            self.average = WeightAverage(saved.tensors(AVERAGE), training["averaged_steps"])
        self.monitor.history = LossHistory(**training["loss_history"])
        for lanes, buffer in self.train_step.memories.items() if with_memory else ():
            buffer.load(saved.memory(lanes).resized(config.train.mem_len, config.compress.cmem_len))
        # Other shapes would round differently, so a restart needs the same ones.
        same_size = training["micro_batch_size"] == self.engine.setup.micro_batch_size
        if same_size and saved.config.train.tgt_len == config.train.tgt_len:
            self.train_step.tail_rows = tuple(training["tail_rows"] or self.train_step.tail_rows)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._scalars(), self._own_tensors())

    def _scalars(self) -> dict[str, Any]:
        loss = self.valid_loss
        return {
            **deepcopy(self.loader.state(self.step + self.text_skipped)),  # it may go on changing
            **self.facts,
            "valid_loss": loss if loss is not None and math.isfinite(loss) else None,
            "step": self.step,
            "micro_batch_size": self.engine.setup.micro_batch_size,
            "tail_rows": self.train_step.tail_rows,
            "text_skipped": self.text_skipped,
            "loss_history": asdict(self.monitor.history),
            "averaged_steps": self.average.count,
            "engine": asdict(self.engine.counters),
            "replicas": self._replica_scalars(),
        }

    def _replica_scalars(self) -> dict[str, Any] | None:
        if not self.replicas:
            return None
        engines = self.group.gather(asdict(self.engine.counters))[:: self.engine.peers.size]
        return {"engines": engines, "receives_at": self.replicas.receives_at}

    def _own_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Tensors are gathered one at a time, and each is copied by the rank that will write it."""
        engine = self.engine
        writer_of = _assign_writers(self.config, engine.peers.size)
        state = {OPTIMIZER: {name: host_copy(own) for name, own in engine.whole.state().items()}}
        whole: dict[str, Mapping[str, Tensor]] = {
            k: engine.full_state(k) for k in engine.state_kinds
        }
        if replicas := self.replicas:
            state = {kind_in_replica(OPTIMIZER, engine.replica): state[OPTIMIZER]}
            whole |= replicas.own_state()
            whole = {kind_in_replica(kind, engine.replica): own for kind, own in whole.items()}
            whole |= replicas.shared_state() if engine.replica == 0 else {}
        else:
            whole |= {WEIGHTS: engine.full_state(WEIGHTS), AVERAGE: self.average.weights}
        snapshot: dict[str, dict[str, Tensor]] = {**state, MEMORY: {}}
        snapshot[ORDER] = order_tensors(engine.model.token_ranks) if self.group.is_rank0 else {}
        for kind, tensors in whole.items():
            own = (pair for pair in tensors.items() if writer_of[pair[0]] == engine.peers.rank)
            snapshot[kind] = {name: host_copy(tensor) for name, tensor in own}
            PROGRESS.mark()
        for lanes, buffer in self.train_step.memories.items():
            snapshot[MEMORY].update(memory_tensors(lanes, buffer.memory))
        return snapshot


def _assign_writers(config: Config, world_size: int) -> dict[str, int]:
    """Gives each parameter, largest first, to the rank that has least."""
    shapes = parameter_shapes(config)
    loads = [0] * world_size
    writer_of = {}
    for name in sorted(shapes, key=lambda name: -shapes[name].numel()):
        writer_of[name] = loads.index(min(loads))
        loads[writer_of[name]] += shapes[name].numel()
    return writer_of
