"""What owners do to run folders: copy, move, clear out, and start twice."""

import errno
import fcntl
import os
import shutil
import signal
import socket
from functools import partial

import pytest

from tests.support import faults
from tests.support.ranks import (
    start_training,
    train,
    wait_for_step,
)
from tests.support.samples import (
    assert_same_run,
    checkpoints,
    logged,
    steps_in_tensorboard,
    tiny_run,
)
from txl_dist import load
from txl_dist.checkpoint import run_lock
from txl_dist.config import load_config
from txl_dist.errors import UserError

ENDLESS = ["train.steps=1000000", "checkpoint.every=0"]


def test_a_moved_run_continues_from_its_folder_alone(straight, half_done, tmp_path):
    moved = shutil.copytree(half_done, tmp_path / "lr=0.01")
    train(2, [str(moved)]).ok()
    assert_same_run(moved, straight)
    assert checkpoints(half_done) == ["step-00000003", "step-00000006"]


@pytest.mark.parametrize("name", ["", "config.yaml", "checkpoints/step-00000003/config.yaml"])
def test_each_config_of_a_copied_run_means_the_copy(name, stopped, tmp_path):
    assert load_config(stopped / name).run.dir == str(stopped)
    (tmp_path / "mine.yaml").write_text(f"extends: run/{name}")
    assert load_config(tmp_path / "mine.yaml").run.dir == str(stopped)
    assert load_config(stopped / name, ["run.dir=other"]).run.dir == "other"


def test_a_users_own_config_beside_a_checkpoints_folder_is_no_run(txl, words, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("run: {dir: elsewhere}")
    assert load_config(tmp_path / "config.yaml").run.dir == "elsewhere"
    txl("train", words).refused("not a run folder", "data.path=")


def test_a_finished_run_says_so_and_is_left_as_it_is(straight, words, tmp_path):
    folder = shutil.copytree(straight, tmp_path / "run")
    assert "Trained nothing" in train(1, tiny_run(words, folder)).ok().out
    changed = train(1, tiny_run(words, folder, "optim.lr=0.5"))
    changed.refused("nothing was trained", "optim.lr was 0.01, now 0.5")
    for name in ("metrics.jsonl", "config.yaml"):
        assert (folder / name).read_text() == (straight / name).read_text()


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/step-00000006"])
def test_deleting_checkpoints_erases_no_log(deleted, half_done, stopped, words):
    shutil.rmtree(stopped / deleted)
    outcome = train(1, tiny_run(words, stopped, "optim.lr=0.02", "train.stop_at=4")).ok()
    (aside,) = (stopped / "set-aside").iterdir()
    assert "warning: The logs reach step 6" in outcome.err and str(aside) in outcome.err
    for name in ("metrics.jsonl", "config.yaml"):
        assert (aside / name).read_text() == (half_done / name).read_text()
    assert steps_in_tensorboard(aside, "train/loss") == list(range(1, 7))
    assert list(logged(stopped)) == [1, 2, 3, 4]


def test_a_second_job_is_refused_until_the_first_is_killed(words, tmp_path):
    arguments = tiny_run(words, tmp_path, *ENDLESS)
    with start_training(1, arguments, faults.slow_steps) as first:
        wait_for_step(tmp_path, 2)
        train(2, arguments).refused("in use", f"process {first.processes[0].pid}")
    train(1, [*arguments, "train.stop_at=2"]).ok()


def test_a_job_whose_folder_was_moved_stops_and_leaves_the_next_run_alone(words, tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    every_step = ["train.steps=1000000", "checkpoint.every=1", "checkpoint.keep=1"]
    with start_training(2, tiny_run(words, run, *every_step)) as first:
        wait_for_step(run, 5)
        for rank in (0, 1):
            first.signal(rank, signal.SIGSTOP)
        run.rename(moved)
        train(1, tiny_run(words, run, "train.steps=2", "checkpoint.every=1")).ok()
        before = contents(run)
        for rank in (0, 1):
            first.signal(rank, signal.SIGCONT)
        first.wait().refused("was moved or deleted", status=1)
    assert contents(run) == before
    train(1, [str(moved), "train.stop_at=12"]).ok()
    assert list(logged(moved)) == list(range(1, 13))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "names",
    [
        ("config.yaml", "checkpoints/last.ckpt"),
        ("checkpoints/step-00000009/model.pt",),
        ("metrics.jsonl",),
        ("tensorboard/events",),
    ],
)
def test_another_tools_folder_is_refused_and_left_as_it_is(names, words, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("model: theirs\n")
    before = contents(tmp_path)
    train(1, tiny_run(words, tmp_path)).refused("not a run folder")
    assert contents(tmp_path) == before


def test_a_url_is_no_output(straight, words, txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "s3://bucket/out"
    for command in [
        ["train", *tiny_run(words, url)],
        ["prepare", words.with_name("text.txt"), "--out", url],
        ["export", straight, "--out", url],
        ["eval", straight, "--per-token", url],
        *([name, straight, "--out", url] for name in ("generate", "features", "attention", "recl")),
    ]:
        txl(*command).refused("URL (s3:")
    with pytest.raises(UserError, match="URL"):
        load(straight).save(url)
    assert not list(tmp_path.iterdir())


def work_elsewhere(folder):
    os.chdir(folder / os.environ["RANK"])


def test_ranks_that_do_not_share_the_run_folder_are_refused(words, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    train(2, tiny_run(words, "run"), partial(work_elsewhere, tmp_path)).refused("all nodes share")


def test_the_lock_is_an_fcntl_one_that_outlasts_reads_of_its_file(tmp_path):
    with run_lock.lock_run_dir(tmp_path) as owner:
        assert run_lock.is_locked_by(tmp_path, owner)
        with (tmp_path / ".lock").open("r+") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def no_locks(descriptor):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("try_lock", [lambda descriptor: None, no_locks], ids=["local", "none"])
def test_where_locks_stay_on_a_node_the_owner_is_still_seen(try_lock, tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "try_lock", try_lock)
    monkeypatch.setattr(run_lock, "SECONDS_BETWEEN_TOUCHES", 0.02)
    monkeypatch.setattr(socket, "gethostname", iter(["a", "b", "c"]).__next__)
    with (
        run_lock.lock_run_dir(tmp_path) as owner,
        pytest.raises(UserError, match=r"in use .* on a"),
        run_lock.lock_run_dir(tmp_path),
    ):
        pass
    (tmp_path / ".lock").write_text(owner)  # as if it had died
    monkeypatch.setattr(run_lock, "SECONDS_WATCHED", 0.2)
    with run_lock.lock_run_dir(tmp_path) as owner:
        assert owner.endswith("on c")
