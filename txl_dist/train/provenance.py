"""What each start of a run records of itself, so that its results can be traced."""

import json
import platform
import re
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import psutil
import torch

from txl_dist.cluster.group import Group
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.urls import without_credentials

LIBRARIES = ("torch", "deepspeed", "fairscale", "numpy", "tokenizers", "safetensors", "triton")


def describe_start(command: Sequence[str], step: int, group: Group) -> dict[str, Any]:
    """Call it on all ranks. It holds no environment variable, since any might be a secret."""
    devices = Counter(group.gather(_device_name(group.device)))
    libraries = {}
    for name in LIBRARIES:
        with suppress(ModuleNotFoundError):
            libraries[name] = version(name)
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "step": step,
        "command": shlex.join(map(without_credentials, command)),
        "launcher": get_rank_info().launcher,
        "version": version("txl_dist"),
        "commit": _commit() if group.is_rank0 else None,
        "libraries": {"python": platform.python_version(), "cuda": torch.version.cuda, **libraries},
        "hardware": {
            "nodes": len(group.ranks_by_node),
            "world_size": group.world_size,
            "devices": dict(devices),
            "threads": torch.get_num_threads(),
            "host_memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
            "system": platform.platform(),
        },
    }


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    return next(iter(re.findall(r"model name\s*: (.*)", cpu_info)), platform.machine())


def _commit() -> str | None:
    """That of a checkout, with "-dirty" if it has changes; or that which pip installed from git."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
        with suppress(OSError, subprocess.SubprocessError):  # a node may have no git
            done = subprocess.run([*describe, "--exclude=*"], capture_output=True, timeout=5)
            return done.stdout.decode().strip() or None
    installed_from = json.loads(distribution("txl_dist").read_text("direct_url.json") or "{}")
    return installed_from.get("vcs_info", {}).get("commit_id")
