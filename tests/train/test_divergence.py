"""Non-finite gradients, spikes, runs that blow up, and going back from them."""

import math
import shutil
from functools import partial

import pytest
import torch

from tests.support import faults
from tests.support.ranks import (
    train,
)
from tests.support.samples import (
    assert_same_run,
    checkpoints,
    logged,
    saved_weights,
    steps_in_tensorboard,
    tiny_run,
)
from txl_dist.checkpoint.store import open_model
from txl_dist.config import load_config
from txl_dist.train.divergence import DivergedError, LossMonitor
from txl_dist.train.engines import spikes
from txl_dist.train.task import Task


@pytest.mark.parametrize(
    "options",
    [
        *(f"engine.zero_stage={stage} train.micro_batch_size=2" for stage in range(3)),
        "engine.zero_stage=3",
        "engine.precision=bf16",
        "engine.precision=bf16 engine.zero_stage=3",
        "engine.zero_stage=2 engine.offload=optimizer",
        "engine.name=fairscale engine.zero_stage=2",
    ],
)
def test_a_non_finite_step_is_skipped_everywhere_and_leaves_no_trace(options, words, tmp_path):
    arguments = tiny_run(words, tmp_path, *options.split(), "train.steps=6")
    train(2, arguments, partial(faults.poison, {4})).ok()
    assert [step for step, loss in logged(tmp_path).items() if loss is None] == [4]
    assert logged(tmp_path, "optim/skipped_steps") == {n: int(n >= 4) for n in range(1, 7)}
    saved = open_model(tmp_path)
    assert saved.training["engine"]["updates"] == 5
    for kind in ("weights", "exp_avg_sq", "memory"):
        assert all(tensor.isfinite().all() for tensor in saved.tensors(kind).values())


def test_a_run_that_keeps_diverging_stops_and_keeps_its_last_good_checkpoint(words, tmp_path):
    settings = ["train.max_skipped_steps=5", "checkpoint.every=2", "checkpoint.keep=1"]
    patch = partial(faults.poison, range(7, 99))
    outcome = train(2, tiny_run(words, tmp_path, *settings), patch)
    outcome.refused("diverged", "up to step 11", "run.resume_from=4", status=1)
    assert checkpoints(tmp_path) == ["step-00000004", "step-00000006"]
    assert all(math.isfinite(weight.sum()) for weight in saved_weights(tmp_path).values())


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        *((f"optim.lr=1e38 engine.zero_stage={n}", "non-finite gradients") for n in (0, 1, 3)),
        ("optim.lr=10 train.divergence_steps=3", "its loss has stayed above"),
        ("optim.lr=10 log.every=100", "the weights of step 12 give a loss"),
        ("optim.lr=10 train.steps=7", "the weights of step 7 give a loss"),
    ],
)
def test_a_run_that_blows_up_can_go_back(options, mention, straight, stopped, words):
    settings = ["train.max_skipped_steps=3", "checkpoint.every=1", "checkpoint.keep=1"]
    arguments = tiny_run(words, stopped, *settings, "train.micro_batch_size=8")
    for _ in range(2):  # the same command again is no success either
        outcome = train(1, [*arguments, *options.split()])
        outcome.refused("diverged", "run.resume_from=6", status=1)
        assert mention in outcome.err or _
    assert len(checkpoints(stopped)) == 2 and checkpoints(stopped)[0] == "step-00000006"
    blown_up = logged(stopped)

    train(1, [*arguments, "run.resume_from=6"]).ok()
    assert logged(stopped) == pytest.approx(logged(straight), abs=1e-4)
    assert checkpoints(stopped) == ["step-00000012"]
    (aside,) = (stopped / "set-aside").iterdir()
    assert logged(aside) == blown_up and len(checkpoints(aside)) == 1


def test_export_refuses_weights_that_are_not_finite(stopped, words, txl, tmp_path):
    train(1, tiny_run(words, stopped, "optim.lr=1e39", "train.stop_at=7")).ok(1)
    last = stopped / "checkpoints/step-00000007"
    txl("export", last, "--out", tmp_path / "model").refused("infinity or a NaN")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_diverged_run_gives_its_last_good_weights(half_done, stopped, words, txl, tmp_path):
    train(1, tiny_run(words, stopped, "optim.lr=10", "log.every=100")).ok(1)
    assert checkpoints(stopped)[-1] == "step-00000012"
    said = "last good checkpoint, step-00000006"
    for command in (["eval", "--json"], ["generate", "--greedy"]):
        found, good = (txl(command[0], run, command[1]).ok() for run in (stopped, half_done))
        assert said in found.err and found.out[:40] == good.out[:40]
    assert said in txl("export", stopped, "--out", tmp_path / "model").ok().err
    tuned = tiny_run(words, tmp_path / "tuned", f"run.init_from={stopped}", "optim.lr=1e-20")
    assert said in train(1, [*tuned, "train.steps=1"]).ok().err
    for name in ("model", "tuned"):
        torch.testing.assert_close(saved_weights(tmp_path / name), saved_weights(half_done))


def test_a_rewind_and_a_skip_happen_once_however_often_the_job_restarts(stopped, words, tmp_path):
    earlier = open_model(stopped / "checkpoints/step-00000003").training["first_lane_offset"]
    in_one_go = shutil.copytree(stopped, tmp_path / "in one go")
    request = ["run.resume_from=3", "run.skip_steps=10"]
    train(1, tiny_run(words, in_one_go, *request)).ok()
    assert open_model(in_one_go).training["first_lane_offset"] == earlier + (10 + 9) * 6

    train(1, tiny_run(words, stopped, *request, "train.stop_at=4")).ok()
    assert open_model(stopped).memory(range(8)).filled.tolist() == [6] * 8  # only the new text
    train(1, tiny_run(words, stopped, *request, "train.stop_at=6")).ok()
    assert load_config(stopped).run == load_config(None, [f"run.dir={stopped}"]).run
    assert "Resuming from step 6" in train(1, [str(stopped), "train.stop_at=9"]).ok().err
    assert "Resuming from step 9" in train(1, tiny_run(words, stopped, *request)).ok().err
    assert_same_run(stopped, in_one_go)
    assert steps_in_tensorboard(stopped, "train/loss") == list(range(1, 13))

    again = train(1, tiny_run(words, stopped, "run.resume_from=3", "optim.lr=0.02", "--dry-run"))
    again.refused("no checkpoint of step 3", "6, 9, 12")


def test_the_monitor_forgives_a_rise_that_passes_and_not_one_that_stays(capsys):
    config = load_config("demo", ["model.vocab_size=256", "train.divergence_steps=50"])
    monitor = LossMonitor(config.train, 10, 256)
    curve = [5.5, *[0.8] * 60, 3.5, 3.5, 0.9, 2.0, *[3.5] * 6]  # at last, what unigrams give
    healthy = []
    for number, loss in enumerate(curve, 1):
        monitor.check_loss(10 * (number - 1))
        monitor.observe(10 * number, loss)
        healthy.append(monitor.is_healthy)
    assert healthy == [True] * 61 + [False, False, True] + [False] * 7
    with pytest.raises(DivergedError, match="from step 660 to 710"):
        monitor.check_loss(710)
    assert capsys.readouterr().err.count("has blown up") == 2
    with pytest.raises(DivergedError):
        monitor.check_last_weights(710, 3.5)


def test_ordinary_text_after_repetitive_text_is_no_blow_up():
    monitor = LossMonitor(load_config("demo").train, 10, 256)
    for number, loss in enumerate([5.5, *[0.2] * 100, *[1.6] * 100], 1):
        monitor.observe(10 * number, loss)
        assert monitor.history.blown_up_at is None
    monitor.check_last_weights(2010, 1.6)


def test_spikes_are_far_outside_the_recent_norms_and_a_lasting_rise_is_accepted():
    detector = spikes.SpikeDetector(6, torch.device("cpu"))
    norms = (0.1 * torch.randn(400)).exp()
    norms[[5, 200, 210, 220, 230]] = torch.tensor([50, 1.6, 1e4, torch.inf, 1e3])
    norms[370:] *= 10
    found = []
    for step, norm in enumerate(norms):
        found += [step] * bool(detector.is_spike(norm))
        detector.add(norm)
    assert found[:3] == [210, 230, 370] and found[-1] < 375


def spike_at_step_6():
    spikes.FEWEST = 4
    now, losses = [], Task.losses
    for rank in range(3):
        faults.at_step(6, partial(now.append, 1), rank)
        faults.at_step(7, now.clear, rank)

    def spiked(*inputs, **options):
        found, memory = losses(*inputs, **options)
        return found | {"spike": found["loss"] * (1000 if now else 0)}, memory

    Task.losses = spiked


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, "engine.zero_stage=1"),
        (1, "engine.zero_stage=0"),
        (2, "engine.zero_stage=3"),
        (2, "engine.zero_stage=2 engine.offload=optimizer"),
        (2, "engine.name=fairscale"),
    ],
)
def test_a_spike_is_skipped_alike_everywhere_and_after_a_restart(ranks, options, words, tmp_path):
    settings = ["optim.spike_threshold=6", "checkpoint.every=1"]
    arguments = tiny_run(words, tmp_path, *settings, *options.split())
    train(1, [*arguments, "train.stop_at=4"], spike_at_step_6).ok()
    err = train(ranks, [*arguments, "train.stop_at=7"], spike_at_step_6).ok().err
    assert err.count("step 6: skipped 1 update(s) for a spike") == 1
    assert logged(tmp_path, "optim/skipped_steps") == {n: int(n >= 6) for n in range(1, 8)}
    before, after, later = (tmp_path / "checkpoints" / name for name in checkpoints(tmp_path))
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(
            saved_weights(after, kind), saved_weights(before, kind), rtol=0, atol=0
        )
    assert not saved_weights(later)["u_and_v"].equal(saved_weights(after)["u_and_v"])
    assert open_model(later).training["engine"]["updates"] == 6
