"""Training on FairScale: its sharded optimizer, and for stage 2 its sharded gradients too."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor, nn

from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.errors import UserError
from txl_dist.model import Memory, TransformerXL
from txl_dist.train.engines.base import Engine, EngineSetup, Losses, MicroBatch, adam_for
from txl_dist.train.engines.guard import total_norm


class FairScaleEngine(Engine):
    """Each parameter belongs, whole, to one rank's optimizer."""

    def __init__(self, model: TransformerXL, setup: EngineSetup) -> None:
        super().__init__(model.to(setup.device), setup, autocast=True)
        if len(self.parameters) < dist.get_world_size():
            raise UserError(
                f"FairScale cannot share {len(self.parameters)} tensors among "
                f"{dist.get_world_size()} ranks. Use engine.name=deepspeed."
            )
        kind, settings = adam_for(setup.optim)
        self._sharded = OSS(list(model.parameters()), optim=kind, **settings)
        self._wrapped: Any
        if setup.engine.zero_stage == 2:
            self._wrapped = ShardedDataParallel(
                self.objective, self._sharded, auto_refresh_trainable=False
            )
        else:
            self._wrapped = nn.parallel.DistributedDataParallel(self.objective)
        self.adam = self._sharded.optim
        self._owner = {
            parameter: rank
            for rank, groups in enumerate(self._sharded.partition_parameters())
            for parameter in groups[0]["params"]
        }
        self._prime()

    def _forward_and_backward(
        self, batch: MicroBatch, memory: Memory, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        with nullcontext() if last else self._wrapped.no_sync():
            losses, memory = self._wrapped(batch, memory)
            (torch.stack([*losses.values()]).sum() * (weight * self.guard.loss_scale)).backward()
        return losses, memory

    def _step(self) -> Tensor:
        squared = total_norm([p.grad for p in self.adam.param_groups[0]["params"]]).square()
        dist.all_reduce(squared)
        norm = self.guard.prepare(self.adam, squared.sqrt())
        self._sharded.param_groups[0]["lr"] = self.adam.param_groups[0]["lr"]
        self._sharded.step()
        # Not the optimizer's zero_grad, which would cut the gradients loose from their buckets.
        self._wrapped.zero_grad()
        return norm

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if kind == WEIGHTS:
            return parameter
        owner = self._owner[parameter]
        mine = owner == dist.get_rank()
        moment = super()._gather(parameter, kind) if mine else torch.empty_like(parameter)
        dist.broadcast(moment, owner)
        return moment
