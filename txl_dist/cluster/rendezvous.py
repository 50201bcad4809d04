"""Starts torch's process group on the right device, interface and number of threads."""

import ipaddress
import os
import secrets
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from txl_dist.cluster.rank_info import RankInfo
from txl_dist.console import log
from txl_dist.errors import RunError, one_line

# Ranks may wait long for one that validates or writes. Noticing a death is the heartbeat's job.
HOST_TIMEOUT = timedelta(days=7)

_stores: dict[RankInfo, dist.Store] = {}
_group_options: dict[str, Any] = {}  # of the default group, which torch does not pass on


def choose_device(rank_info: RankInfo) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each task only its own GPU. Ranks that share one are refused after joining.
    device = torch.device("cuda", rank_info.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def start_process_group(
    rank_info: RankInfo, device: torch.device, timeout: timedelta
) -> tuple[dist.Store, Any]:
    """Starts the default group. Returns its store and, with several ranks, a group for the host."""
    # If a peer fails halfway through connecting, gloo would wait as long as for a collective.
    deadline = threading.Timer(2 * timeout.total_seconds(), _give_up, [rank_info])
    deadline.daemon = True
    deadline.start()
    try:
        if interface := _interface_towards(rank_info.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = _store(rank_info, timeout)
        store = dist.PrefixStore(_meet(store, rank_info, timeout), store)
        _group_options["timeout"] = timeout if device.type == "cuda" else None
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            **_group_options,
        )
        if rank_info.world_size == 1:
            return store, None
        return store, dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    except (OSError, RuntimeError) as error:
        raise RunError(_connection_error(rank_info, one_line(error))) from None
    finally:
        deadline.cancel()


def own_subgroup(partition: list[list[int]]) -> Any:
    """Makes a process group of each list of ranks, and returns this rank's, if it is in one."""
    return dist.new_subgroups_by_enumeration(partition, **_group_options)[0]


def _meet(store: dist.Store, rank_info: RankInfo, timeout: timedelta) -> str:
    """Waits for all ranks, and returns a key prefix that no earlier start has used.

    torchrun keeps its store, with the dead ranks' addresses, from one restart to the next.
    Its count of restarts would not do as a prefix, since that can differ between nodes.
    """
    own = secrets.token_hex(8)
    if rank_info.rank:
        store.set(f"hello/{rank_info.rank}", own)
        prefix = store.get(f"reply/{own}").decode()
        store.set(f"{prefix}/met/{rank_info.rank}", "")
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    missing = list(range(1, rank_info.world_size))
    while missing := [rank for rank in missing if not store.check([f"{own}/met/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank(s) {', '.join(map(str, missing))} never arrived")
        for rank in missing:
            if store.check([f"hello/{rank}"]):
                store.set(f"reply/{store.get(f'hello/{rank}').decode()}", own)
        time.sleep(0.005)
    return own


def _connection_error(rank_info: RankInfo, reason: str) -> str:
    return (
        f"Rank {rank_info.rank} could not connect to {rank_info.address}:{rank_info.port} "
        f"({reason}). Check that all ranks started and can reach that address, that no other job "
        "uses the port, and that GLOO_SOCKET_IFNAME is right."
    )


def _give_up(rank_info: RankInfo) -> None:
    log.error(_connection_error(rank_info, "it timed out"))
    os._exit(1)


def share_cores(ranks_on_these_cores: int) -> None:
    """Divides the cores among the ranks, unless the launcher has set OMP_NUM_THREADS."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // ranks_on_these_cores, 1))


def _store(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    """The process's one store: a second run in it could not listen on the same port again."""
    if rank_info not in _stores:
        _stores[rank_info] = _new_store(rank_info, timeout)
    return _stores[rank_info]


def _new_store(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    if rank_info.world_size == 1:
        return dist.HashStore()
    address = rank_info.address
    port = rank_info.port
    size = rank_info.world_size
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun hosts it
        return dist.PrefixStore("txl", dist.TCPStore(address, port, size, False, timeout))
    listener = None
    if rank_info.rank == 0 and _is_loopback(address):  # torch would listen on every interface
        listener = socket.create_server((address, port)).detach()
    return dist.TCPStore(
        address, port, size, rank_info.rank == 0, timeout,
        wait_for_workers=False, master_listen_fd=listener,
    )  # fmt: skip


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _interface_towards(address: str) -> str | None:
    """The network interface for gloo. The host's name may resolve to one that no peer reaches."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # sends nothing; it only picks the route
            own = probe.getsockname()[0]
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    if _is_loopback(own) and not _is_loopback(address):
        # Debian lists a host's own name as 127.0.1.1, though other nodes reach it by that name.
        return _default_interface()
    return next((name for name, found in interfaces if own in [a.address for a in found]), None)


def _default_interface() -> str | None:
    routes = Path("/proc/net/route")
    rows = [line.split() for line in routes.read_text().splitlines()] if routes.exists() else []
    return next((row[0] for row in rows if row[1] == "00000000"), None)
