"""The process group, and the collectives by which ranks share values and errors."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from txl_dist import console, files
from txl_dist.cluster.busy_cores import sharing_busy_cores
from txl_dist.cluster.heartbeat import Heartbeat
from txl_dist.cluster.rank_info import RankInfo, node_name
from txl_dist.cluster.rendezvous import (
    HOST_TIMEOUT,
    choose_device,
    share_cores,
    start_process_group,
)
from txl_dist.console import log
from txl_dist.errors import TxlError, UserError, explain_os_error

T = TypeVar("T")


class Group:
    """The job's ranks: by default this process alone, and from `join` all of them.

    Its collectives use gloo even on GPUs, so they never wait for a device.
    """

    def __init__(
        self, rank_info: RankInfo | None = None, device: torch.device | None = None
    ) -> None:
        rank_info = rank_info or RankInfo()
        self.rank = rank_info.rank
        self.world_size = rank_info.world_size
        self.device = device or choose_device(rank_info)
        self.local_world_size = 1
        self.names = [f"rank {self.rank} on {node_name()}"]  # of all ranks, once they have joined
        self._hosts: Any = None

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def ranks_by_node(self) -> list[list[int]]:
        nodes = [name.partition(" on ")[2] for name in self.names]
        return [[i for i, own in enumerate(nodes) if own == node] for node in dict.fromkeys(nodes)]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._hosts)
        return values

    def first(self, value: T | None) -> T | None:
        """The value of the first rank that has one, on every rank."""
        return next((found for found in self.gather(value) if found is not None), None)

    def fork(self) -> "Group":
        """The same ranks in a process group of their own, for the collectives of another thread."""
        forked = copy(self)
        if self.world_size > 1:
            forked._hosts = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
        return forked

    @contextmanager
    def largest(self, count: int) -> Iterator[list[int]]:
        """A block that fills in a list of integers. After it, each is the largest of any rank's.

        As in `sync_errors`, any rank's error in the block is raised on every rank.
        """
        values = [0] * count
        problem = None
        try:
            yield values
        except TxlError as error:
            problem = error
        except OSError as error:
            problem = explain_os_error(error)
        has_failed = problem is not None
        if self.world_size > 1:
            sent = torch.tensor([has_failed, *values], dtype=torch.long)
            dist.all_reduce(sent, dist.ReduceOp.MAX, self._hosts)
            has_failed, *values[:] = sent.tolist()
        if has_failed and (problem := self.first(problem)):
            raise problem

    def sync_errors(self) -> AbstractContextManager[object]:
        """A block in which any rank's error is raised on every rank, so that none is left waiting.

        A rank that fails skips the rest of the block, so the block must hold no collective.
        """
        return self.largest(0)

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        with self.sync_errors():
            result: Any = work() if self.is_rank0 else None
        return self.gather(result)[0]


@contextmanager
def join(
    rank_info: RankInfo,
    timeout_s: float = 300,
    problem: TxlError | None = None,
    exit_on_error: bool = False,
) -> Iterator[Group]:
    """Starts the process group. A `problem` that any rank brings is raised on all.

    With `exit_on_error`, rank 0 logs a `TxlError` before any rank can exit, because a launcher
    kills the rest as soon as one does.
    """
    group = Group(rank_info)
    store, group._hosts = start_process_group(rank_info, group.device, timedelta(seconds=timeout_s))
    if not group.is_rank0:
        console.mute()
    group.names = group.gather(group.names[0])
    heartbeat = Heartbeat(timeout_s, store, group.names)
    heartbeat.start()
    try:
        with group.sync_errors():
            if problem:
                raise problem
        _share_machines(group)
        with sharing_busy_cores() if group.device.type == "cpu" else nullcontext():
            yield group
    except TxlError as error:
        if exit_on_error and group.is_rank0:
            log.error(error)
        _shut_down(heartbeat)
        if exit_on_error:
            raise SystemExit(error.exit_status) from None
        raise
    except BaseException:
        if group.world_size == 1:  # with more, the others may be waiting in a collective
            _shut_down(heartbeat)
        raise
    _shut_down(heartbeat)


def _shut_down(heartbeat: Heartbeat) -> None:
    heartbeat.finish()
    dist.destroy_process_group()


def _share_machines(group: Group) -> None:
    host = socket.gethostname()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    on_gpu = group.device.type == "cuda"
    gpu = str(torch.cuda.get_device_properties(group.device).uuid) if on_gpu else None
    places = group.gather((host, cores, gpu))
    with group.sync_errors():
        _refuse_unused_gpus(group.device)
    gpus = [(name, uuid) for name, _, uuid in places if uuid]
    if len(set(gpus)) < len(gpus):
        raise UserError(f"{len(gpus)} ranks share {len(set(gpus))} GPUs. Start one rank per GPU.")
    if 0 < len(gpus) < group.world_size:
        without = next(
            name for name, place in zip(group.names, places, strict=True) if not place[2]
        )
        raise UserError(
            f"Only {len(gpus)} of the {group.world_size} ranks see a GPU, and {without} does not."
        )
    group.local_world_size = sum(place[0] == host for place in places)
    share_cores(sum(place[:2] == (host, cores) for place in places))
    if group.world_size > 1 and "TRITON_HOME" not in os.environ:
        # Nodes that compile into one cache on a network file system corrupt each other's files.
        os.environ.setdefault("TRITON_CACHE_DIR", str(files.cache_folder() / "triton" / host))


def _refuse_unused_gpus(device: torch.device) -> None:
    """Refuses GPUs that torch cannot use. With an old driver it only warns, and they would idle."""
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    holds_gpus = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    if device.type == "cpu" and holds_gpus and not hidden_on_purpose:
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise UserError(
            f"Slurm gave this job GPUs on {node_name()}, but torch ({build}) cannot use "
            "them. Install a build that suits the driver, or ask for --gres=none. "
            "An empty CUDA_VISIBLE_DEVICES uses the CPU on purpose."
        )


def capacity_of(device: torch.device, local_world_size: int) -> float:
    """A rank's total memory. Free memory would vary, and a restart must make the same choice."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / local_world_size
