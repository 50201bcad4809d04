"""Impossible sizes get one message, and quickly."""

import tracemalloc

import pytest
import torch

from tests.support.samples import ROOT, tiny_run
from txl_dist.config.limits import LIMITS
from txl_dist.inference.language_model import LanguageModel

MODEL = ROOT / "tests/frozen/v1/export"


@pytest.mark.parametrize("key", LIMITS)
def test_a_size_past_its_limit_is_refused(key, txl):
    needed = ["model.positions=rotary"] * (key == "model.sink_len")
    txl("train", f"{key}={LIMITS[key] + 6}", *needed, "--dry-run").refused(key, f"{LIMITS[key]:,}")


@pytest.mark.parametrize(
    "sizes",
    [
        "model.d_model=1e6 model.d_inner=1e6",
        "train.tgt_len=1000 train.mem_len=1e7 model.n_layer=100 train.micro_batch_size=1",
        "eval.every=5 eval.mem_len=1e7 model.n_head=1000 model.d_head=100",
    ],
)
def test_a_run_that_could_never_fit_is_refused(sizes, letters, txl, tmp_path):
    txl("train", *tiny_run(letters, tmp_path, *sizes.split()), "--dry-run").refused("GiB")


@pytest.mark.parametrize("command", ["eval", "generate", "attention", "recl"])
def test_every_command_refuses_an_impossible_memory(command, txl):
    txl(command, MODEL, "eval.mem_len=1e9").refused("eval.mem_len", "limit")


def test_too_many_samples_are_refused_and_a_failed_allocation_is_one_message(txl, monkeypatch):
    txl("generate", MODEL, "eval.mem_len=1e7", "--samples", "6e4").refused("GiB", "samples")
    monkeypatch.setattr(LanguageModel, "prompt_ids", lambda *_: torch.empty(2**50))
    txl("generate", MODEL).refused("Out of memory", status=1)


def test_a_long_prompt_is_not_held_in_memory_and_unknown_words_are_named(txl, tmp_path):
    peaks = []
    for lines in (1, 1000, 4000):  # the first run imports
        (tmp_path / "prompt").write_text(("w1 " * 1000 + "\n") * lines + "zebra w2")
        tracemalloc.start()
        warning = (
            txl("generate", MODEL, "--prompt-file", tmp_path / "prompt", "--tokens=1").ok().err
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert "'zebra'" in warning
    assert peaks[2] < 1.3 * peaks[1]
