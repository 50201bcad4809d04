"""Checks of each rank's device, of the network, and of the folder that the ranks share."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from txl_dist import files
from txl_dist.check.findings import Finding
from txl_dist.checkpoint.run_lock import try_lock
from txl_dist.cluster.group import Group
from txl_dist.cluster.peers import Peers
from txl_dist.cluster.rendezvous import own_subgroup
from txl_dist.errors import TxlError, UserError
from txl_dist.model.ops import DTYPES

TIMED_CALLS = 5
FILE_BYTES = 1 << 24


def check_device(device: torch.device, precision: str) -> Finding:
    """A product of small whole numbers, which every precision must get exactly. In TFLOP/s."""
    on_gpu = device.type == "cuda"
    side = 4096 if on_gpu else 512
    generator = torch.Generator().manual_seed(0)
    left = torch.randint(-8, 9, (side, side), generator=generator).float()
    order = torch.randperm(side, generator=generator)
    right = torch.eye(side)[:, order] + 2 * torch.eye(side)
    a, b = (matrix.to(device, DTYPES[precision]) for matrix in (left, right))
    wrong = int(((a @ b).float().cpu() != left[:, order] + 2 * left).sum())
    return Finding(
        f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, {precision}",
        f"{wrong:,} elements of a matrix product are wrong." if wrong else None,
        2 * side**3 / _seconds(lambda: a @ b, device) / 1e12,
    )


def check_collectives(group: Group) -> Finding:
    """An all-gather, which shows whose data arrives wrong, and an all-reduce. In GB/s sent."""
    size = group.world_size
    if size == 1:
        return Finding("skipped, since there is only one rank")
    pattern = torch.arange(1 << 16, device=group.device).remainder(251).float()
    received = [torch.empty_like(pattern) for _ in range(size)]
    dist.all_gather(received, pattern + group.rank)
    senders = [rank for rank, got in enumerate(received) if not got.equal(pattern + rank)]
    # If most ranks got a sender's data wrong, it is at fault. Otherwise the receivers are.
    complaints = group.gather(senders)
    bad_senders = {rank for rank in range(size) if 2 * sum(rank in c for c in complaints) > size}
    total = pattern + group.rank
    dist.all_reduce(total)

    problem = None
    if group.rank in bad_senders:
        problem = "what it sends arrives wrong."
    elif others := sorted(set(senders) - bad_senders):
        problem = f"it received wrong data from {group.names[others[0]]}."
    elif not bad_senders and not total.equal(size * pattern + size * (size - 1) // 2):
        problem = "its all-reduce gave a wrong sum."
    speed = _bandwidth(group.device, Peers.in_replica(1))
    return Finding(f"{dist.get_backend()}, all-reduce on {size} ranks", problem, speed)


def check_within_nodes(group: Group) -> Finding:
    """An all-reduce among each node's ranks, without the network. In GB/s sent."""
    peers = Peers.among(group.ranks_by_node)
    if peers.size == 1:
        return Finding("skipped, since each node has only one rank")
    return Finding("all-reduce on each node", None, _bandwidth(group.device, peers))


def check_links(group: Group) -> Finding:
    """Each rank's better speed with two partners, so a slow node does not make others look so."""
    if group.world_size < 3:
        return Finding("skipped, since finding a slow link takes at least 3 ranks")
    # Neighbours in this order are on different nodes, if there are several.
    per_node = max(group.gather(group.local_world_size))
    ring = sorted(range(group.world_size), key=lambda rank: rank % per_node)
    pairs = [[ring[i - 1], ring[i]] for i in range(len(ring))]
    speeds = []
    for apart in (pairs[1::2], pairs[2::2], pairs[:1]):  # in each, a rank has at most one partner
        if (own := own_subgroup(apart)) is not None:
            speeds.append(_bandwidth(group.device, Peers(own, dist.get_rank(own), 2)))
        group.gather(None)
    return Finding("all-reduce in pairs", None, max(speeds))


@contextmanager
def scratch_folder(run_folder: Path, group: Group) -> Iterator[Path]:
    """A temporary folder on the run folder's file system, made by rank 0."""

    def make() -> Path:
        existing = next(path for path in (run_folder, *run_folder.parents) if path.exists())
        try:
            return Path(tempfile.mkdtemp(prefix=".txl-check-", dir=existing))
        except OSError as error:
            raise UserError(f"run.dir cannot be made in {existing}: {error.strerror}.") from None

    folder = group.run_on_rank0(make)
    try:
        yield folder
    finally:
        if group.is_rank0:
            shutil.rmtree(folder, ignore_errors=True)


def check_folder(folder: Path, group: Group, needed_bytes: float) -> Finding:
    """Each rank writes a file, and reads its neighbour's. In GB/s written."""
    problem = None
    digest = None
    started = time.perf_counter()
    try:
        path = folder / f"rank-{group.rank}"
        path.write_bytes(secrets.token_bytes(1024) * (FILE_BYTES // 1024))
        digest = files.file_digest(path)
    except OSError as error:
        problem = (
            f"it cannot write in rank 0's {folder} ({error.strerror}). All must share run.dir."
        )
    speed = FILE_BYTES / (time.perf_counter() - started) / 1e9
    neighbour = (group.rank + group.local_world_size) % group.world_size
    expected = group.gather(digest)[neighbour]
    if problem:
        return Finding(problem=problem)
    if expected:
        try:
            files.verify(folder / f"rank-{neighbour}", expected)
        except (TxlError, OSError) as error:
            return Finding(problem=f"it cannot read what {group.names[neighbour]} wrote. {error}")
    free = shutil.disk_usage(folder).free
    if group.is_rank0 and free < needed_bytes:
        problem = (
            f"{free / 2**30:.3g} GiB are free, and checkpoints need {needed_bytes / 2**30:.3g}."
        )
    return Finding(f"{free / 2**30:,.0f} GiB free" * group.is_rank0, problem, speed)


def check_lock(folder: Path, group: Group) -> Finding:
    """Whether the file system's locks reach all nodes. A run does without, but starts slower."""

    def gets_lock() -> bool | None:
        try:
            descriptors.append(os.open(folder / "lock", os.O_RDWR | os.O_CREAT))
            try_lock(descriptors[0])
        except OSError as error:
            return False if isinstance(error, BlockingIOError | PermissionError) else None
        return True

    descriptors: list[int] = []
    holds = group.run_on_rank0(gets_lock)
    unaware = group.first(None if group.is_rank0 or gets_lock() is False else group.rank)
    for descriptor in descriptors:
        os.close(descriptor)
    if holds and unaware is None:
        return Finding("a lock taken by rank 0 is seen by all ranks")
    return Finding(
        f"{group.names[unaware or 0]} does not see locks, so runs use a timestamp instead"
    )


def _bandwidth(device: torch.device, peers: Peers) -> float:
    return peers.bandwidth(device, 1 << (26 if device.type == "cuda" else 21), TIMED_CALLS)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of a few calls."""
    times = []
    for _ in range(1 + TIMED_CALLS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])
