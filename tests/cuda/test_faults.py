"""Planted faults. The simulated device must notice each, and the product must survive it."""

import os
from functools import partial

import pytest
import torch

from tests.cuda.runs import UNCOMPILED, train, txl
from txl_dist.model.layer import Layer
from txl_dist.train.task import Task


def plant(owner, method, fault):
    """A patch that calls `fault` on the result of each call of the method."""
    plain = getattr(owner, method)

    def faulty(*arguments, **options):
        result = plain(*arguments, **options)
        fault(result[0]["loss"] if owner is Task else result)
        return result

    setattr(owner, method, faulty)


def read(tensor):
    tensor.sum().item()


def copy_from_the_host(tensor):
    torch.ones(3).to(tensor.device)


def use_another_gpu(tensor):
    from txl_dist.attention import triton_attention

    q = torch.empty(1, 3, 6, 16, dtype=torch.bfloat16, device=tensor.device)
    first_key = torch.zeros(1, 6, dtype=torch.int32, device=1 - tensor.device.index)
    triton_attention(q, q, q, q[0], q[0, :, 0], q[0, :, 0], first_key, 0.0)


def test_a_planted_item_stalls_a_plain_step(words, tmp_path):
    options = [UNCOMPILED, "engine.cuda_graphs=false"]
    run = train(words, tmp_path, *options, patches=[partial(plant, Task, "losses", read)]).clean()
    assert [event.kind for event in run.trace.step(5).stalls()] == ["sync"]


@pytest.mark.parametrize("fault", [read, copy_from_the_host])
def test_a_step_that_cannot_be_captured_is_reported_once_and_runs_plain(fault, words, tmp_path):
    patches = [partial(plant, Task, "losses", fault)]
    options = [UNCOMPILED, "eval.every=6", "eval.sample_tokens=0"]
    run = train(words, tmp_path, *options, ranks=2, patches=patches).ok()
    assert run.err.count("without a CUDA graph") == 1 and "Trained 12 of 12 steps" in run.out
    assert run.trace.of("replay") == [] and len(run.trace.step(11).launches()) > 100
    with pytest.raises(AssertionError):
        run.clean()


def test_a_tensor_on_another_gpu_is_caught(words, tmp_path):
    patches = [partial(plant, Task, "losses", use_another_gpu)]
    run = train(words, tmp_path, UNCOMPILED, ranks=2, patches=patches).ok(status=1)
    assert run.trace.names("fault") == ["a kernel is given another GPU's memory"]


def test_generation_goes_on_without_a_graph(words, tmp_path):
    train(words, tmp_path, UNCOMPILED, "train.stop_at=1").clean()
    patches = [partial(plant, Layer, "feed_forward", read)]
    run = txl("generate", tmp_path, "--tokens=5", patches=patches).ok()
    assert run.err.count("without a CUDA graph") == 1 and run.trace.of("replay") == []
    assert run.out == txl("generate", tmp_path, "--tokens=5").clean().out


def crash_on_rank_0(kernel, cache):
    os.environ["XDG_CACHE_HOME"] = str(cache)  # no trial has passed yet
    if os.environ["RANK"] == "0":
        os.environ["SIMULATED_CRASH"] = kernel


def test_a_kernel_that_crashes_leaves_all_ranks_with_sdpa_until_the_next_start(words, tmp_path):
    patches = [partial(crash_on_rank_0, "backward_keys", tmp_path / "cache")]
    arguments = (words, tmp_path / "run", UNCOMPILED)
    run = train(*arguments, "train.stop_at=3", ranks=2, patches=patches).ok()
    assert run.err.count("illegal memory access") == 1 and "sdpa attention" in run.err
    assert ["forward" in trace.names("kernel") for trace in run.traces] == [False, False]
    assert "triton attention" in train(*arguments, "train.stop_at=6").clean().err

    patches = [partial(crash_on_rank_0, "forward", tmp_path / "cache")]
    scored = txl("eval", tmp_path / "run", patches=patches).ok()
    assert "failed its check" in scored.err and "forward" not in scored.trace.names("kernel")


def test_a_deterministic_run_keeps_sdpa(words, tmp_path):
    arguments = (words, tmp_path, UNCOMPILED, "run.deterministic=true")
    train(*arguments, "model.attention=sdpa", "train.stop_at=3").clean()
    assert "sdpa attention" in train(*arguments).clean().err
