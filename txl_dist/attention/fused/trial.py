"""The kernels' trial on a GPU: Triton's autotuner picks warps and stages, and the pick is checked.

It runs in a process of its own, because a process cannot use CUDA again after an illegal memory
access. A trial that passes is cached on disk.
"""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from txl_dist import files
from txl_dist.attention.fused import configs
from txl_dist.attention.fused.check import check_kernel
from txl_dist.attention.fused.configs import AttentionShape, Configs, KernelConfig
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import STOP
from txl_dist.console import log
from txl_dist.errors import StoppedError, one_line

Candidates = Sequence[tuple[int, int]]  # warps and stages

CANDIDATES: Candidates = tuple(product((4, 8), (1, 2, 3)))
TIMEOUT_S = 900  # for a kernel that hangs; compiling every candidate takes a minute or two
# Sizes are not compiled into the kernels, so a trial need not take all of a run's memory.
MOST_QUERIES = 1024
MOST_REMEMBERED = 4096
MOST_TOKENS = 8192


class Verdict(NamedTuple):
    """The configurations that passed, or else why none did."""

    configs: Configs = ()
    failure: str | None = None
    is_wrong: bool = False  # the kernel ran, and gave a wrong result


def run_trial(shape: AttentionShape, device: torch.device, use_cache: bool = True) -> Verdict:
    """The verdict on this GPU, or the cached one of an earlier GPU of its kind."""
    queries = min(shape.queries, MOST_QUERIES)
    keys = queries + min(shape.keys - shape.queries, MOST_REMEMBERED)
    lanes = min(shape.lanes, MOST_TOKENS // queries)
    shape = shape._replace(lanes=lanes, queries=queries, keys=keys)
    # Timings differ between starts, and warps change the order of sums.
    candidates = () if torch.are_deterministic_algorithms_enabled() else CANDIDATES

    path = _cache_file(shape, device, candidates)
    with suppress(OSError, ValueError, TypeError):
        cached = _parse(path.read_text())
        if use_cache and len(cached.configs) == len(configs.default_configs(shape.variant)):
            return cached
    use = "training" if shape.training else "inference"
    log.info(f"Tuning and checking the attention kernel for {use}. The result will be cached.")
    verdict = _in_subprocess(pickle.dumps((shape, device, candidates)))
    if verdict.failure and candidates:  # a single candidate may be at fault
        verdict = _in_subprocess(pickle.dumps((shape, device, ())))
    if not verdict.failure:
        with suppress(OSError):  # then the next start repeats the trial
            path.parent.mkdir(parents=True, exist_ok=True)
            files.replace_text(path, json.dumps(verdict))
    return verdict


def _cache_file(shape: AttentionShape, device: torch.device, candidates: Candidates) -> Path:
    import triton

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    sources = [files.digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = [gpu, torch.__version__, triton.__version__, sources, str(shape), candidates]
    # One file for each key, so that jobs which start at once cannot lose each other's results.
    return files.cache_folder() / "kernels" / f"{files.json_digest(key)[:16]}.json"


def _parse(text: str) -> Verdict:
    chosen, failure, is_wrong = json.loads(text)
    return Verdict(tuple(KernelConfig(*map(int, config)) for config in chosen), failure, is_wrong)


def _in_subprocess(request: bytes) -> Verdict:
    deadline = time.monotonic() + TIMEOUT_S
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, request.hex()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as child:
        try:
            out = err = None
            while out is None and not STOP.reason and time.monotonic() < deadline:
                PROGRESS.mark()
                with suppress(subprocess.TimeoutExpired):
                    out, err = child.communicate(timeout=1)
        finally:
            child.kill()
    if STOP.reason:
        raise StoppedError(f"Stopped on {STOP.reason}, during the attention kernel's trial.")
    if out is None:
        return Verdict(failure=f"it did not finish in {TIMEOUT_S} s")
    if child.returncode:
        last_line = (err or "").strip().rpartition("\n")[2]
        return Verdict(failure=f"its process exited with {child.returncode}. {last_line}".strip())
    return _parse(out.splitlines()[-1])


def try_kernel(shape: AttentionShape, device: torch.device, candidates: Candidates) -> Verdict:
    """The trial itself, in this process. It takes the first tile size that fits shared memory."""
    from triton.runtime.errors import OutOfResources

    for tile in configs.tile_sizes(shape.width, shape.queries):
        try:
            chosen = configs.tuned[shape.variant] = (
                _autotune(shape, device, tile, candidates)
                if candidates
                else configs.default_configs(shape.variant, tile)
            )
            check_kernel(shape, device)
        except OutOfResources as error:
            failure = one_line(error)
        except ArithmeticError as error:
            return Verdict(failure=str(error), is_wrong=True)
        except Exception as error:  # no C compiler, an old card, an illegal memory access...
            return Verdict(failure=one_line(error))
        else:
            return Verdict(chosen)
    return Verdict(failure=failure)


def _autotune(
    shape: AttentionShape, device: torch.device, tile: int, candidates: Candidates
) -> Configs:
    """Each kernel's fastest candidate. Triton skips only those that exceed shared memory."""
    import triton

    from txl_dist.attention.fused.launch import sample_launches

    options = [triton.Config({}, warps, stages) for warps, stages in candidates]
    chosen = []
    for launch in sample_launches(shape, tile, device):
        tuner = triton.autotune(options, key=[])(launch.kernel)
        tuner[(launch.programs,)](*launch.tensors, *launch.numbers)
        chosen.append(KernelConfig(tile, tuner.best_config.num_warps, tuner.best_config.num_stages))
    return tuple(chosen)


if __name__ == "__main__":
    shape, device, candidates = pickle.loads(bytes.fromhex(sys.argv[1]))
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    print(json.dumps(try_kernel(shape, device, candidates)), flush=True)
    os._exit(0)  # after a crash, freeing the tensors could fail too
