"""One training step on one rank. Its shapes are fixed, and it never reads from the device."""

import math
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from functools import partial, reduce

import torch
from torch import Tensor

from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.config import Config
from txl_dist.config.schedule import learning_rate, steps_in_update
from txl_dist.console import log
from txl_dist.data.lanes import derive_seed
from txl_dist.errors import UserError, one_line
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.regularisers import DropoutSeeds
from txl_dist.train.engines.base import Engine
from txl_dist.train.replay import Replay, StepResult
from txl_dist.train.stopwatch import Stopwatch
from txl_dist.train.task import MEAN_WEIGHT, TARGET_WEIGHTS, Batch, Losses, Task

TAIL_HEADROOM = 1.5  # a tail that overflows gets this many rows for each target, so it rarely does
STEPS_AHEAD = 2  # of the GPU; any more would only delay a stop


class MemoryBuffer:
    """A micro-batch's memory in one tensor, which is updated in place."""

    def __init__(self, empty: Memory) -> None:
        self.rows = torch.stack(empty.rows)
        self.memory = deepcopy(empty._replace(rows=()))._replace(rows=self.rows.unbind())
        self.tensors = _beside_rows(self.memory)
        self._when_empty = [own.clone() for own in self.tensors]

    def load(self, memory: Memory) -> None:
        self.rows.copy_(torch.stack(memory.rows))
        for own, stored in zip(self.tensors, _beside_rows(memory), strict=False):
            own.copy_(stored)

    def update(self, memory: Memory) -> None:
        """Stores the next memory, but empties any lane that holds an infinity or a NaN."""
        torch.stack(memory.rows, out=self.rows)
        finite = self.rows.sum((0, 2, 3), dtype=torch.float32).isfinite()
        self.rows.masked_fill_(~finite[:, None, None], 0)
        for own, new, empty in zip(
            self.tensors, _beside_rows(memory), self._when_empty, strict=True
        ):
            torch.where(finite if new.ndim == 1 else finite[:, None], new, empty, out=own)


def _beside_rows(memory: Memory) -> list[Tensor]:
    return [memory.filled, *(memory.sinks or ())]


class TrainStep:
    """The micro-batches' forward and backward passes, and the update.

    Batch, seed, rate and memory stay in the same tensors, so a CUDA graph can replay it.
    Leaving a `with` block releases the graph, since NCCL cannot shut down while one exists.
    """

    def __init__(
        self,
        engine: Engine,
        task: Task,
        config: Config,
        group: Group,
        micro_batches: Sequence[range],  # this rank's lanes
        opening: Sequence[int] = (),  # the ids that a pretrained model expects before every text
    ) -> None:
        setup = engine.setup
        self._engine = engine
        self._task = task
        task.rank_of = engine.model.embedding.order.rank
        self._config = config
        self._group = group
        self._first_lane = micro_batches[0].start
        self.memories: dict[range, MemoryBuffer] = {}
        for lanes in micro_batches:
            empty = engine.model.empty_memory(len(lanes), config.train.mem_len)
            if empty.sinks and len(opening):  # a lane begins in the middle of a document
                sinks = empty.sinks.after(
                    torch.tensor([opening] * len(lanes)).to(empty.filled), None
                )
                empty = empty._replace(sinks=sinks)
            self.memories[lanes] = MemoryBuffer(empty.to(setup.device, empty.rows[0].dtype))
        self.tail_rows = (0,) * len(config.model.cutoffs)
        self._on_gpu = setup.device.type == "cuda"
        # Padding costs arithmetic, so a CPU pads only when asked for the GPU's path.
        self._pads_tails = self._on_gpu or setup.compile or setup.cuda_graphs
        self._must_try_compilation = setup.compile
        memory = [x for own in self.memories.values() for x in (own.rows, *own.tensors)]
        self._replay = Replay(lambda: self._run(1, updates=True), engine, group, memory)
        self._steps_in_flight: deque[torch.cuda.Event] = deque()
        self._batch: Batch = {}
        self._stopwatches = {lanes: Stopwatch(setup.device) for lanes in micro_batches}
        self._seed = torch.zeros(1, dtype=torch.int32, device=setup.device)
        self._lr: Tensor | float = (
            torch.zeros((), device=setup.device) if setup.cuda_graphs else 0.0
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release_graph()

    def check(self, batch: Batch) -> list[int]:
        """Refuses a batch of another shape than the first. Returns its most `tail_targets`."""
        setup = self._engine.setup
        lanes = sum(map(len, self.memories))
        if not self._batch:
            self._batch = {
                name: torch.empty(lanes, *x.shape[1:], dtype=x.dtype, device=setup.device)
                for name, x in batch.items()
            }
        found, expected = ({k: list(x.shape) for k, x in b.items()} for b in (batch, self._batch))
        if found != expected:
            raise UserError(f"The loader gave a batch of shapes {found}, and not {expected}.")
        counts = [self._task.tail_targets(self._part(batch, lanes)) for lanes in self.memories]
        return list(map(max, zip(*counts, strict=True)))

    def __call__(self, step: int, batch: Batch, tail_targets: Sequence[int]) -> StepResult:
        """Runs `step`, counted from 1. All ranks must give the same `tail_targets`."""
        self._load(step, batch)
        if self._pads_tails:
            self._grow_tails(tail_targets)
        if self._must_try_compilation:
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

    def mean_over_lanes(self, losses: Sequence[Losses]) -> dict[str, float]:
        """The means of a step's losses over all ranks' lanes. It waits for the device.

        There is no "loss" if the step had only prompts.
        """
        pairs = list(zip(self.memories, losses, strict=True))
        own = {
            name: [len(lanes) * each[name].item() for lanes, each in pairs] for name in losses[0]
        }
        by_rank = self._group.gather(own)
        lanes = self._config.train.batch_size
        means = {name: sum(sum(sums[name]) for sums in by_rank) / lanes for name in own}
        if weight := means.pop(MEAN_WEIGHT, 1):
            means["loss"] /= weight
        elif means["loss"] == 0:
            del means["loss"]
        return means

    def loss_again(self) -> float:
        """The loss on the latest batch, with the weights as they now are."""
        self.release_graph()

        def loss(lanes: range) -> Losses:  # with gradients on, or compiled layers would recompile
            own = self._engine.module(partial(self._losses, lanes))[0]
            return {name: value.detach() for name, value in own.items()}

        losses = [loss(lanes) for lanes in [*self._repeated(), *self.memories]]
        return self.mean_over_lanes(losses[-len(self.memories) :]).get("loss", 0.0)

    def forward_seconds(self) -> float:
        """The time of the latest forward passes. Below ZeRO 3, a slow rank delays only its own."""
        return sum(stopwatch.seconds() for stopwatch in self._stopwatches.values())

    def release_graph(self) -> None:
        """Frees the CUDA graph's memory. The next step captures another."""
        self._replay.release()

    def _load(self, step: int, batch: Batch) -> None:
        for name, tensor in batch.items():
            self._batch[name].copy_(tensor, non_blocking=True)
        self._seed.fill_(derive_seed("dropout", self._config.run.seed, step) % 2**31)
        lr = learning_rate(self._config.optim, step, self._config.train.steps)
        self._lr = self._lr.fill_(lr) if isinstance(self._lr, Tensor) else lr

    def _grow_tails(self, targets: Sequence[int]) -> None:
        most = self._engine.setup.micro_batch_size * self._config.train.tgt_len
        tail_rows = tuple(
            rows if needed <= rows else min(8 * math.ceil(TAIL_HEADROOM * needed / 8), most)
            for rows, needed in zip(self.tail_rows, targets, strict=True)
        )
        if tail_rows != self.tail_rows:
            self.release_graph()
            self.tail_rows = tail_rows

    def _run(self, steps_in_update: int, updates: bool) -> StepResult:
        final = next(reversed(self.memories))
        for lanes in self._repeated():
            self._engine.accumulate(partial(self._losses, lanes), weight=0.0, last=False)
        peers, replicas = self._engine.peers, self._engine.setup.replicas
        in_replica = range(self._engine.replica, self._config.train.batch_size, replicas)
        lanes_in_update = len(in_replica) * steps_in_update
        losses: list[Losses] = []
        for lanes, buffer in self.memories.items():
            weight = len(lanes) * peers.size / lanes_in_update
            last = updates and lanes == final
            own, memory = self._engine.accumulate(partial(self._losses, lanes), weight, last)
            buffer.update(memory)
            losses.append(own)
        return StepResult(losses, self._engine.step(self._lr) if updates else None)

    def _repeated(self) -> list[range]:
        """ZeRO 2 and 3 communicate in each pass, so a rank that has too few lanes repeats one."""
        return [next(iter(self.memories))] * (self._engine.setup.micro_batches - len(self.memories))

    def _part(self, batch: Batch, lanes: range) -> Batch:
        first = (lanes.start - self._first_lane) // lanes.step
        rows = slice(first, first + len(lanes))
        return {name: tensor[rows] for name, tensor in batch.items()}

    def _losses(self, lanes: range, model: TransformerXL) -> tuple[Losses, Memory]:
        config = self._config
        batch = self._part(self._batch, lanes)
        seeds = DropoutSeeds.of(self._seed, lanes, config.model.n_layer)
        tail_rows = self.tail_rows if self._pads_tails else None
        memory = self.memories[lanes].memory
        with self._stopwatches[lanes]:
            losses, memory = self._task.losses(
                model, batch, memory, seeds=seeds, tail_rows=tail_rows
            )
        PROGRESS.mark()
        learns_compression = config.compress.cmem_len and config.compress.is_learnt
        if missing := {"loss", "compression" if learns_compression else "loss"} - losses.keys():
            raise UserError(f"The task's losses lack {min(missing)!r}. See docs/extending.md.")
        if TARGET_WEIGHTS in batch and MEAN_WEIGHT not in losses:
            raise UserError("The task would train on prompts. Take its loss with self.mean_loss.")
        if config.optim.only_compressors:  # the same values with gradients of 0, as ZeRO needs some
            losses = {k: x if k == "compression" else x.detach() + 0 * x for k, x in losses.items()}
        return losses, memory

    def _try_compilation(self) -> None:
        """A pass that holds no collective, so that one rank's failure leaves none waiting."""
        self._must_try_compilation = False
        engine = self._engine
        failure = None
        assert engine.flat
        engine.flat.wait_for(list(engine.flat.flats))
        try:
            for lanes in {len(lanes): lanes for lanes in self.memories}.values():
                losses, _ = engine.module(partial(self._losses, lanes))
                total = reduce(torch.add, losses.values())
                torch.autograd.grad(total, list(engine.flat.flats))
        except Exception as error:
            failure = one_line(getattr(error, "inner_exception", error))  # as dynamo wraps it
        if failure := self._group.first(failure):
            log.warning(f"The layers failed to compile ({failure}). They run slower uncompiled.")
            engine.flat.set_compiled(False)

    def _limit_steps_in_flight(self) -> None:
        self._steps_in_flight.append(torch.cuda.current_stream().record_event())
        if len(self._steps_in_flight) > STEPS_AHEAD:
            self._steps_in_flight.popleft().synchronize()
