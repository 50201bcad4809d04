"""The search for the kernels' fastest tile size, warps and stages, and its cache on disk."""

import json
import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime import driver
from triton.testing import do_bench

from txl_dist import files
from txl_dist.attention.fused import kernels
from txl_dist.attention.fused.configs import Configs, KernelConfig, Shape, Variant, default_configs
from txl_dist.attention.fused.launch import Launch, sample_launches
from txl_dist.attention.fused.resources import resources
from txl_dist.cluster.group import Group
from txl_dist.console import log
from txl_dist.errors import one_line

CACHE_VERSION = 1
CANDIDATES = (
    *(KernelConfig(64, warps, stages) for warps, stages in product((4, 8), (1, 2, 3))),
    *(KernelConfig(32, warps, stages) for warps, stages in product((2, 4), (1, 2))),
)

# Each kernel's seconds under one candidate; infinite for a kernel that cannot use it.
Measure = Callable[[KernelConfig], list[float]]


def best_configs(variant: Variant, shape: Shape, group: Group) -> Configs | None:
    """The cached choice, or else a search's. Call it on all ranks: they get the same result."""
    gpus = sorted(set(group.gather(_gpu_name(group.device))))
    key = _cache_key(gpus, variant, shape)
    # Rank 0's cache decides, since hosts need not share a file system.
    configs = group.gather(_read_cache(key, variant) if group.is_rank0 else None)[0]
    if configs is None:
        log.info(f"Timing {len(CANDIDATES)} kernel configurations. The choice will be cached.")
        errors: list[str] = []
        configs = search(partial(_measure, variant, shape, group.device, errors), group)
        if error := group.first(errors[0] if errors else None):
            log.warning(f"The search skipped kernel configurations that failed ({error}).")
        if configs and group.is_rank0:
            _write_cache(key, configs)
    return configs


def search(measure: Measure, group: Group) -> Configs | None:
    """Each kernel's fastest candidate, at the tile size whose total is least; None if none fits."""
    seconds = {}
    for config in CANDIDATES:
        # Gathered for each candidate, so that no rank waits for longer than a few compilations.
        by_rank = group.gather(measure(config))
        seconds[config] = [max(times) for times in zip(*by_rank, strict=True)]

    choices = []
    for tile in sorted({config.tile for config in CANDIDATES}):
        configs = [config for config in CANDIDATES if config.tile == tile]
        by_kernel = zip(*(seconds[config] for config in configs), strict=True)
        fastest = [min(zip(times, configs, strict=True)) for times in by_kernel]
        choices.append((sum(time for time, _ in fastest), tuple(config for _, config in fastest)))
    total, best = min(choices)
    return best if total < math.inf else None


def _measure(
    variant: Variant, shape: Shape, device: torch.device, errors: list[str], config: KernelConfig
) -> list[float]:
    """A `Measure` on this rank's GPU. It collects its errors, since other ranks wait for it."""
    seconds = [math.inf] * len(default_configs(variant))
    try:
        for index, launch in enumerate(sample_launches(variant, shape, config, device)):
            if _fits(launch, device):
                seconds[index] = _seconds(launch)
    except Exception as error:  # a compiler's error, too little memory...
        errors.append(one_line(error))
    return seconds


def _fits(launch: Launch, device: torch.device) -> bool:
    capability, shared_bytes = _gpu_limits(device)
    needs = resources(launch, capability)
    return needs.spilled_bytes == 0 and needs.shared_bytes <= shared_bytes


def _seconds(launch: Launch) -> float:
    # If an earlier kernel was skipped, this one reads unset values. No address depends on them.
    with torch.cuda.device_of(launch.arguments[0]):
        return do_bench(launch, warmup=10, rep=40, return_mode="median") / 1000


def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _gpu_limits(device: torch.device) -> tuple[int, int]:
    """The compute capability, as 90 for sm_90, and the most shared memory for one program."""
    major, minor = torch.cuda.get_device_capability(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    return 10 * major + minor, driver.active.utils.get_device_properties(index)["max_shared_mem"]


def _cache_key(gpus: list[str], variant: Variant, shape: Shape) -> dict[str, Any]:
    return {
        "version": CACHE_VERSION,
        "gpus": gpus,
        "triton": triton.__version__,
        "kernels_sha256": files.digest(Path(kernels.__file__)),
        "candidates_sha256": files.json_digest(CANDIDATES),
        **variant._asdict(),
        "dtype": str(variant.dtype),
        **shape._asdict(),
    }


def _cache_file(key: dict[str, Any]) -> Path:
    # One file for each key, so that jobs which search at once cannot lose each other's results.
    return files.cache_folder() / "kernels" / f"{files.json_digest(key)[:16]}.json"


def _read_cache(key: dict[str, Any], variant: Variant) -> Configs | None:
    """None if the file is missing or damaged, or holds what a search could not have chosen."""
    try:
        entry = json.loads(_cache_file(key).read_bytes())
        chosen = [KernelConfig(**config) for config in entry["configs"]]
        configs = tuple(CANDIDATES[CANDIDATES.index(config)] for config in chosen)
        matches = entry["key"] == key and len(configs) == len(default_configs(variant))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return configs if matches and len({config.tile for config in configs}) == 1 else None


def _write_cache(key: dict[str, Any], configs: Configs) -> None:
    path = _cache_file(key)
    entry = {"key": key, "configs": [config._asdict() for config in configs]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace_text(path, json.dumps(entry, indent=1) + "\n")
    except OSError as error:
        log.warning(f"The kernel search's result could not be cached ({one_line(error)}).")
