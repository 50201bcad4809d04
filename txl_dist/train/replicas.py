"""Replicas: copies of the model that train apart, and exchange their changes now and then.

This is DiLoCo (Douillard et al. 2023), with the exchange behind the following steps. Each replica
trains on every R-th lane, with ZeRO among its own ranks. In every `sync_every` steps:

    send      change = own weights - synchronised weights; start to average it over the replicas
    ...       `sync_delay` more steps
    receive   the synchronised weights take a step of Nesterov momentum along the mean change
              own weights += that step - change, which keeps the progress made since sending

A change travels in bf16. What rounding leaves out stays in the own weights, and goes with the next.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from txl_dist.checkpoint.format import CHANGE, LOCAL, OUTER, WEIGHTS, SavedModel
from txl_dist.cluster.peers import Peers
from txl_dist.config import OptimConfig, TrainConfig
from txl_dist.errors import TxlError
from txl_dist.train.engines.base import Engine


class Replicas:
    """One rank's part in the exchange. Each of its lists has a tensor for each of its shards."""

    def __init__(self, engine: Engine, train: TrainConfig, optim: OptimConfig) -> None:
        self._engine = engine
        self._train = train
        self._optim = optim
        self._counterparts = Peers.across_replicas(engine.setup.replicas)
        self._synchronised = [shard.clone() for shard in engine.own_shards()]
        for shard in self._synchronised:  # another processor may draw slightly other first weights
            dist.broadcast(shard, group=self._counterparts.process_group, group_src=0)
        self._momentum = list(map(torch.zeros_like, self._synchronised))
        self._change: list[Tensor] = []  # while an exchange is under way
        self._sums: list[tuple[Tensor, Any]] = []
        self.receives_at: int | None = None  # the step after which that exchange ends

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The process group cannot shut down during an exchange. After a crash it does not."""
        if error is None or isinstance(error, TxlError):
            self._wait()

    def after_step(self, step: int) -> None:
        is_last = step == self._train.steps
        if self.receives_at and (step >= self.receives_at or is_last):
            self._receive(self._optim.outer_lr, self._optim.outer_momentum)
        if is_last:  # the plain mean, since no later step could correct an overshoot
            self._send(step)
            self._receive(lr=1.0, momentum=0.0)
        elif step % self._train.sync_every == 0 and not self.receives_at:
            self._send(step + self._train.delay)
            if not self._train.delay:
                self._receive(self._optim.outer_lr, self._optim.outer_momentum)

    def synchronised_weights(self) -> Mapping[str, Tensor]:
        return self._engine.by_name(self._synchronised)

    def shared_state(self) -> dict[str, Mapping[str, Tensor]]:
        """By kind of checkpoint tensor, what is the same in every replica."""
        return {WEIGHTS: self.synchronised_weights(), OUTER: self._engine.by_name(self._momentum)}

    def own_state(self) -> dict[str, Mapping[str, Tensor]]:
        """The same for this replica alone."""
        state = {LOCAL: self._engine.full_state(WEIGHTS)}
        return state | ({CHANGE: self._engine.by_name(self._change)} if self._change else {})

    def load(self, saved: SavedModel) -> None:
        """The engine must have `saved.weights_to_resume`. A new count starts from those."""
        if outer := saved.tensors(OUTER):
            self._momentum = self._engine.shards_of(outer)
        if saved.replicas == self._counterparts.size:
            self._synchronised = self._engine.shards_of(saved.tensors(WEIGHTS))
            self.receives_at = saved.training["replicas"]["receives_at"]
            if self.receives_at:
                change = self._engine.shards_of(saved.of_replica(CHANGE, self._counterparts.rank))
                self._change = [shard.bfloat16() for shard in change]

    def send_again(self) -> None:
        """Repeats the exchange that was under way in the checkpoint. Call it on all ranks."""
        self._start_sums(self._change)
        self._wait()

    def _send(self, receives_at: int) -> None:
        self.receives_at = receives_at
        pairs = zip(self._engine.own_shards(), self._synchronised, strict=True)
        self._start_sums([(own - synchronised).bfloat16() for own, synchronised in pairs])

    def _start_sums(self, change: list[Tensor]) -> None:
        self._change = change
        group = self._counterparts.process_group
        totals = [shard.clone() for shard in change]
        self._sums = [(own, dist.all_reduce(own, group=group, async_op=True)) for own in totals]

    def _wait(self) -> None:
        for _, work in self._sums:
            work.wait()

    def _receive(self, lr: float, momentum: float) -> None:
        self._wait()
        shards = (self._engine.own_shards(), self._synchronised, self._momentum, self._change)
        for own, synchronised, velocity, change, (total, _) in zip(
            *shards, self._sums, strict=True
        ):
            mean = total.float() / self._counterparts.size
            velocity.mul_(momentum).add_(mean)
            outer_step = mean.add_(velocity, alpha=momentum).mul_(lr)
            synchronised.add_(outer_step)
            own.add_(outer_step).sub_(change)
        self._engine.own_shards_changed()
        self._change, self._sums, self.receives_at = [], [], None
