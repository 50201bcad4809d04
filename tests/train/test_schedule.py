import shutil

import pytest
import torch

from tests.support.ranks import train
from tests.support.samples import assert_same_run, checkpoints, logged, tiny_run
from txl_dist.config import OptimConfig
from txl_dist.config.schedule import learning_rate, points_past_the_end


def rates(steps, **settings):
    return [learning_rate(OptimConfig(lr=1, **settings), n, steps) for n in range(1, steps + 1)]


def test_cosine_after_the_warm_up_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    annealing, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.1), []
    for _ in range(10):
        expected += annealing.get_last_lr()
        optimizer.step()
        annealing.step()
    assert rates(12, warmup_steps=2, min_lr=0.1) == pytest.approx([0.5, 1, *expected])


def test_the_other_schedules():
    assert rates(4, warmup_steps=2, schedule="constant") == [0.5, 1, 1, 1]
    assert rates(16, warmup_steps=4, schedule="inv_sqrt")[3::12] == [1, 0.5]
    assert rates(2, warmup_steps=4) == [0.25, 0.5]


def test_wsd_holds_then_decays_linearly():
    assert rates(10, warmup_steps=2, schedule="wsd", decay_share=0.4) == pytest.approx(
        [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    )
    assert rates(3, schedule="wsd", decay_steps=2, min_lr_ratio=0.2) == pytest.approx([1, 1, 0.6])
    assert rates(3, schedule="wsd", decay_share=0) == [1, 1, 1]


def test_a_warm_up_that_is_too_long_is_reported_with_the_highest_rate_reached():
    settings = {"warmup_steps": 100, "schedule": "wsd", "decay_share": 0.7}
    (warning,) = points_past_the_end(OptimConfig(lr=1, **settings), 56)
    assert warning.endswith(f"only to {max(rates(56, **settings)):.2g}.")


def test_every_point_past_the_end_is_named(txl, words, tmp_path):
    late = ["warmup_steps=50", "decay_steps=20", "average_after=12", "update_every_after=99"]
    arguments = tiny_run(words, tmp_path, "optim.update_every=2", *(f"optim.{key}" for key in late))
    warnings = txl("train", *arguments, "--dry-run").ok().err
    assert all(f"With train.steps=12, optim.{key}" in warnings for key in late)
    assert "warning" not in txl("train", *tiny_run(words, tmp_path), "--dry-run").ok().err


def test_a_wsd_run_is_extended_and_branched_as_if_planned(words, tmp_path):
    def run(name, steps, *more):
        settings = ["optim.schedule=wsd", "optim.decay_steps=3", "checkpoint.keep=1"]
        return train(1, tiny_run(words, tmp_path / name, *settings, f"train.steps={steps}", *more))

    run("long", 12).ok()
    run("short", 8, "checkpoint.every=1").ok()
    assert "step-00000005" in checkpoints(tmp_path / "short")
    branch = f"run.branch_from={tmp_path}/short/checkpoints/step-00000005"
    run("branch", 12, branch, "train.stop_at=7").ok()
    run("long", 13, branch).refused("did not branch from")
    run("other", 12, f"run.branch_from={tmp_path}/short").refused("not a checkpoint")

    rate_jumps = run("short", 12, "--dry-run").ok().err
    assert "from 0.0033 to 0.01" in rate_jumps and "run.resume_from=5" in rate_jumps
    run("short", 12, "checkpoint.every=1").ok()  # ignoring that advice must not delete step 5
    assert "warning" not in run("short", 12, "run.resume_from=5").ok().err
    assert_same_run(tmp_path / "short", tmp_path / "long")
    shutil.rmtree(tmp_path / "short")
    run("branch", 12, branch).ok()
    assert logged(tmp_path / "branch").items() < logged(tmp_path / "long").items()
    assert list(logged(tmp_path / "branch")) == list(range(6, 13))
