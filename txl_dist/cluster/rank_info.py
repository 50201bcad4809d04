"""Learns this process's rank from whichever launcher started it."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import psutil

from txl_dist.errors import UserError, one_line

LOOPBACK = "127.0.0.1"
# What Open MPI, MVAPICH and MPICH's family set to the job's size.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class RankInfo:
    """This process's rank, the world size, and rank 0's address."""

    launcher: str = "alone"  # or "env" (deepspeed and torchrun), "srun", "mpi"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = LOOPBACK  # of rank 0
    port: int = 0


@cache
def get_rank_info() -> RankInfo:
    return discover(os.environ)


def node_name() -> str:
    """This node's name, as the scheduler knows it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def discover(env: Mapping[str, str]) -> RankInfo:
    # One launcher may run inside another, as torchrun does under srun: the innermost decides.
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            return _from_variables(env)
        if any(name in env for name in (*_MPI_SIZES[:2], "MPI_LOCALNRANKS")):
            return _from_mpi(env)
        if _is_typed_in_an_srun_shell(env):
            return RankInfo()
        if "SLURM_STEP_NUM_TASKS" in env:  # unlike SLURM_NTASKS, unset in a batch script itself
            return _from_srun(env)
        if "PMI_SIZE" in env or "PMIX_RANK" in env:
            return _from_mpi(env)
    except KeyError as error:
        raise UserError(f"The launcher's environment lacks {error}. Set it.") from None
    except ValueError as error:
        raise UserError(f"The launcher's environment holds a wrong value: {error}.") from None
    return RankInfo()


def _from_variables(env: Mapping[str, str]) -> RankInfo:
    rank = int(env["RANK"])
    size = int(env["WORLD_SIZE"])
    if not 0 <= rank < size:
        raise ValueError(f"RANK={rank} with WORLD_SIZE={size}")
    local_rank = int(env.get("LOCAL_RANK", 0))
    if size == 1:
        return RankInfo("env", local_rank=local_rank)
    return RankInfo("env", rank, size, local_rank, env["MASTER_ADDR"], int(env["MASTER_PORT"]))


def _is_typed_in_an_srun_shell(env: Mapping[str, str]) -> bool:
    """In `srun --pty bash`, the other tasks' shells have exited, and will start no rank.

    A step that is started from that shell inherits its variables, but its tasks have no terminal.
    With `srun --pty python ...` all tasks live, and the first leads its own process group.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    task = env.get("SLURM_TASK_PID")
    return task is None or (int(task) != os.getpgrp() and psutil.Process().terminal() is not None)


def _from_srun(env: Mapping[str, str]) -> RankInfo:
    """Slurm's own variables are enough, so this works with any `--mpi` setting, or none."""
    if "MASTER_ADDR" in env:
        address = env["MASTER_ADDR"]
    elif env["SLURM_STEP_NUM_NODES"] == "1":
        address = LOOPBACK
    else:
        address = _first_node_address(env["SLURM_STEP_NODELIST"])
    # Differs between jobs and steps that share a node, and stays below the ephemeral ports.
    own_port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 9000
    rank = int(env["SLURM_PROCID"])
    size = int(env["SLURM_STEP_NUM_TASKS"])
    port = int(env.get("MASTER_PORT", own_port))
    return RankInfo("srun", rank, size, int(env["SLURM_LOCALID"]), address, port)


def _first_node_address(nodes: str) -> str:
    def show(*what: str) -> str:
        command = ["scontrol", "show", *what]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    try:
        first = show("hostnames", nodes).split()[0]
        address = re.search(r"NodeAddr=(\S+)", show("node", first))  # a name need not resolve
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"scontrol failed ({error}). Set MASTER_ADDR to the first node.") from None
    return address[1] if address else first


def _from_mpi(env: Mapping[str, str]) -> RankInfo:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"mpiexec started this process, but mpi4py finds no MPI library ({one_line(error)}). "
            "Load the cluster's MPI module."
        ) from None
    world = MPI.COMM_WORLD
    started = next((int(env[name]) for name in _MPI_SIZES if name in env), world.size)
    if started != world.size:
        raise UserError(
            f"mpiexec started {started} ranks, but mpi4py sees {world.size}: "
            "they belong to different MPI installations."
        )
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    host = LOOPBACK if node.size == world.size else socket.gethostname()
    proposal = (env.get("MASTER_ADDR", host), env.get("MASTER_PORT") or _free_port())
    address, port = world.bcast(proposal)
    rank_info = RankInfo("mpi", world.rank, world.size, node.rank, address, int(port))
    MPI.Finalize()  # from here on the ranks use torch.distributed
    return rank_info


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
