"""A training step replayed from a CUDA graph, once a replay has matched the plain step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from txl_dist.cluster.group import Group
from txl_dist.console import log
from txl_dist.errors import one_line
from txl_dist.model.cuda_graph import CudaGraph
from txl_dist.train.engines.base import Engine
from txl_dist.train.task import Losses

# Atomic additions make two runs of a step differ a little, and Adam's first step magnifies that
# where a gradient is near zero. A graph that misses some work is off by the whole change.
RESULT_TOLERANCE = 1e-2  # relative, for the losses and the norm
STATE_TOLERANCE = 0.25  # as a share of what the step changes in a tensor


class StepResult(NamedTuple):
    """A step's losses and norm. They are on the device, and valid until the next step."""

    losses: list[Losses]  # of each micro-batch
    norm: Tensor | None  # of the gradient, if the step updates

    def numbers(self) -> Tensor:
        assert self.norm is not None
        return torch.stack([self.norm, *(loss for own in self.losses for loss in own.values())])


class Replay:
    """A step that is replayed from a graph where it can be. All ranks must call it together."""

    def __init__(
        self,
        step: Callable[[], StepResult],
        engine: Engine,
        group: Group,
        other_state: Sequence[Tensor],  # what the step changes outside the engine
    ) -> None:
        self._step = step
        self._engine = engine
        self._group = group
        self._other_state = other_state
        self._graph: CudaGraph[StepResult] | None = None
        self._probe = torch.zeros(1, device=engine.setup.device)
        self._checked = False
        self._failed = False

    def __call__(self) -> StepResult:
        if self._graph is None:
            return self._step() if self._failed else self._step_and_capture()
        result = self._graph.replay()
        if self._engine.peers.size > 1:
            # NCCL's watchdog does not see captured collectives. If they hang, this one times out.
            dist.all_reduce(self._probe, group=self._engine.peers.process_group)
        return result

    def release(self) -> None:
        if self._graph is not None:
            self._graph.release()
            self._graph = None

    def _step_and_capture(self) -> StepResult:
        before = [] if self._checked else self._snapshot()
        self._graph = CudaGraph(self._step_or_discard)
        result = self._graph.warm_up()
        # Each replica has a norm of its own, and all ranks must take the same path.
        if not self._checked and not all(self._group.gather(bool(result.numbers()[0].isfinite()))):
            self.release()  # a skipped update would leave the optimizer unchecked
            return result
        failure = self._group.first(self._capture())
        if not (failure or self._checked):
            failure = self._group.first(self._compare(before, result))
            self._checked = True
        if failure:
            log.warning(
                f"Steps run slower without a CUDA graph, which {failure}. "
                "engine.cuda_graphs=false skips the attempt, and any memory that it still holds."
            )
            self._failed = True
            self.release()
        return result

    def _step_or_discard(self) -> StepResult:
        try:
            return self._step()
        except Exception:
            # Still inside the capture, which ends cleanly only once its collectives are joined.
            self._engine.discard_gradients()
            raise

    def _capture(self) -> str | None:
        assert self._graph
        try:
            self._graph.capture()
        except Exception as error:
            return f"could not be captured ({one_line(error)})"
        return None

    def _compare(self, before: list[Tensor], plain: StepResult) -> str | None:
        """Takes the same step again by replay, and then restores the plain step's outcome."""
        assert self._graph
        after = self._snapshot()
        self._restore(before)
        numbers = self._graph.replay().numbers()
        agrees = torch.allclose(numbers, plain.numbers(), rtol=RESULT_TOLERANCE)
        for replayed, old, new in zip(self._state(), before, after, strict=True):
            error = (replayed.cpu().float() - new).norm()
            agrees &= bool(error <= STATE_TOLERANCE * (new.float() - old).norm())
        self._restore(after)
        return None if agrees else "did not give the plain step's result"

    def _state(self) -> list[Tensor]:
        return [tensor.detach() for tensor in (*self._engine.local_state(), *self._other_state)]

    def _snapshot(self) -> list[Tensor]:
        """A copy of the state in host memory, since the step may need all of the GPU's."""
        return [tensor.to("cpu", copy=True) for tensor in self._state()]

    def _restore(self, snapshot: list[Tensor]) -> None:
        for tensor, value in zip(self._state(), snapshot, strict=True):
            tensor.copy_(value)
