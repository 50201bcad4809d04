"""Saves in the background, and saves that fail."""

import errno
import os
import resource
import shutil
import time
from functools import partial

import pytest
import torch

from tests.support import faults
from tests.support.ranks import (
    command,
    start_training,
    steps_logged,
    train,
    wait_for_checkpoint,
    wait_for_step,
)
from tests.support.samples import (
    assert_same_run,
    checkpoints,
    logged,
    saved_weights,
    tiny_run,
)
from txl_dist.checkpoint import checkpointer
from txl_dist.checkpoint.store import open_model
from txl_dist.train.validation import Validator


def test_a_save_on_request_does_not_stop_the_run(words, tmp_path):
    with start_training(2, tiny_run(words, tmp_path, "train.steps=1000000", "checkpoint.every=0")):
        wait_for_step(tmp_path, 2)
        (tmp_path / "save-now").touch()
        wait_for_checkpoint(tmp_path)
        wait_for_step(tmp_path, steps_logged(tmp_path) + 3)
    assert len(checkpoints(tmp_path)) == 1 and not (tmp_path / "save-now").exists()


@pytest.mark.parametrize("key", ["every_s", "every_minutes"])
def test_saving_by_the_clock(key, words, tmp_path):
    settings = ["checkpoint.every=0", f"checkpoint.{key}=1e-9", "train.steps=3"]
    train(1, tiny_run(words, tmp_path, *settings)).ok()
    assert checkpoints(tmp_path) == ["step-00000001", "step-00000002", "step-00000003"]


def write_only_after_step_9(folder):
    write = checkpointer.write_tensors

    def held_back(*arguments):
        if os.environ["RANK"] == "1" and steps_logged(folder) < 9:
            wait_for_step(folder, 9)
            assert not any(folder.glob("checkpoints/step-*"))
        return write(*arguments)

    checkpointer.write_tensors = held_back
    # A start's first validation would wait for the save.
    Validator.has_run = property(lambda _: True, lambda *_: None)


def test_steps_go_on_during_a_write_which_holds_its_own_step(half_done, words, tmp_path):
    settings = ["checkpoint.every=6", "run.timeout_s=30", "eval.every=6"]
    arguments = tiny_run(words, tmp_path, *settings)
    train(2, arguments, partial(write_only_after_step_9, tmp_path)).ok()
    training = open_model(tmp_path / "checkpoints/step-00000006").training
    assert training["valid_loss"] == logged(tmp_path, "valid/loss")[6]
    for kind in ("weights", "exp_avg", "exp_avg_sq", "memory"):
        ours = saved_weights(tmp_path / "checkpoints/step-00000006", kind)
        torch.testing.assert_close(ours, saved_weights(half_done, kind), rtol=0, atol=0)


def test_a_written_save_is_committed_though_a_rank_then_hangs(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.every=4", "run.timeout_s=5")
    hang = partial(faults.at_step, 5, partial(time.sleep, 10**6), 1)
    train(2, arguments, hang).refused("Stuck: rank 1", status=1)
    assert checkpoints(tmp_path) == ["step-00000004"]
    open_model(tmp_path).verify()


def fail_at_first():
    """The write of step 3 on rank 1, the commit of step 6, and the first try at the last step."""
    write, manifest, failed = checkpointer.write_tensors, checkpointer.write_manifest, set()

    def failing(function, steps, folder, *arguments):
        if (step := int(folder.name[6:14])) in steps - failed:
            failed.add(step)
            raise OSError(errno.EIO, "Input/output error")
        return function(folder, *arguments)

    checkpointer.write_manifest = partial(failing, manifest, {6})
    if os.environ["RANK"] == "1":
        checkpointer.write_tensors = partial(failing, write, {3, 12})


def test_a_failed_save_is_reported_and_loses_nothing(straight, words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.every=3", "run.timeout_s=30")
    err = train(2, arguments, fail_at_first).ok().err
    assert all(err.count(f"warning: The save of step {step} failed") == 1 for step in (3, 6, 12))
    assert checkpoints(tmp_path) == ["step-00000009", "step-00000012"]
    assert_same_run(tmp_path, straight)


def fail_once():
    write = checkpointer.write_manifest

    def fail(*arguments):
        checkpointer.write_manifest = write
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpointer.write_manifest = fail


def test_a_best_checkpoint_whose_first_save_failed_is_saved_again(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.every=0", "eval.every=6")
    assert "step 6 failed" in train(2, arguments, fail_once).ok().err
    training = open_model(tmp_path / "checkpoints/step-00000006").training
    assert training["valid_loss"] == logged(tmp_path, "valid/loss")[6]


def test_a_run_whose_saves_all_fail_does_not_train_on_for_nothing(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "checkpoint.every=1", "train.steps=1000")
    train(2, arguments, fail_under_the_slurm_script).refused("Step 10 was not saved", status=3)


def fail_under_the_slurm_script():
    os.environ["TXL_MARK_FINAL_ERRORS"] = "1"
    limit_file_size_on_rank_1()


def limit_file_size_on_rank_1():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def test_a_last_write_that_keeps_failing_harms_no_checkpoint(stopped, words):
    arguments = tiny_run(words, stopped, "checkpoint.keep=1", "run.timeout_s=15")
    train(2, arguments, limit_file_size_on_rank_1).refused("Step 12 was not saved", status=1)
    assert checkpoints(stopped) == ["step-00000003", "step-00000006"]
    open_model(stopped).verify()


@pytest.mark.parametrize("free_bytes", [0, 60_000])
def test_a_full_disk(free_bytes, half_done, straight, words, tmp_path):
    if command("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path).statuses != [0]:
        pytest.skip("needs the right to mount a small file system")
    try:
        folder = shutil.copytree(half_done, tmp_path / "run")
        arguments = tiny_run(words, folder, "checkpoint.keep=1", "run.timeout_s=15")
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - free_bytes))
        train(2, arguments).refused("No space left on device", status=1)
        (tmp_path / "filler").unlink()
        assert "Resuming from step 6" in train(2, arguments).ok().err
        assert_same_run(folder, straight)
    finally:
        command("umount", tmp_path).ok()
