import json
import re

import psutil
import pytest
import torch

from tests.support.ranks import on_ranks, train
from tests.support.samples import ROOT, tiny_run
from txl_dist.bench.workloads import activation_bytes
from txl_dist.checkpoint.store import open_model
from txl_dist.cli import main
from txl_dist.config import load_config
from txl_dist.model import TransformerXL
from txl_dist.planning.memory import Placement, estimate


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
    assert found["valid_gpu_counts"] == list(range(1, 65))
    assert found["total_flops"] == pytest.approx(400_000 * 64 * 768 * 2.23e9, rel=0.02)
    stages = found["estimated_memory"]
    assert stages[0]["optimizer_gib"] == pytest.approx(8 * 277_231_820 / 2**30)
    totals = [stage["total_gib"] for stage in stages]
    assert totals == sorted(totals, reverse=True) and found["warnings"] == []


def test_the_busiest_gpu_sets_the_pace_when_lanes_do_not_divide(plan):
    found = plan("enwik8_24l", "--gpus", 24)
    assert (found["lanes_per_gpu"], found["micro_batch_size"]) == (3, 3)
    assert found["warnings"] == [
        "22 GPUs would be as fast, since the busiest would also have 3 lanes."
    ]
    on_32 = plan("enwik8_24l", "--gpus", 32)["estimated_step_s"]["compute"]
    assert found["estimated_step_s"]["compute"] == pytest.approx(1.5 * on_32)


def test_time_cost_and_disk_follow_from_the_hardware(plan):
    quiet = ["eval.every=0", "checkpoint.every=0", "checkpoint.every_minutes=0"]
    found = plan(
        "enwik8_24l", "--gpus", 32, "--tflops", 100, "--bandwidth", 50, "--price", 2, *quiet
    )
    weights = 2 * 277_231_820 * 31 / 32
    assert found["bytes_per_step"] == pytest.approx(2 * weights)
    # The reduction and the gather are hidden, but for the first of six blocks.
    step_s = 2 * 768 * 2.23e9 / 100e12 + 2 * weights / 50e9 / 6
    assert found["hours"] == pytest.approx(400_000 * step_s / 3600, rel=0.01)
    assert found["cost"] == 2 * found["gpu_hours"] == pytest.approx(2 * 32 * found["hours"])
    checkpoint = 12 * 277_231_820 + 2 * 64 * 24 * 768 * 1024
    assert found["disk_gib"] == (3 + 1) * checkpoint / 2**30


def test_late_updates_communicate_once_in_several_steps(plan):
    every_step = plan("enwik8_compressive", "--gpus", 32, "optim.update_every=1")["bytes_per_step"]
    found = plan("enwik8_compressive", "--gpus", 32)["bytes_per_step"]
    assert found == pytest.approx(every_step * (60_000 + 44_000 / 4) / 104_000)


def test_more_gpus_stop_helping_on_a_slow_network_or_without_graphs(plan):
    changes = [[], ["--bandwidth", 25], ["engine.cuda_graphs=false"]]
    fast, slow, no_graphs = (plan("enwik8_24l", "--gpus", 32, *change) for change in changes)
    assert max(slow["most_useful_gpus"], no_graphs["most_useful_gpus"]) < fast["most_useful_gpus"]
    assert "wait for the host" in no_graphs["warnings"][0]


def test_on_a_slow_network_it_advises_fewer_nodes_or_replicas(plan, txl):
    slow = ["enwik8_24l", "--gpus", 32, "--network", 100]
    found = plan(*slow)
    step = found["estimated_step_s"]
    assert step["communication"] == pytest.approx(found["bytes_per_step"] / 12.5e9)
    assert "train.replicas=nodes" in found["warnings"][0] and "on 1," in found["warnings"][1]
    # One node never uses the network.
    assert plan(*slow, "--gpus-per-node", 32)["hours"] == plan(*slow[:3])["hours"]
    replicas = plan(*slow, "train.replicas=4")
    assert replicas["hours"] == found["with_replicas"]["hours"] < found["hours"] / 5
    within, between = 4 * 277_231_820 * 7 / 8, 2 * 3 / 4 * 2 * 277_231_820 / 8 / 30
    assert replicas["bytes_per_step"] == pytest.approx(within + between)
    assert "train.replicas=nodes would give" in txl("plan", *slow).ok().out
    txl("plan", *slow, "train.replicas=3").refused("does not divide the 32")


def test_a_plan_for_cpus_has_their_figures_and_does_not_speak_of_gpus(plan, txl):
    arguments = ["enwik8_12l", "--cpu", "--gpus", 16]
    assert "GPU" not in txl("plan", *arguments).ok().out
    hardware = plan(*arguments)["hardware"]
    assert hardware["tflops"] < 1 and hardware["capacity"] <= psutil.virtual_memory().total / 8
    txl("plan", *arguments, "--gpu", "h100").refused("--gpu and --cpu")


def test_many_passes_without_dropout_are_warned_about(letters, plan, txl, tmp_path):
    keys = [f"data.path={letters}", f"run.dir={tmp_path}", "train.epochs=11"]
    assert "by heart" in str(plan(*keys)["warnings"])
    assert "by heart" in txl("train", *keys, "--dry-run").ok().err
    assert "by heart" not in str(plan(*keys, "model.dropout=0.1")["warnings"])
    assert " seconds, or " in txl("plan", *keys).ok().out
    txl("plan", "--steps", 5).refused("train.steps=VALUE")


def test_cards_by_name(plan, txl):
    a100, h100 = (plan("enwik8_24l", "--gpu", name) for name in ("A100", "h100"))
    assert a100["hours"] / h100["hours"] == pytest.approx(989 / 312, rel=0.02)
    assert plan("--gpu", "v100", "--tflops", 7)["hardware"]["tflops"] == 7
    txl("plan", "--gpu", "a1000").refused("Did you mean 'a100'")


def test_the_slurm_script_asks_for_the_most_gpus_that_stay_busy(plan):
    nodes = int(re.search(r"--nodes=(\d+)", (ROOT / "slurm/txl_large.sh").read_text())[1])
    scaling = plan("enwik8_24l")["estimated_scaling"]
    assert 8 * nodes == max(row["gpus"] for row in scaling if row["busy_share"] >= 0.9)


@pytest.mark.parametrize(
    "name", ["enwik8_18l", "enwik8_24l", "lm1b_18l", "lm1b_24l", "wt103_large"]
)
def test_a_large_preset_follows_the_plan_for_32_gpus(name, plan):
    found, config = plan(name, "--gpus", 32), load_config(name)
    assert config.checkpoint.every == config.eval.every == found["suggested_checkpoint_every"]
    assert config.eval.lanes == found["suggested_eval_lanes"]
    assert found["bytes_per_step"] <= 4.3 * found["parameters"] * 31 / 32


@pytest.mark.parametrize(
    "options",
    [
        *(f"engine.zero_stage={stage} engine.reduce_dtype=auto" for stage in range(4)),
        "engine.zero_stage=2 engine.offload=optimizer",
        "engine.name=fairscale engine.zero_stage=2",
    ],
)
def test_planned_bytes_are_the_counted_ones(options, plan, letters):
    planned, counted = planned_and_counted_bytes(options, plan, letters)
    assert planned == pytest.approx(counted, rel=0.01)


def test_muons_traffic_is_planned_too(plan, letters):
    """It is planned as a mean, since it depends on which rank owns which matrix."""
    planned, counted = planned_and_counted_bytes("optim.name=muon", plan, letters)
    assert planned == pytest.approx(counted, rel=0.05)


def planned_and_counted_bytes(options, plan, letters):
    settings = [*options.split(), "engine.precision=bf16", f"data.path={letters}", "log.every=1"]
    settings += ["model.n_layer=1", "model.d_model=64", "model.d_inner=2048"]
    settings += ["train.micro_batch_size=1", "train.tgt_len=2", "train.mem_len=2"]
    command = ["bench", "host", "--config", "demo", "--rounds", "1", "--json", *settings]
    total = json.loads(
        on_ranks(2, main, [*command, "train.batch_size=2"]).ok().out.splitlines()[-1]
    )
    planned = plan("demo", "--gpus", 2, *settings, "train.batch_size=4")["bytes_per_step"]
    return planned, total["bytes_sent"]


def test_the_size_of_a_checkpoint(plan, words, tmp_path):
    arguments = tiny_run(
        words, tmp_path, "train.steps=1", "model.d_inner=4096", "train.mem_len=999"
    )
    train(1, arguments).ok()
    written = sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*/*"))
    assert plan(*arguments, "--cpu")["checkpoint_gib"] * 2**30 == pytest.approx(written, rel=0.02)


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
    txl("plan", "ptb", "--gpus", 11).refused("at most 10")
    txl("plan", "--tflops", "nan").refused("--tflops must be from")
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


def test_it_lists_and_advises_only_what_replicas_allow(plan, txl):
    found = plan("enwik8_24l", "train.replicas=nodes", "--gpus", 16)
    assert found["valid_gpu_counts"] == [*range(1, 9), *range(16, 65, 8)]
    txl("plan", "enwik8_24l", "train.replicas=nodes", "--gpus", 9).refused("on each node")
    slow = ["enwik8_24l", "--gpus", 32, "--network", 25]
    assert "train.replicas=nodes" in str(plan(*slow)["warnings"])
    assert "replicas" not in str(plan(*slow, "engine.zero_stage=3")["warnings"])
