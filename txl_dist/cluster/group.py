"""The job's ranks, and the few ways in which they agree with each other."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from txl_dist import console, files
from txl_dist.cluster.heartbeat import Heartbeat
from txl_dist.cluster.identity import Identity
from txl_dist.cluster.rendezvous import choose_device, share_cores, start_process_group
from txl_dist.errors import TxlError, UserError, explain_os_error

T = TypeVar("T")


@dataclass
class Wishes:
    """What any one rank asks for, all do."""

    stop: bool = False


class Vote:
    """Finds the largest of each rank's `values`, in the background. `Group.vote` makes one."""

    def __init__(self, group: "Group", count: int) -> None:
        self.values = [0] * count
        self._group = group

    def start(self, problem: TxlError | None) -> None:
        self._problem = problem
        self._sent = torch.tensor([problem is not None, *self.values], dtype=torch.long)
        self._work = None
        if self._group.size > 1:
            hosts = self._group._hosts
            self._work = dist.all_reduce(self._sent, dist.ReduceOp.MAX, hosts, async_op=True)

    def largest(self) -> list[int]:
        """Waits for the result, and raises any rank's error."""
        if self._work is not None:
            self._work.wait()
        failed, *values = self._sent.tolist()
        if failed:
            raise next(error for error in self._group.gather(self._problem) if error is not None)
        return values


class Group:
    """As constructed, this process alone. `join` gives the real one.

    It speaks over gloo even on GPUs, so agreeing never waits for a device.
    """

    def __init__(
        self, identity: Identity | None = None, device: torch.device | None = None
    ) -> None:
        identity = identity or Identity()
        self.rank, self.size = identity.rank, identity.size
        self.device = device or choose_device(identity)
        self.ranks_on_host = 1
        self._hosts: Any = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._hosts)
        return values

    def first(self, value: T | None) -> T | None:
        """The value of the first rank that has one, on every rank."""
        return next((found for found in self.gather(value) if found is not None), None)

    @contextmanager
    def vote(self, count: int) -> Iterator[Vote]:
        """A block that fills in a vote's values. An error in it waits for `Vote.largest`."""
        vote, problem = Vote(self, count), None
        try:
            yield vote
        except TxlError as error:
            problem = error
        except OSError as error:
            problem = explain_os_error(error)
        vote.start(problem)

    @contextmanager
    def together(self) -> Iterator[Wishes]:
        """A block in which any rank's error becomes every rank's, so that none is left waiting.

        A rank that fails skips the rest of the block, so the block must hold no collective.
        """
        wishes = Wishes()
        with self.vote(1) as vote:
            yield wishes
            vote.values[0] = wishes.stop
        wishes.stop = bool(vote.largest()[0])

    def on_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        with self.together():
            result: Any = work() if self.is_leader else None
        return self.gather(result)[0]


@contextmanager
def join(
    identity: Identity, timeout_s: float = 300, problem: TxlError | None = None
) -> Iterator[Group]:
    """Meets the other ranks. A `problem` that any of them brings is raised on all.

    When a `TxlError` leaves the block, rank 0 reports it before any rank can exit: a launcher
    kills the rest as soon as one does.
    """
    group, timeout = Group(identity), timedelta(seconds=timeout_s)
    group._hosts = start_process_group(identity, group.device, timeout)
    if not group.is_leader:
        console.mute()
    heartbeat = None
    if group.size > 1:
        heartbeat = Heartbeat(timeout)
        heartbeat.start()
    try:
        with group.together():
            if problem:
                raise problem
        _share_machines(group)
        yield group
    except TxlError as error:
        console.say(f"error: {error}")
        _leave(heartbeat)
        raise SystemExit(error.exit_status) from None
    _leave(heartbeat)


def _leave(heartbeat: Heartbeat | None) -> None:
    if heartbeat:
        heartbeat.finish()
    dist.destroy_process_group()


def _share_machines(group: Group) -> None:
    host = socket.gethostname()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    on_gpu = group.device.type == "cuda"
    gpu = str(torch.cuda.get_device_properties(group.device).uuid) if on_gpu else None
    places = group.gather((host, cores, gpu))
    with group.together():
        _refuse_unused_gpus(group.device)
    gpus = [(name, uuid) for name, _, uuid in places if uuid]
    if len(set(gpus)) < len(gpus):
        raise UserError(f"{len(gpus)} ranks share {len(set(gpus))} GPUs. Start one rank per GPU.")
    if 0 < len(gpus) < group.size:
        raise UserError(f"Only {len(gpus)} of the {group.size} ranks see a GPU. Check each node.")
    group.ranks_on_host = sum(place[0] == host for place in places)
    share_cores(sum(place[:2] == (host, cores) for place in places))
    if group.size > 1 and "TRITON_HOME" not in os.environ:
        # Nodes that compile into one cache on a network file system spoil each other's files.
        os.environ.setdefault("TRITON_CACHE_DIR", str(files.cache_folder() / "triton" / host))


def _refuse_unused_gpus(device: torch.device) -> None:
    """With a driver too old for it torch only warns, and the job would hold its GPUs idle."""
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if device.type == "cpu" and os.environ.get("SLURM_STEP_GPUS") and not hidden_on_purpose:
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise UserError(
            f"Slurm gave this job GPUs on {socket.gethostname()}, but torch ({build}) cannot use "
            "them. Install a build that suits the driver, or ask for --gres=none."
        )
