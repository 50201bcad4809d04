"""Signals, deaths, bad numbers, bad disks and bad shards."""

import math
import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.support import faults, samples
from tests.support.ranks import (
    command,
    start_training,
    steps_logged,
    train,
    wait_for_step,
    wait_until,
)
from tests.support.samples import assert_same_run, logged, saved_weights, tiny_run
from txl_dist.checkpoint.store import open_model
from txl_dist.data.prepare import pipeline
from txl_dist.inference.streams import Stream
from txl_dist.train.trainer import Trainer

ENDLESS = ["train.steps=1000000", "checkpoint.every=0"]


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 1), ("SIGINT", 0), ("SIGUSR1", 1)])
def test_a_signal_to_one_rank_makes_all_save_and_exit(name, rank, words, tmp_path):
    with start_training(2, tiny_run(words, tmp_path, *ENDLESS)) as job:
        wait_for_step(tmp_path, 2)
        job.signal(rank, getattr(signal, name))
        outcome = job.wait().ok(75)
    assert outcome.err.count(f"on {name}.") == 1
    assert open_model(tmp_path).training["step"] == steps_logged(tmp_path)


def fail_in_step(number, signalled):
    step = Trainer.train_step

    def failing(self, flags):
        note = step(self, flags)
        if self.state.step == number:
            if signalled:
                signal.raise_signal(signal.SIGTERM)
            raise ChildProcessError("the compiler was killed")
        return note

    Trainer.train_step = failing


@pytest.mark.parametrize(
    ("step", "signalled", "status"), [(1, True, 75), (1, False, 1), (2, True, 1)]
)
def test_a_failure_counts_as_a_stop_only_if_a_signal_cut_the_first_step_short(
    step, signalled, status, words, tmp_path
):
    outcome = train(1, tiny_run(words, tmp_path), partial(fail_in_step, step, signalled))
    assert "the compiler was killed" in outcome.ok(status).err


def test_a_save_on_request_does_not_stop_the_run(words, tmp_path):
    with start_training(2, tiny_run(words, tmp_path, *ENDLESS)):
        wait_for_step(tmp_path, 2)
        (tmp_path / "save-now").touch()
        wait_until(lambda: any(tmp_path.glob("checkpoints/step-*")), "the save")
        wait_for_step(tmp_path, steps_logged(tmp_path) + 3)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1 and not (tmp_path / "save-now").exists()


def signal_during_validation():
    read = Stream.read
    Stream.read = lambda *arguments: (os.kill(os.getpid(), signal.SIGTERM), read(*arguments))[1]


def test_validation_cut_short_by_a_signal_is_done_on_resume(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "eval.every=12")
    train(2, arguments, signal_during_validation).ok(75)
    assert open_model(tmp_path).training["step"] == 12 and logged(tmp_path, "valid/loss") == {}
    train(2, arguments).ok()
    assert logged(tmp_path, "valid/loss") == {12: open_model(tmp_path).training["valid_loss"]}


@pytest.mark.parametrize(("name", "victim"), [("SIGKILL", 0), ("SIGKILL", 1), ("SIGSTOP", 1)])
def test_a_dead_or_frozen_rank_ends_the_job(name, victim, words, tmp_path):
    with start_training(2, tiny_run(words, tmp_path, *ENDLESS, "run.timeout_s=5")) as job:
        wait_for_step(tmp_path, 2)
        job.signal(victim, getattr(signal, name))
        job.wait([1 - victim]).refused("lost contact", status=1)


def rank_1_dies_while_connecting():
    if os.environ["RANK"] == "1":
        torch.distributed.init_process_group = lambda *arguments, **options: os._exit(9)


def test_a_rank_that_dies_while_connecting_leaves_none_waiting(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "run.timeout_s=5")
    with start_training(2, arguments, rank_1_dies_while_connecting) as job:
        job.wait([0]).refused("could not connect", status=1)


def test_a_second_job_is_refused_until_the_first_is_killed(words, tmp_path):
    arguments = tiny_run(words, tmp_path, *ENDLESS)
    with start_training(1, arguments, faults.slow_steps) as first:
        wait_for_step(tmp_path, 2)
        train(2, arguments).refused("in use", f"process {first.processes[0].pid}")
    train(1, [*arguments, "train.stop_at=2"]).ok()


def work_elsewhere(folder):
    os.chdir(folder / os.environ["RANK"])


def test_ranks_that_do_not_share_the_run_folder_are_refused(words, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    train(2, tiny_run(words, "run"), partial(work_elsewhere, tmp_path)).refused("all nodes share")


@pytest.mark.parametrize(
    "options",
    [
        *(f"engine.zero_stage={stage}" for stage in range(4)),
        "engine.precision=bf16",
        "engine.precision=bf16 engine.zero_stage=3",
        "engine.zero_stage=2 engine.offload=optimizer",
        "engine.name=fairscale engine.zero_stage=2",
    ],
)
def test_a_non_finite_step_is_skipped_everywhere_and_leaves_no_trace(options, words, tmp_path):
    train(2, tiny_run(words, tmp_path, *options.split()), partial(faults.poison, {4})).ok()
    assert [step for step, loss in logged(tmp_path).items() if loss is None] == [4]
    assert logged(tmp_path, "optim/skipped_steps") == {n: int(n >= 4) for n in range(1, 13)}
    saved = open_model(tmp_path)
    assert saved.training["engine"]["updates"] == 11
    for kind in ("weights", "exp_avg_sq", "memory"):
        assert all(tensor.isfinite().all() for tensor in saved.tensors(kind).values())


def test_a_run_that_keeps_diverging_stops_and_keeps_its_last_good_checkpoint(words, tmp_path):
    settings = ["train.max_skipped_steps=5", "checkpoint.every=1", "checkpoint.keep=1"]
    outcome = train(2, tiny_run(words, tmp_path, *settings), partial(faults.poison, range(4, 99)))
    outcome.refused("diverged", "step 3 is kept", status=1)
    assert open_model(tmp_path).training["step"] == 3
    assert all(math.isfinite(weight.sum()) for weight in saved_weights(tmp_path).values())


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_save_of_corrupt_weights_displaces_no_good_checkpoint(stage, words, tmp_path):
    settings = ["train.max_skipped_steps=3", "checkpoint.every=1", "checkpoint.keep=1"]
    arguments = tiny_run(words, tmp_path, *settings, f"engine.zero_stage={stage}")
    train(1, [*arguments, "train.stop_at=4"]).ok()
    train(1, [*arguments, "optim.lr=1e30"]).refused("step 5 is kept", "remove it", status=1)
    patient = train(1, [*arguments, "train.max_skipped_steps=50", "train.stop_at=7"]).ok()
    assert "The last 2 update(s)" in patient.err
    for step in (5, 7):
        shutil.rmtree(tmp_path / "checkpoints" / f"step-{step:08d}")
    assert "Resuming from step 4" in train(1, arguments).ok().err
    assert logged(tmp_path, "optim/skipped_steps")[12] == 0
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000012"]


def limit_file_size_on_rank_1():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def test_a_write_that_fails_on_one_rank_harms_no_checkpoint(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.keep=1")
    train(2, [*arguments, "train.stop_at=4"]).ok()
    train(2, arguments, limit_file_size_on_rank_1).refused("Step 12 was not saved", status=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    open_model(tmp_path).verify()


@pytest.mark.parametrize("free_bytes", [0, 60_000])
def test_a_full_disk(free_bytes, words, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if command("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk).statuses != [0]:
        pytest.skip("needs the right to mount a small file system")
    try:
        arguments = tiny_run(words, disk / "run", "checkpoint.keep=1")
        train(2, [*arguments, "train.stop_at=4"]).ok()
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
        train(2, arguments).refused("No space left on device", status=1)
        (disk / "filler").unlink()
        assert "Resuming from step 4" in train(2, arguments).ok().err
        train(2, tiny_run(words, tmp_path / "straight")).ok()
        assert_same_run(disk / "run", tmp_path / "straight")
    finally:
        command("umount", disk).ok()


def test_a_damaged_shard_stops_all_ranks_after_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_TOKENS", 20)
    corpus = samples.prepared(tmp_path, "word")
    arguments = tiny_run(corpus, tmp_path / "run", *ENDLESS)
    train(2, [*arguments, "train.stop_at=1"]).ok()
    ahead = open_model(tmp_path / "run").training["first_lane_offset"] // 320 + 2
    shards = sorted(corpus.glob("train-*.tar"))
    shard = shards[ahead % len(shards)]
    os.truncate(shard, 2048)
    train(2, arguments).refused(shard)
    assert open_model(tmp_path / "run").training["step"] == steps_logged(tmp_path / "run") > 1
