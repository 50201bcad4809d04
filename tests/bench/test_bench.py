"""That the benchmark runs and adds up. How fast anything is, it alone says."""

import json

import pytest
import torch

from tests.support.ranks import on_ranks
from txl_dist import Layer
from txl_dist.bench import throughput, workloads
from txl_dist.bench.throughput import Bench
from txl_dist.bench.workloads import activation_bytes
from txl_dist.cli import main
from txl_dist.cluster.group import Group
from txl_dist.config import load_config
from txl_dist.train.metrics.throughput import published_peak
from txl_dist.train.place import should_use_cuda_graphs

TINY = ["model.d_model=16", "model.d_head=4", "model.d_inner=16", "model.n_layer=1"]


@pytest.mark.slow
@pytest.mark.xdist_group("peer")
def test_training_beside_the_peer(txl):
    outcome = txl("bench", "--config", "enwik8_12l", "--rounds", 1, "--json", *TINY).ok()
    peer, plain, tiled = map(json.loads, outcome.out.splitlines())
    assert peer["implementation"] == "transformers 4.37.2"
    assert tiled["speed_ratio"] == pytest.approx(tiled["tokens_per_s"] / peer["tokens_per_s"])
    assert tiled["activations_mib"] < min(plain["activations_mib"], peer["activations_mib"])


@pytest.mark.parametrize(("task", "tokens"), [("evaluate", 1024), ("generate", 1), ("slide", 1)])
def test_inference_workloads(task, tokens):
    config = load_config("enwik8_12l", [*TINY, "eval.mem_len=50"])
    workload = getattr(workloads, task)(config, Group())
    rows_computed = []

    def note(module, inputs, output):
        if isinstance(module, Layer):
            rows_computed.append(output.size(1))

    with torch.nn.modules.module.register_module_forward_hook(note):
        workload.step()
    assert workload.tokens == tokens and rows_computed == [50 if task == "slide" else tokens]


def test_activation_bytes_of_a_known_model():
    model, x = torch.nn.Linear(10, 1000), torch.ones(100, 10)
    measured = activation_bytes(model, lambda: model(x).tanh().sum())
    assert measured["kept"] == 4 * 100 * (10 + 1000)  # the input, and tanh's output
    assert measured["peak"] == pytest.approx(2 * 4 * 100 * 1000, rel=0.1)


def test_an_unknown_task(txl):
    txl("bench", "trian").refused("Did you mean 'train'")


def with_known_times():
    """The one rank's speed is measured, but these say that computing takes 3 s of a step's 4."""
    times = iter([3.0, 4.0])
    throughput._seconds = lambda step, *_: (step(), next(times))[1]


def test_scaling_on_two_ranks():
    arguments = ["--local_rank=0", "bench", "--config", "demo", "--rounds", "1", "--json", *TINY]
    row = json.loads(on_ranks(2, main, arguments, patch=with_known_times).ok().out)
    train = load_config("demo").train
    tokens_on_a_rank = train.batch_size * train.tgt_len
    assert (row["ranks"], row["communication_share"]) == (2, 0.25)
    assert row["tokens_per_s"] == 2 * tokens_on_a_rank / 4
    assert row["efficiency"] == pytest.approx(tokens_on_a_rank / 4 / row["one_rank_tokens_per_s"])


def test_host_costs_by_phase_show_no_read_between_logged_steps(words):
    options = [*TINY, f"data.path={words}", "model.attention=sdpa", "log.every=4"]
    options += ["train.batch_size=2", "train.tgt_len=8", "train.mem_len=8"]
    arguments = ["bench", "host", "--config", "demo", "--rounds", "1", "--json", *options]
    *phases, total = map(json.loads, on_ranks(2, main, arguments).ok().out.splitlines())
    assert total["ms"] == pytest.approx(sum(row["ms"] for row in phases))
    assert [row["phase"] for row in phases if row["device_reads"]] == ["log"]
    collectives = {row["phase"]: row["collectives"] for row in phases}
    # For each of two flat tensors an all-gather and a reduce-scatter, and one sum for the norm.
    assert [collectives[name] for name in ("vote", "forward", "backward", "update")] == [1, 2, 2, 1]


def test_a_gpu_has_an_eager_and_a_compiled_baseline():
    cases = Bench(torch.device("cuda"), "python", 1, 1).cases("train", load_config("lm1b_24l"))
    configs = [one.config for one in cases[1:]]
    fast_paths = [
        (
            own.model.attention,
            own.wants_compilation(True),
            should_use_cuda_graphs(own, torch.device("cuda")),
        )
        for own in configs
    ]
    assert fast_paths == [("plain", False, True), ("plain", True, True), ("auto", True, True)]


@pytest.mark.parametrize(
    ("card", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("Tesla V100-SXM2-32GB", 125),
        ("NVIDIA A10", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peak_rates_by_the_name_that_a_card_reports(card, teraflops):
    assert published_peak(card) == (teraflops and teraflops * 1e12)
