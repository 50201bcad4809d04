"""The three promises: exact at the same layout, the same up to rounding at any other."""

import os
import random
import shutil
import time
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import (
    EventAccumulator as LiveAccumulator,
)

from tests.support import faults, samples
from tests.support.ranks import start_training, steps_logged, train, wait_until
from tests.support.samples import (
    assert_same_run,
    checkpoints,
    logged,
    saved_weights,
    steps_in_tensorboard,
    tiny_run,
)
from txl_dist.checkpoint.store import CheckpointStore, open_model
from txl_dist.train.metrics.writers import LogWriter

KILLS = int(os.environ.get("TXL_TEST_KILLS", "4"))
SPOILT = ["optim.lr=3", "train.divergence_ratio=0"]


def test_sigkill_at_random_moments_changes_nothing(words, tmp_path):
    steps = 10 * KILLS
    settings = [
        f"train.steps={steps}",
        "checkpoint.every=2",
        "eval.every=7",
        "eval.valid_tokens=99",
    ]
    folder, rng, kills_in_saves = tmp_path / "run", random.Random(0), 0

    def partials():
        return set(folder.glob("checkpoints/.*partial*"))

    for kill in range(KILLS):
        goal = steps_logged(folder) + 1
        with start_training(2, tiny_run(words, folder, *settings), faults.slow_steps) as job:
            wait_until(lambda goal=goal: steps_logged(folder) >= goal, "progress")
            if kill % 2:
                wait_until(partials, "a save")
            time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.3))
            job.kill()
        kills_in_saves += bool(partials())
    assert kills_in_saves > 0

    assert "Resuming from step" in train(2, tiny_run(words, folder, *settings)).ok().err
    train(2, tiny_run(words, tmp_path / "straight", *settings)).ok()
    assert_same_run(folder, tmp_path / "straight")
    assert logged(folder, "valid/loss") == logged(tmp_path / "straight", "valid/loss")
    assert steps_in_tensorboard(folder, "train/loss") == list(range(1, steps + 1))
    assert not partials() and not (folder / "set-aside").exists()


@pytest.mark.parametrize(
    "options",
    [
        "engine.precision=bf16 engine.zero_stage=0",
        "engine.precision=bf16 engine.zero_stage=1 optim.weight_decay=0.1 train.mem_len=0",
        "engine.precision=bf16 engine.zero_stage=3",
        "engine.precision=bf16 engine.name=fairscale",
        "engine.precision=fp16 engine.zero_stage=2 engine.offload=optimizer",
        "engine.precision=fp16 engine.name=fairscale engine.zero_stage=2",
    ],
)
def test_a_stop_and_resume_is_exact(options, words, tmp_path):
    skip_one_step = partial(faults.poison, {3} if "fp16" in options else ())
    for name, stop in [("straight", 8), ("stopped", 5), ("stopped", 8)]:
        arguments = tiny_run(words, tmp_path / name, *options.split(), f"train.stop_at={stop}")
        outcome = train(2, arguments, skip_one_step).ok()
    assert "Resuming from step 5" in outcome.err
    for name in ("stopped", "straight"):
        assert ("fp16" in options) == (1 < logged(tmp_path / name, "optim/loss_scale")[8] < 2**16)
    if "fp16" not in options:  # where a logged loss is null
        assert_same_run(tmp_path / "stopped", tmp_path / "straight")
    ends = [open_model(tmp_path / name) for name in ("stopped", "straight")]
    assert ends[0].training == ends[1].training
    for kind in ("weights", "exp_avg", "exp_avg_sq", "memory"):
        torch.testing.assert_close(*(dict(end.tensors(kind)) for end in ends), rtol=0, atol=0)


def test_one_run_moves_between_sizes_stages_and_engines(straight, words, tmp_path):
    legs = [
        (1, 2, "engine.zero_stage=0"),
        (3, 4, "engine.zero_stage=2"),
        (5, 6, "engine.zero_stage=3"),
        (3, 8, "engine.name=fairscale engine.zero_stage=1"),
        (5, 10, "engine.name=deepspeed"),
        (1, 12, "engine.zero_stage=2"),
    ]
    times = {}
    for ranks, stop, engine in legs:
        train(ranks, tiny_run(words, tmp_path, *engine.split(), f"train.stop_at={stop}")).ok()
        # No timing repeats itself, so these steps were not run again.
        assert times.items() <= logged(tmp_path, "perf/step_s").items()
        times = logged(tmp_path, "perf/step_s")
        moments = tmp_path.glob(f"checkpoints/step-{stop:08d}/exp_avg-*")
        assert len({path.name.split("-")[1] for path in moments}) == ranks  # all of them write
    assert logged(tmp_path) == pytest.approx(logged(straight), abs=1e-4)
    torch.testing.assert_close(saved_weights(tmp_path), saved_weights(straight), rtol=0, atol=1e-4)


def test_with_compression_and_late_updates_stops_wait_and_resumes_are_exact(words, tmp_path):
    settings = ["compress.cmem_len=5", "optim.update_every=3", "optim.update_every_after=4"]
    settings += ["checkpoint.every=3", "checkpoint.keep=9"]
    train(2, tiny_run(words, tmp_path / "straight", *settings)).ok()
    assert checkpoints(tmp_path / "straight") == [f"step-{step:08d}" for step in (3, 7, 10, 12)]
    assert (
        "Trained 7 of"
        in train(2, tiny_run(words, tmp_path / "a", *settings, "train.stop_at=5")).ok().out
    )
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(2, tiny_run(words, tmp_path / "a", *settings), partial(faults.signal_at, 8)).ok(75)
    assert open_model(tmp_path / "a").training["step"] == 10
    train(2, tiny_run(words, tmp_path / "a", *settings)).ok()
    assert_same_run(tmp_path / "a", tmp_path / "straight")

    train(3, tiny_run(words, tmp_path / "b", *settings, "engine.zero_stage=2")).ok()
    for tag in ("train/loss", "auxiliary/compression"):
        assert logged(tmp_path / "b", tag) == pytest.approx(logged(tmp_path / "a", tag), abs=1e-4)
    train(1, tiny_run(words, tmp_path / "b", *settings, "compress.rate=2")).refused("compress was")


def test_the_micro_batch_size_changes_nothing_but_rounding(words, tmp_path):
    dropouts = ["model.dropword=0.1", "model.dropout_in=0.2", "model.dropout_out=0.3"]
    for name, size, stop in [("a", 1, 6), ("b", 8, 6), ("c", 4, 4), ("c", 1, 6)]:
        sizes = [f"train.micro_batch_size={size}", f"train.stop_at={stop}"]
        train(1, tiny_run(words, tmp_path / name, *dropouts, *sizes)).ok()
    for name in "bc":
        assert logged(tmp_path / name) == pytest.approx(logged(tmp_path / "a"), abs=1e-4)


def test_auto_keeps_the_micro_batch_size_until_the_ranks_change(straight, stopped, words):
    train(2, tiny_run(words, stopped, "train.micro_batch_size=2", "train.stop_at=7")).ok()
    for ranks, stop, size in [(2, 9, 2), (3, 12, 3)]:
        settings = ["train.micro_batch_size=auto", f"train.stop_at={stop}"]
        train(ranks, tiny_run(words, stopped, *settings)).ok()
        assert open_model(stopped).training["micro_batch_size"] == size
    assert logged(stopped) == pytest.approx(logged(straight), abs=1e-4)


def test_a_start_that_saves_nothing_deletes_nothing(stopped, words):
    train(1, tiny_run(words, stopped, "train.stop_at=6", "checkpoint.keep=1")).ok()
    assert checkpoints(stopped) == ["step-00000003", "step-00000006"]


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ("model.n_layer=3", "model.n_layer was 2, now 3"),
        ("train.batch_size=4", "train.batch_size was 8, now 4"),
        ("data.path=OTHER", "corpus"),
        ("run.init_from=OTHER", "started from random weights"),
        ("train.steps=5", "past train.steps=5"),
    ],
)
def test_a_change_that_breaks_the_state_is_refused(change, mention, stopped, words, tmp_path):
    other = samples.prepared(tmp_path / "other", "word", seed=1)
    before = (stopped / "config.yaml").read_text()
    train(2, tiny_run(words, stopped, change.replace("OTHER", str(other)))).refused(mention)
    assert (stopped / "config.yaml").read_text() == before and steps_logged(stopped) == 6


def test_other_changes_are_reported_and_the_lanes_go_on(stopped, words, tmp_path):
    before = open_model(stopped).training["first_lane_offset"]
    moved = shutil.copytree(words, tmp_path / "moved")
    changes = ["train.tgt_len=4", "train.mem_len=5", "run.seed=9", "optim.schedule=constant"]
    outcome = train(2, tiny_run(moved, stopped, *changes)).ok()
    assert "train.tgt_len was 6, now 4" in outcome.err
    assert logged(stopped, "optim/lr")[12] == 0.01
    assert open_model(stopped).training["first_lane_offset"] == before + 6 * 4


@pytest.mark.parametrize("victim", ["exp_avg-00001-000.safetensors", "manifest.json", "vocab.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(victim, straight, stopped, words):
    path = stopped / "checkpoints" / "step-00000006" / victim
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    outcome = train(2, tiny_run(words, stopped, "checkpoint.every=3")).ok()
    assert outcome.err.count(str(path)) == 1 and "Resuming from step 3" in outcome.err
    assert_same_run(stopped, straight)
    assert checkpoints(stopped)[0].startswith("damaged-step-00000006")


def test_with_only_damaged_checkpoints_the_run_does_not_start_over(stopped, words):
    for path in stopped.glob("checkpoints/*/weights-00000-*"):
        path.unlink()
    train(2, tiny_run(words, stopped)).refused("No valid checkpoint")
    assert steps_logged(stopped) == 6


def test_the_newest_and_the_best_are_kept(words, tmp_path):
    settings = ["checkpoint.every=2", "checkpoint.keep=2", "eval.every=3"]
    train(1, tiny_run(words, tmp_path, *settings, "train.stop_at=3")).ok()
    train(1, tiny_run(words, tmp_path, *settings, *SPOILT)).ok()
    assert checkpoints(tmp_path) == ["step-00000003", "step-00000010", "step-00000012"]
    assert CheckpointStore(tmp_path).best().name == "step-00000003"


def test_losses_under_other_eval_settings_do_not_compete(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.keep=1", "eval.every=3")
    train(1, [*arguments, "train.stop_at=3", "eval.valid_tokens=400"]).ok()
    train(1, [*arguments, *SPOILT, "eval.valid_tokens=50000"]).ok()
    earlier, *later = logged(tmp_path, "valid/loss").values()
    best = open_model(tmp_path, best=True).training["valid_loss"]
    assert earlier < best == min(later) and checkpoints(tmp_path)[0] == "step-00000003"


def test_init_from_takes_the_exact_weights_and_nothing_else(straight, words, letters, tmp_path):
    settings = [f"run.init_from={straight}", "optim.lr=0", "train.steps=2", "engine.precision=bf16"]
    train(2, tiny_run(words, tmp_path / "a", *settings)).ok()
    torch.testing.assert_close(
        saved_weights(tmp_path / "a"), saved_weights(straight), rtol=0, atol=0
    )
    assert open_model(tmp_path / "a").training["engine"]["updates"] == 2
    respelt = f"run.init_from={straight}/../{straight.name}/"
    train(1, tiny_run(words, tmp_path / "a", *settings, respelt, "--dry-run")).ok()
    train(1, tiny_run(letters, tmp_path / "b", *settings)).refused("different vocabularies")
    train(1, tiny_run(words, tmp_path / "b", *settings, "model.d_inner=9")).refused("d_inner")


def test_a_tensorboard_that_stays_open_through_restarts_shows_each_step_once(run_dir):
    board = LiveAccumulator(str(run_dir.path / "tensorboard"))
    for resumed, last in ((0, 6), (3, 7), (5, 8)):
        logs = LogWriter(run_dir, resumed)
        for step in range(resumed + 1, last + 1):
            logs.scalars(step, {"x": 0.5})
        assert [event.step for event in board.Reload().Tensors("x")] == list(range(1, last + 1))


def test_logs_torn_by_a_kill_are_repaired(run_dir, tmp_path):
    logs = LogWriter(run_dir, 0)
    for step in (1, 2, 3):
        logs.write(b"{}\n", "metrics.jsonl")  # a line from elsewhere
        logs.scalars(step, {"x": 0.5})
    for path in (tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()):
        os.truncate(path, path.stat().st_size - 1)
    LogWriter(run_dir, 3).scalars(4, {"x": 0.5})
    assert list(logged(tmp_path, "x")) == steps_in_tensorboard(tmp_path, "x") == [1, 2, 4]
