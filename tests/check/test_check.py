"""`txl check`, on sound ranks and with one fault planted on a node."""

import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_ranks
from tests.support.samples import TINY
from txl_dist import attention
from txl_dist.check import hardware
from txl_dist.cli import main

SETTINGS = [f"{key}={value}" for key, value in TINY.items()]


def check(ranks, folder, *overrides, fault=None):
    arguments = ["check", *SETTINGS, f"run.dir={folder}/runs/a", *overrides]
    return on_ranks(ranks, main, arguments, patch=partial(on_named_nodes, fault))


def on_named_nodes(fault):
    os.environ["SLURMD_NODENAME"] = f"node{os.environ['RANK']}"
    if fault and os.environ["RANK"] == "1":
        fault()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, "compress.cmem_len=4 engine.precision=bf16"), (2, "engine.name=fairscale")],
)
def test_sound_ranks_pass_and_leave_nothing(ranks, options, tmp_path):
    outcome = check(ranks, tmp_path, *options.split()).ok()
    assert "FAILED" not in outcome.out and f"passed on {ranks} rank(s)" in outcome.out
    assert not any(tmp_path.iterdir())


def multiply_wrongly():
    matmul = torch.Tensor.__matmul__
    torch.Tensor.__matmul__ = lambda a, b: matmul(a, b) + 1


def send_wrongly():
    gather = dist.all_gather
    dist.all_gather = lambda received, sent: gather(received, sent + 1)


def lose_the_mount():
    hardware.files.sync = lambda path: os.open("/no/such/mount", os.O_RDONLY)


def attend_wrongly_on_a_slow_link():
    tiled, bandwidth = attention.IMPLEMENTATIONS["tiled"], hardware._bandwidth
    attention.IMPLEMENTATIONS["tiled"] = lambda *inputs: 1.5 * tiled(*inputs)
    hardware._bandwidth = lambda *arguments: bandwidth(*arguments) / 1000


@pytest.mark.parametrize(
    ("fault", "name", "problem"),
    [
        (multiply_wrongly, "device", "262,144 elements"),
        (send_wrongly, "collectives", "what it sends arrives wrong"),
        (lose_the_mount, "run folder", "it cannot write"),
        (attend_wrongly_on_a_slow_link, "training step", "its memory is off"),
    ],
)
def test_a_fault_is_laid_at_its_node(fault, name, problem, tmp_path):
    outcome = check(3, tmp_path, fault=fault).refused(f"The check of {name} failed", status=1)
    (line,) = outcome.err.partition(" failed.\n")[2].splitlines()
    assert line.startswith(f"  rank 1 on node1: {problem}") and not any(tmp_path.iterdir())
    if name == "training step":
        assert "warning: links: rank 1 on node1 is slow" in outcome.err


def hang_in_a_product():
    hardware._seconds = lambda *arguments: time.sleep(10**6)


def test_a_node_that_hangs_is_named(tmp_path):
    outcome = check(2, tmp_path, "run.timeout_s=5", fault=hang_in_a_product)
    outcome.refused("Stuck: rank 1 on node1, in the check of device", status=1)


@pytest.mark.gpu
def test_a_gpu_passes_at_a_presets_shape(tmp_path):
    outcome = on_ranks(1, main, ["check", "enwik8_24l", f"run.dir={tmp_path}"]).ok()
    assert "compared with plain attention" in outcome.out and "CUDA graphs" in outcome.out
