"""Lets torch's CPU threads sleep between operators while other processes need the same cores.

OpenMP's threads spin while they wait. That is fastest on a quiet machine, but on a busy one they
spin for a thread that is not running, and training slows severalfold. OpenMP reads its settings
only once. It does, however, hardly spin whenever it has more threads than cores, even idle ones. So
a busy machine gets some idle teams of threads. No result changes.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

SECONDS_BETWEEN_LOOKS = 1.0
CORES_TOLERATED = 0.4  # that other processes use beyond those which this one leaves free


@contextmanager
def sharing_busy_cores() -> Iterator[None]:
    done = threading.Event()
    if (threads := torch.get_num_threads()) > 1:
        threading.Thread(target=_watch, args=(threads, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(threads: int, done: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    is_quiet = threading.Event()
    is_quiet.set()
    earlier = _seconds_of_others(cores)
    while not done.wait(SECONDS_BETWEEN_LOOKS):
        now = _seconds_of_others(cores)
        in_use = (now - earlier) / SECONDS_BETWEEN_LOOKS
        earlier = now
        if in_use < len(cores) - threads + CORES_TOLERATED:
            is_quiet.set()
        elif is_quiet.is_set():
            is_quiet = threading.Event()
            for _ in range(len(cores) // (threads - 1)):
                threading.Thread(target=_keep_a_team, args=(is_quiet,), daemon=True).start()
    is_quiet.set()


def _seconds_of_others(cores: set[int]) -> float:
    """The CPU time that all other processes have spent on these cores."""
    each = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(times.user + times.nice + times.system for times in each) - time.process_time()


def _keep_a_team(until: threading.Event) -> None:
    torch.ones(1 << 20)  # a thread's first parallel operator starts a team, which ends with it
    until.wait()
