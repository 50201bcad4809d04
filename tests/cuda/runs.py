"""Runs `txl` commands on simulated GPUs, and collects each rank's trace."""

import ctypes
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch._inductor import config as inductor

from tests.cuda.trace import Trace
from tests.support.ranks import Job, Outcome
from tests.support.samples import tiny_run
from txl_dist.attention.fused import trial
from txl_dist.cli import main
from txl_dist.cluster import group, rendezvous
from txl_dist.cluster.progress import PROGRESS
from txl_dist.model.backbone import Backbone
from txl_dist.train.replay import Replay

DEVICE = ctypes.CDLL(None)
UNCOMPILED = "engine.compile=false"  # each further graph would take the compiler many seconds


@dataclass
class Run(Outcome):
    traces: list

    @property
    def trace(self):
        return self.traces[0]

    def clean(self):
        """It succeeded, broke no rule of CUDA, and fell back from no fast path."""
        self.ok()
        assert [trace.names("fault") for trace in self.traces] == [[]] * len(self.traces)
        assert "warning:" not in self.err.lower(), self.err
        return self


def txl(*arguments, ranks=1, patches=()):
    """Each rank calls `patches`, and then runs the command."""
    with tempfile.TemporaryDirectory() as folder:
        prepare = partial(_prepare, folder, ranks, patches)
        with Job(ranks, main, list(map(str, arguments)), patch=prepare) as job:
            outcome = job.wait()
        traces = [Trace.read(Path(folder, str(process.pid))) for process in job.processes]
    return Run(**vars(outcome), traces=traces)


def _prepare(folder, ranks, patches):
    os.environ |= {"SIMULATED_TRACES": folder, "SIMULATED_GPUS": str(ranks)}
    # Compiling every candidate takes minutes, and here none is faster than another.
    trial.CANDIDATES = ()
    inductor.triton.autotune_pointwise = False
    mark = PROGRESS.mark

    def mark_in_the_trace_too(place=None):
        mark(place)
        if place:
            DEVICE.simulated_mark(place.encode())

    PROGRESS.mark = mark_in_the_trace_too
    for patch in patches:
        patch()


def train(corpus, folder, *options, ranks=1, patches=()):
    """Trains a small model. It logs only its last step, since logging waits for the device."""
    small = ["model.d_model=32", "model.d_head=16", "train.batch_size=4", "log.every=100"]
    arguments = tiny_run(corpus, folder, *small, *options)
    return txl("train", *arguments, ranks=ranks, patches=[_without_answers, *patches])


def _without_answers():
    """Libraries ask the device for values that it has not computed. This gives the usual ones."""
    from deepspeed.runtime.zero import partitioned_param_coordinator, stage3, stage_1_and_2

    # Did the gradients overflow? Do the ranks have the same parameters, in the same order?
    for optimizer in (stage3.DeepSpeedZeroOptimizer_Stage3, stage_1_and_2.DeepSpeedZeroOptimizer):
        optimizer.step = _answering_no(optimizer.step)
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = mock.Mock()
    torch.nn.parallel.distributed._verify_param_shape_across_processes = mock.Mock()
    dist.Reducer._rebuild_buckets = lambda _: False  # in which order do their gradients come?


def _answering_no(function):
    """`function`, during which a boolean that is read from the device is false, and not true."""

    def wrapped(*arguments, **options):
        answer = ctypes.c_bool.in_dll(DEVICE, "simulated_answer")
        answer.value = False
        try:
            return function(*arguments, **options)
        finally:
            answer.value = True

    return wrapped


def as_rank_0_of(world_size):
    """A patch that makes one process rank 0 of many. The others always agree with it."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")

    os.environ["WORLD_SIZE"] = str(world_size)
    rendezvous._store = lambda *_: dist.HashStore()
    rendezvous._meet = lambda *_: "alone"
    group.Heartbeat = mock.Mock()
    group._share_machines = lambda _: None
    new_group = dist.new_group
    dist.new_group = lambda *args, backend=None, **options: new_group(
        *args, backend="fake" if backend == "gloo" else backend, **options
    )


def without_host_copies():
    """A patch for large models: no random weights, and no comparison of the first replay."""
    Backbone._initialise = lambda _: None
    Replay._snapshot = lambda _: []
    Replay._compare = lambda *_: None


def exit_before(place):
    """A patch that ends the run early, which spares a large model its checkpoint."""
    mark = PROGRESS.mark
    PROGRESS.mark = lambda now=None: os._exit(0) if now == place else mark(now)
