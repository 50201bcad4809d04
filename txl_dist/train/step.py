"""One training step on one rank. Its shapes are fixed, and it never reads from the device."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from txl_dist import console
from txl_dist.cluster.group import Group
from txl_dist.config import Config, ModelConfig
from txl_dist.data.lanes import derive_seed
from txl_dist.errors import one_line
from txl_dist.model import Memory
from txl_dist.model.seeds import DropoutSeeds
from txl_dist.train.engines.base import Engine, Losses, MicroBatch
from txl_dist.train.replay import Replay, StepResult
from txl_dist.train.schedule import learning_rate, steps_in_update

TAIL_HEADROOM = 1.5  # a tail that overflows gets this many rows for each target, so it rarely does
STEPS_AHEAD = 2  # of the GPU; any more would only delay a stop


class Batch(NamedTuple):
    """A rank's text for one step, in host memory."""

    ids: Tensor  # [lanes, T + 1]
    starts: Tensor | None  # [lanes, T], if attention stays within documents
    tail_targets: tuple[int, ...]  # for each of the softmax's tails, the most in a micro-batch

    @classmethod
    def of(
        cls, ids: Tensor, starts: Tensor | None, model: ModelConfig, micro_batch_size: int
    ) -> "Batch":
        targets = ids.numpy()[:, 1:].reshape(len(ids) // micro_batch_size, -1)
        tails = model.cluster_ranges[1:]
        counts = (((targets >= tail.start) & (targets < tail.stop)).sum(1) for tail in tails)
        return cls(ids, starts, tuple(int(count.max()) for count in counts))

    def pinned(self) -> "Batch":
        starts = None if self.starts is None else self.starts.pin_memory()
        return self._replace(ids=self.ids.pin_memory(), starts=starts)


class MemoryBuffer:
    """A micro-batch's memory in one tensor, which is updated in place."""

    def __init__(self, memory: Memory) -> None:
        self.rows = torch.stack(memory.rows)
        self.memory = Memory(self.rows.unbind(), memory.filled.clone(), memory.cmem_len)

    def update(self, memory: Memory) -> None:
        """A lane that holds an infinity or a NaN is emptied, or it would spoil all later steps."""
        torch.stack(memory.rows, out=self.rows)
        finite = self.rows.sum((0, 2, 3), dtype=torch.float32).isfinite()
        self.rows.masked_fill_(~finite[:, None, None], 0)
        torch.mul(memory.filled, finite, out=self.memory.filled)


class TrainStep:
    """The micro-batches' forward and backward passes, and the update.

    Text, seed, rate and memory stay in the same tensors, so a CUDA graph can replay it.
    """

    def __init__(
        self,
        engine: Engine,
        config: Config,
        group: Group,
        micro_batches: Sequence[range],  # this rank's lanes
        memories: Sequence[Memory],
        tail_rows: Sequence[int] | None = None,  # as a checkpoint recorded them
        dropout_by_lane: bool = True,  # otherwise each micro-batch seeds torch's generator
    ) -> None:
        self._engine = engine
        self._config = config
        self._group = group
        self._micro_batches = micro_batches
        self._buffers = [MemoryBuffer(memory) for memory in memories]
        self._dropout_by_lane = dropout_by_lane
        setup = engine.setup
        self._on_gpu = setup.device.type == "cuda"
        # Padding costs arithmetic, so a CPU pads only when asked for the GPU's path.
        self._pads_tails = self._on_gpu or setup.compile or setup.cuda_graphs
        self.tail_rows = tuple(tail_rows or [0] * len(config.model.cutoffs))
        self._compilation_is_untried = setup.compile
        self._replay = Replay(self._run_and_update, engine, group, self._memory_tensors())
        self._steps_in_flight: deque[torch.cuda.Event] = deque()

        shape = (sum(map(len, micro_batches)), config.train.tgt_len)
        with setup.device:
            self._ids = torch.zeros(shape[0], shape[1] + 1, dtype=torch.long)
            self._starts = torch.zeros(shape, dtype=torch.bool)
            self._seed = torch.zeros(1, dtype=torch.int32)
            self._lr: Tensor | float = torch.zeros(()) if setup.cuda_graphs else 0.0

    @property
    def memories(self) -> list[Memory]:
        """One for each micro-batch."""
        return [buffer.memory for buffer in self._buffers]

    def __call__(self, step: int, batch: Batch) -> StepResult:
        """Runs `step`, counted from 1. All ranks must give the same `batch.tail_targets`."""
        self._load(step, batch)
        if self._compilation_is_untried:
            self._try_compilation()
        update = steps_in_update(self._config.optim, step, self._config.train.steps)
        if self._engine.setup.cuda_graphs and len(update) == 1:
            result = self._replay()
        else:
            self.release_graph()
            result = self._run(len(update), updates=step == update[-1])
        if self._on_gpu:
            self._limit_steps_in_flight()
        return result

    def release_graph(self) -> None:
        """Frees the CUDA graph's memory. The next step captures another."""
        self._replay.release()

    def _load(self, step: int, batch: Batch) -> None:
        self._step = step
        self._ids.copy_(batch.ids, non_blocking=True)
        if batch.starts is not None:
            self._starts.copy_(batch.starts, non_blocking=True)
        self._seed.fill_(derive_seed("dropout", self._config.run.seed, step) % 2**31)
        lr = learning_rate(self._config.optim, step, self._config.train.steps)
        self._lr = self._lr.fill_(lr) if isinstance(self._lr, Tensor) else lr
        if self._pads_tails:
            self._grow_tails(batch.tail_targets)

    def _grow_tails(self, targets: Sequence[int]) -> None:
        most = len(self._micro_batches[0]) * self._config.train.tgt_len
        tail_rows = tuple(
            rows if needed <= rows else min(8 * math.ceil(TAIL_HEADROOM * needed / 8), most)
            for rows, needed in zip(self.tail_rows, targets, strict=True)
        )
        if tail_rows != self.tail_rows:
            self.release_graph()
            self.tail_rows = tail_rows

    def _run_and_update(self) -> StepResult:
        return self._run(steps_in_update=1, updates=True)

    def _run(self, steps_in_update: int, updates: bool) -> StepResult:
        count = len(self._buffers)
        losses: list[Losses] = []
        for i, buffer in enumerate(self._buffers):
            weight = 1 / (count * steps_in_update)
            last = updates and i == count - 1
            own, memory = self._engine.accumulate(self._micro_batch(i), buffer.memory, weight, last)
            buffer.update(memory)
            losses.append(own)
        return StepResult(losses, self._engine.step(self._lr) if updates else None)

    def _micro_batch(self, i: int) -> MicroBatch:
        config, lanes = self._config, self._micro_batches[i]
        rows = slice(i * len(lanes), (i + 1) * len(lanes))
        starts = self._starts[rows] if config.train.within_documents else None
        seeds = None
        if self._dropout_by_lane:
            seeds = DropoutSeeds.of(self._seed, lanes, config.model.n_layer)
        else:
            torch.manual_seed(derive_seed("dropout", config.run.seed, self._step, lanes.start))
        tail_rows = self.tail_rows if self._pads_tails else None
        return MicroBatch.of(self._ids[rows], starts)._replace(seeds=seeds, tail_rows=tail_rows)

    def _memory_tensors(self) -> list[Tensor]:
        return [tensor for own in self._buffers for tensor in (own.rows, own.memory.filled)]

    def _try_compilation(self) -> None:
        """A pass that holds no collective, so that one rank's failure leaves none waiting."""
        self._compilation_is_untried = False
        engine, failure = self._engine, None
        assert engine.flat
        try:
            losses, _ = engine.objective(self._micro_batch(0), self._buffers[0].memory)
            torch.autograd.grad(list(losses.values()), list(engine.flat.flats))
        except Exception as error:
            failure = one_line(getattr(error, "inner_exception", error))  # as dynamo wraps it
        if failure := self._group.first(failure):
            console.warn(f"The layers failed to compile ({failure}). They run slower uncompiled.")
            engine.flat.set_compiled(False)

    def _limit_steps_in_flight(self) -> None:
        self._steps_in_flight.append(torch.cuda.current_stream().record_event())
        if len(self._steps_in_flight) > STEPS_AHEAD:
            self._steps_in_flight.popleft().synchronize()
