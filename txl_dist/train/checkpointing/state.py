"""All that a run needs to go on, and how it is written to and read from a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from txl_dist.checkpoint.format import (
    AVERAGE,
    MEMORY,
    WEIGHTS,
    SavedModel,
    TensorWriter,
    write_memory,
)
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.errors import UserError
from txl_dist.files import FileDigest
from txl_dist.model.counts import parameter_shapes
from txl_dist.train.engines.base import Engine
from txl_dist.train.engines.guard import Counters
from txl_dist.train.loader import Loader
from txl_dist.train.optim.average import WeightAverage
from txl_dist.train.optim.schedule import is_averaging
from txl_dist.train.step import TrainStep


@dataclass
class TrainState:
    """A run's state. The learning rate and the dropout masks follow from `step`."""

    engine: Engine
    train_step: TrainStep  # holds the lanes' memory
    loader: Loader
    step: int = 0
    average: WeightAverage = field(default_factory=WeightAverage)
    valid_loss: float | None = None  # if this very step has been validated

    def load(self, saved: SavedModel, config: Config) -> None:
        """Resumes from a checkpoint, whose weights the engine already has."""
        training = saved.training
        self.step = training["step"]
        for kind in self.engine.state_kinds:
            if not saved.tensors(kind):
                raise UserError(f"{saved.folder} has no {kind}: it is from another optimizer.")
            self.engine.load_state(kind, saved.tensors(kind))
        self.engine.load_counters(Counters(**training["engine"]))
        if is_averaging(config.optim, self.step):
            self.average = WeightAverage(saved.tensors(AVERAGE), training["averaged_steps"])
        for lanes, buffer in self.train_step.memories.items():
            buffer.load(saved.memory(lanes).resized(config.train.mem_len, config.compress.cmem_len))
        # Other shapes would round differently, so a restart needs the same ones.
        same_size = training["micro_batch_size"] == self.engine.setup.micro_batch_size
        if same_size and saved.config.train.tgt_len == config.train.tgt_len:
            self.train_step.tail_rows = tuple(training.get("tail_rows", self.train_step.tail_rows))

    def scalars(self) -> dict[str, Any]:
        """Its part of the manifest."""
        return {
            **self.loader.state(self.step),
            "step": self.step,
            "micro_batch_size": self.engine.setup.micro_batch_size,
            "tail_rows": self.train_step.tail_rows,
            "averaged_steps": self.average.count,
            "engine": asdict(self.engine.counters),
        }

    def write_tensors(self, folder: Path, config: Config, group: Group) -> dict[str, FileDigest]:
        """Tensors are gathered one at a time, and each is written by one rank."""
        writer_of = _assign_writers(config, group.world_size)
        by_kind: dict[str, Mapping[str, Tensor]] = {
            kind: self.engine.full_state(kind) for kind in (WEIGHTS, *self.engine.state_kinds)
        }
        digests: dict[str, FileDigest] = {}
        for kind, tensors in (by_kind | {AVERAGE: self.average.weights, MEMORY: {}}).items():
            writer = TensorWriter(folder, kind, group.rank)
            for name, tensor in tensors.items():
                if writer_of[name] == group.rank:
                    writer.add(name, tensor)
            for lanes, buffer in self.train_step.memories.items() if kind == MEMORY else ():
                write_memory(writer, lanes, buffer.memory)
            with group.sync_errors():
                digests |= writer.finish()
        return {name: digest for own in group.gather(digests) for name, digest in own.items()}


def _assign_writers(config: Config, world_size: int) -> dict[str, int]:
    """Gives each parameter, largest first, to the rank that has least."""
    shapes = parameter_shapes(config)
    loads = [0] * world_size
    writer_of = {}
    for name in sorted(shapes, key=lambda name: -shapes[name].numel()):
        writer_of[name] = loads.index(min(loads))
        loads[writer_of[name]] += shapes[name].numel()
    return writer_of
