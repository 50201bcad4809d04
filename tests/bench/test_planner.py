import json

import pytest
import torch

from tests.support.samples import ROOT
from txl_dist.bench.activations import activation_bytes
from txl_dist.checkpoint.store import open_model
from txl_dist.config import load_config
from txl_dist.model import TransformerXL
from txl_dist.train.footprint import Placement, estimate


@pytest.fixture
def plan(txl):
    return lambda *arguments: json.loads(txl("plan", *arguments, "--json").ok().out)


def test_the_default_slurm_job(plan):
    found = plan("enwik8_24l", "--gpus", 32)
    assert (found["lanes_per_gpu"], found["tokens_per_gpu"], found["micro_batch_size"]) == (
        2,
        1536,
        2,
    )
    assert found["valid_gpu_counts"] == [1, 2, 4, 8, 16, 32, 64]
    assert found["total_flops"] == pytest.approx(400_000 * 64 * 768 * 2.23e9, rel=0.02)
    stages = found["estimated_memory"]
    assert stages[0]["optimizer_gib"] == pytest.approx(8 * 277_231_820 / 2**30)
    totals = [stage["total_gib"] for stage in stages]
    assert totals == sorted(totals, reverse=True) and found["warnings"] == []


def test_less_memory_means_a_smaller_micro_batch_and_then_a_warning(plan):
    sizes = [plan("enwik8_24l", "--gpu-memory", gib)["micro_batch_size"] for gib in (80, 40, 16)]
    assert sizes[0] > sizes[1] > sizes[2]
    assert "unlikely to fit" in plan("lm1b_24l", "--gpu-memory", 8)["warnings"][0]


def test_communication_dominates_one_billion_word_on_64_gpus(plan):
    assert "Communication" in plan("lm1b_24l", "--gpus", 64)["warnings"][0]
    assert plan("lm1b_24l_large_batch", "--gpus", 64)["warnings"] == []


def test_the_plan_is_for_the_model_that_would_train(plan, words):
    frozen = ROOT / "tests/frozen/v1/export"
    weights = open_model(frozen).weights().values()
    assert plan(f"run.init_from={frozen}", "train.tgt_len=6")["parameters"] == sum(
        map(torch.numel, weights)
    )
    declared, found = (plan("enwik8_12l", *data) for data in ([], [f"data.path={words}"]))
    assert declared["parameters"] - found["parameters"] == (204 - 200) * (512 + 1)


def test_the_table_and_mistakes(txl):
    assert "Estimated GiB" in txl("plan").ok().out
    txl("plan", "ptb", "--gpus", 8).refused("[1, 2, 5, 10]")
    txl("plan", "data.path=absent").refused("model.vocab_size")


@pytest.mark.parametrize("recompute", [False, True])
def test_estimated_activations_are_close_to_measured_ones(recompute):
    smaller = ["model.n_layer=6", "model.d_model=128", "model.n_head=2", "model.d_inner=512"]
    smaller += [
        "train.tgt_len=256",
        "train.mem_len=256",
        f"model.activation_checkpointing={recompute}",
    ]
    config = load_config("enwik8_12l", smaller)
    model, tokens = TransformerXL(config.model), torch.randint(204, (2, 256))
    memory = model.empty_memory(2, 256)
    memory.filled.fill_(256)
    measured = activation_bytes(model, lambda: model(tokens, tokens, memory).nll.mean())["peak"]
    estimated = estimate(config, Placement(1, "fp32", False), 2).activations
    assert estimated == pytest.approx(measured, rel=0.25)
