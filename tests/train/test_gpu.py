"""Whole runs on a real GPU. The kernel's own tests also use one where they find it."""

import json

import pytest
import torch

from tests.support import ranks as jobs
from tests.support.samples import assert_same_run, logged, tiny_run
from txl_dist.attention.fused import trial
from txl_dist.check import fast_paths
from txl_dist.cluster.group import join
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import load_config

pytestmark = pytest.mark.gpu
WIDER = ["model.d_model=64", "model.d_head=64", "train.tgt_len=70", "train.mem_len=90"]


def untuned():
    trial.CANDIDATES = ()  # test_kernel.py tries them all


def train(size, arguments):
    return jobs.train(size, arguments, untuned)


def ranks():
    return min(torch.cuda.device_count(), 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "engine",
    [
        *(f"engine.zero_stage={n}" for n in range(4)),
        "engine.name=fairscale",
        "engine.offload=optimizer",
    ],
)
def test_16_bits_with_the_kernel_track_plain_fp32(engine, precision, words, tmp_path):
    common = [*WIDER, "model.dropout=0", "model.dropatt=0", "optim.lr=1e-3"]
    plain = ["engine.precision=fp32", "model.attention=plain", "engine.compile=false"]
    train(1, tiny_run(words, tmp_path / "plain", *common, *plain)).ok()
    fast = [engine, f"engine.precision={precision}", "model.attention=triton"]
    train(ranks(), tiny_run(words, tmp_path / "fast", *common, *fast)).ok()
    skipped = logged(tmp_path / "fast", "optim/skipped_steps")
    expected = {n: loss for n, loss in logged(tmp_path / "plain").items() if not skipped.get(n - 1)}
    assert {n: logged(tmp_path / "fast")[n] for n in expected} == pytest.approx(expected, rel=1e-2)
    assert skipped[12] < 6


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_deterministic_run_resumes_bit_for_bit(precision, words, tmp_path):
    settings = [
        *WIDER,
        "run.deterministic=true",
        f"engine.precision={precision}",
        "model.attention=triton",
    ]
    for name, stop in [("straight", 12), ("stopped", 5), ("stopped", 12)]:
        train(ranks(), tiny_run(words, tmp_path / name, *settings, f"train.stop_at={stop}")).ok()
    assert_same_run(tmp_path / "stopped", tmp_path / "straight")


@pytest.mark.parametrize(
    "options",
    [
        "engine.zero_stage=0",
        "engine.zero_stage=2 train.micro_batch_size=1",
        "eval.every=5 optim.spike_threshold=6",
        "compress.cmem_len=5 train.tgt_len=72 train.within_documents=true model.dropword=0.1",
        "optim.name=muon optim.update_every=2 optim.update_every_after=8",
        "model.activation_checkpointing=true",
    ],
)
def test_cuda_graphs_pass_their_check_and_track_plain_steps(options, words, tmp_path):
    for graphs in ("true", "false"):
        settings = [*WIDER, *options.split(), "optim.lr=1e-3", f"engine.cuda_graphs={graphs}"]
        outcome = train(ranks(), tiny_run(words, tmp_path / graphs, *settings)).ok()
        assert "run slower" not in outcome.err
    assert logged(tmp_path / "true") == pytest.approx(logged(tmp_path / "false"), rel=1e-2)


def test_a_replay_skips_overflows_and_moves_the_loss_scale(words, tmp_path):
    options = [*WIDER, "engine.precision=fp16", "optim.lr=0.3", "optim.warmup_steps=0"]
    assert "run slower" not in train(1, tiny_run(words, tmp_path, *options)).ok().err
    skipped = logged(tmp_path, "optim/skipped_steps")
    assert 0 < skipped[12] < 12
    assert logged(tmp_path, "optim/loss_scale") == {n: 2**16 / 2**k for n, k in skipped.items()}


def check_fast_paths(preset):
    with join(get_rank_info()) as group:
        finding = fast_paths.check_training(fast_paths.shrunk(load_config(preset)), group)
    assert finding.problem is None and "triton attention, compiled" in finding.summary


@pytest.mark.parametrize("preset", ["enwik8_24l", "lm1b_24l"])
def test_a_presets_fast_paths_match_plain_fp32_at_its_full_width(preset):
    assert "run slower" not in jobs.on_ranks(1, check_fast_paths, preset).ok().err


def test_the_defaults_train_evaluate_and_generate(words, txl, tmp_path):
    outcome = jobs.train(1, tiny_run(words, tmp_path, *WIDER, "eval.every=12")).ok()
    assert "failed its check" not in outcome.err and "run slower" not in outcome.err
    report = json.loads(txl("eval", tmp_path, "--json", "eval.precision=fp32").ok().out)
    assert report["loss"] == pytest.approx(logged(tmp_path, "valid/loss")[12], rel=1e-2)
    generated = txl("generate", tmp_path, "--tokens", 20).ok()
    assert generated.out and "warning" not in generated.err
