"""Measures the `perf/` tags."""

import re
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from txl_dist.model.ops import DTYPES, Linear

# Dense 16-bit tensor-core TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "V100-PCIE": 112,
    "V100-SXM2": 125,
}


def published_peak(device_name: str) -> float | None:
    known = (rate for name, rate in PEAK_TFLOPS.items() if re.search(rf"{name}\b", device_name))
    return next((rate * 1e12 for rate in known), None)


def peak_flops(device: torch.device, precision: str) -> float:
    """A known card's published rate, or else the rate of a large matrix product, timed now."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision != "fp32":
        published = published_peak(torch.cuda.get_device_name(device))
        if published:
            return published
    side = 4096 if on_gpu else 512
    dtype = DTYPES[precision] if on_gpu else torch.float32
    product = Linear(side, side, bias=False).to(device, dtype).requires_grad_(False)
    ones = product.weight.fill_(1)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        product(ones)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


class ThroughputMeter:
    """Averages over the steps since the last reading. Validation and saves do not count."""

    def __init__(self, tokens_per_step: int, flops_per_token: float, peak: float) -> None:
        self._tokens_per_step = tokens_per_step
        self._flops_per_token = flops_per_token
        self._peak = peak
        self._restart()

    def count_step(self) -> None:
        self._steps += 1

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._data_wait += time.perf_counter() - started

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._started += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        step_s = (time.perf_counter() - self._started) / self._steps
        tokens_per_s = self._tokens_per_step / step_s
        values = {
            "perf/tokens_per_s": tokens_per_s,
            "perf/step_s": step_s,
            "perf/data_wait_s": self._data_wait / self._steps,
            "perf/mfu": tokens_per_s * self._flops_per_token / self._peak,
        }
        self._restart()
        return values

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._steps = 0
        self._data_wait = 0.0
