"""Subsets of the ranks, for collectives on the device."""

import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from txl_dist.cluster.rendezvous import own_subgroup


class Peers(NamedTuple):
    """Some of the job's ranks, this one among them. `rank` is its place among those."""

    process_group: Any  # None for all ranks
    rank: int
    size: int

    @classmethod
    def among(cls, partition: list[list[int]]) -> "Peers":
        """This rank's part of a partition of all ranks. Call it on all ranks."""
        own = own_subgroup(partition) if len(partition) > 1 else None
        return cls(own, dist.get_rank(own), dist.get_world_size(own))

    @classmethod
    def in_replica(cls, replicas: int) -> "Peers":
        """The consecutive ranks that train this rank's replica."""
        return cls.among(torch.arange(dist.get_world_size()).view(replicas, -1).tolist())

    @classmethod
    def across_replicas(cls, replicas: int) -> "Peers":
        """The ranks that hold the same shards as this one, one in each replica."""
        return cls.among(torch.arange(dist.get_world_size()).view(replicas, -1).T.tolist())

    def bandwidth(self, device: torch.device, elements: int, tries: int) -> float:
        """The GB/s that each rank sends in an all-reduce of fp32 elements, at best."""
        tensor = torch.zeros(elements, device=device)
        times = []
        for _ in range(1 + tries):  # the first also sets up the connections
            started = time.perf_counter()
            dist.all_reduce(tensor, group=self.process_group)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - started)
        return 2 * tensor.nbytes * (self.size - 1) / self.size / min(times[1:]) / 1e9
