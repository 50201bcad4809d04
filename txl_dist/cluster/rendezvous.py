"""Starts torch's process group on the right device, interface and number of threads."""

import ipaddress
import os
import socket
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from txl_dist import console
from txl_dist.cluster.identity import Identity
from txl_dist.errors import RunError, one_line

# Ranks may wait long for one that validates or writes. Noticing a death is the heartbeat's job.
PATIENCE = timedelta(days=7)


def choose_device(identity: Identity) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each task only its own GPU. Ranks that share one are refused after joining.
    device = torch.device("cuda", identity.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def start_process_group(identity: Identity, device: torch.device, timeout: timedelta) -> Any:
    """Returns a second group for host memory, if there are other ranks."""
    # If a peer fails halfway through connecting, gloo would wait as long as for a collective.
    deadline = threading.Timer(2 * timeout.total_seconds(), _give_up, [identity])
    deadline.daemon = True
    deadline.start()
    try:
        if interface := _interface_towards(identity.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=_store(identity, timeout),
            rank=identity.rank,
            world_size=identity.size,
        )
        return dist.new_group(backend="gloo", timeout=PATIENCE) if identity.size > 1 else None
    except (OSError, RuntimeError) as error:
        raise RunError(_could_not_meet(identity, one_line(error))) from None
    finally:
        deadline.cancel()


def _could_not_meet(identity: Identity, reason: str) -> str:
    return (
        f"Rank {identity.rank} could not meet the others at {identity.address}:{identity.port} "
        f"({reason}). Check that all ranks started and can reach that address, that no other job "
        "uses the port, and that GLOO_SOCKET_IFNAME is right."
    )


def _give_up(identity: Identity) -> None:
    console.say(f"error: {_could_not_meet(identity, 'it timed out')}", even_if_muted=True)
    os._exit(1)


def share_cores(ranks_on_these_cores: int) -> None:
    """Launchers that leave OMP_NUM_THREADS unset would have every rank take every core."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // ranks_on_these_cores, 1))


def _store(identity: Identity, timeout: timedelta) -> dist.Store:
    if identity.size == 1:
        return dist.HashStore()
    address, port, size = identity.address, identity.port, identity.size
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun hosts it
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(
            f"txl/{attempt}", dist.TCPStore(address, port, size, False, timeout)
        )
    listener = None
    if identity.rank == 0 and _is_loopback(address):  # torch would listen on every interface
        listener = socket.create_server((address, port)).detach()
    return dist.TCPStore(
        address, port, size, identity.rank == 0, timeout, master_listen_fd=listener
    )


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _interface_towards(address: str) -> str | None:
    """Gloo would go by the host's name, which often resolves to an address that no peer reaches."""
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
