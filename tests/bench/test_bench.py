"""That the benchmark runs and adds up. How fast anything is, it alone says."""

import json

import pytest
import torch

from txl_dist.bench import ours
from txl_dist.bench.activations import activation_bytes
from txl_dist.config import load_config

TINY = ["model.d_model=16", "model.d_head=4", "model.d_inner=16", "model.n_layer=1"]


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
    workload = getattr(ours, task)(config, torch.device("cpu"))
    workload.step()
    assert workload.tokens == tokens


def test_activation_bytes_of_a_known_model():
    model, x = torch.nn.Linear(10, 1000), torch.ones(100, 10)
    measured = activation_bytes(model, lambda: model(x).tanh().sum())
    assert measured["kept"] == 4 * 100 * (10 + 1000)  # the input, and tanh's output
    assert measured["peak"] == pytest.approx(2 * 4 * 100 * 1000, rel=0.1)


def test_an_unknown_task(txl):
    txl("bench", "trian").refused("Did you mean 'train'")
