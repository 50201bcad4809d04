"""Reduce-scatter of flat gradients during the backward pass.

DeepSpeed's ZeRO 1 and 2 all-reduce each bucket, which sends twice the bytes, or else reduce each
rank's slice on its own, which takes a call for every rank.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from deepspeed import comm
from torch import Tensor

from txl_dist.cluster.peers import Peers


class _InFlight(NamedTuple):
    work: Any
    number: int  # of the flat tensor
    parts: Tensor  # whose sum is this rank's shard
    gradient: Tensor  # must live until the collective has read it


class GradientReducer:
    """Sums each flat tensor's gradient over the ranks, and keeps this rank's shard in fp32."""

    def __init__(
        self,
        flats: Sequence[Tensor],
        peers: Peers,
        reduce_dtype: torch.dtype,
        accumulate_dtype: torch.dtype,
        overlap: bool,
    ) -> None:
        self.enabled = True  # otherwise whole gradients accumulate on this rank
        self._reduce_dtype = reduce_dtype
        self._accumulate_dtype = accumulate_dtype
        self._overlap = overlap
        self._peers = peers
        self._accumulated: dict[int, Tensor] = {}
        self._shards: dict[int, Tensor] = {}
        self._in_flight: _InFlight | None = None
        for number, flat in enumerate(flats):
            flat.register_post_accumulate_grad_hook(partial(self._on_gradient, number))

    def take_shards(self) -> list[Tensor]:
        """The sums since the last call, in the order of the flat tensors."""
        self._wait()
        return [self._shards.pop(number) for number in range(len(self._shards))]

    def discard(self) -> None:
        with suppress(RuntimeError):  # the error that cut the step short is the one to report
            self._wait()
        self._in_flight = None
        self._accumulated.clear()
        self._shards.clear()

    def _on_gradient(self, number: int, flat: Tensor) -> None:
        gradient = flat.grad
        flat.grad = None
        assert gradient is not None
        if number in self._accumulated:
            gradient = self._accumulated.pop(number).add_(gradient)
        if not self.enabled:
            self._accumulated[number] = gradient.to(self._accumulate_dtype)
        elif self._peers.size == 1:
            self._add_shard(number, gradient)
        else:
            self._start(number, gradient.to(self._reduce_dtype))

    def _start(self, number: int, gradient: Tensor) -> None:
        size, group = self._peers.size, self._peers.process_group
        if gradient.is_cpu:  # gloo's reduce-scatter is an all-reduce, which sends twice the bytes
            parts = torch.empty_like(gradient).view(size, -1)
            work = comm.all_to_all_single(parts.view(-1), gradient, group=group, async_op=True)
        else:
            parts = gradient.new_empty(1, len(gradient) // size)
            work = comm.reduce_scatter_tensor(parts[0], gradient, group=group, async_op=True)
        self._wait()  # for the one before, so that at most two whole gradients are alive
        self._in_flight = _InFlight(work, number, parts, gradient)
        if not self._overlap:
            self._wait()

    def _wait(self) -> None:
        """On a GPU it is the stream that waits, not the host."""
        if self._in_flight is not None:
            self._in_flight.work.wait()
            self._add_shard(self._in_flight.number, reduce(torch.add, self._in_flight.parts))
            self._in_flight = None

    def _add_shard(self, number: int, shard: Tensor) -> None:
        earlier = self._shards.get(number)
        self._shards[number] = shard.float() if earlier is None else earlier.add_(shard)
