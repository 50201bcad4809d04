"""Signals, dead and stuck ranks, and faults in validation, in the logs and in the data."""

import itertools
import os
import shutil
import signal
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch

from tests.support import faults, samples
from tests.support.ranks import (
    start_training,
    steps_logged,
    train,
    wait_for_step,
    wait_until,
)
from tests.support.samples import (
    assert_same_run,
    checkpoints,
    logged,
    steps_in_tensorboard,
    tiny_run,
)
from txl_dist.checkpoint.store import CheckpointStore, open_model
from txl_dist.cluster.progress import ProgressCounter
from txl_dist.cluster.rank_info import RankInfo
from txl_dist.cluster.rendezvous import start_process_group
from txl_dist.data.prepare import pipeline
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.streams import Stream
from txl_dist.train import validation
from txl_dist.train.loader import LaneLoader
from txl_dist.train.metrics.writers import LogWriter
from txl_dist.train.task import Task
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


def signal_during_validation():
    read = Stream.read
    Stream.read = lambda *arguments: (os.kill(os.getpid(), signal.SIGTERM), read(*arguments))[1]


def test_validation_cut_short_by_a_signal_is_done_on_resume(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "eval.every=12")
    train(2, arguments, signal_during_validation).ok(75)
    assert open_model(tmp_path).training["step"] == 12 and logged(tmp_path, "valid/loss") == {}
    train(2, arguments).ok()
    assert logged(tmp_path, "valid/loss") == {12: open_model(tmp_path).training["valid_loss"]}


@pytest.mark.parametrize(
    ("name", "victim", "ranks"), [("SIGKILL", 0, 2), ("SIGKILL", 2, 4), ("SIGSTOP", 1, 2)]
)
def test_a_dead_or_frozen_rank_ends_the_job_and_is_named(name, victim, ranks, words, tmp_path):
    with start_training(ranks, tiny_run(words, tmp_path, *ENDLESS, "run.timeout_s=5")) as job:
        wait_for_step(tmp_path, 2)
        job.signal(victim, getattr(signal, name))
        outcome = job.wait(set(range(ranks)) - {victim}).ok(1)
    assert outcome.err.count(f"lost contact with rank {victim} on ") == ranks - 1
    assert "Traceback" not in outcome.err


def never_return():
    time.sleep(10**6)


def hang(owner, method, rank):
    if os.environ["RANK"] == str(rank):
        setattr(owner, method, lambda *arguments, **options: never_return())


@pytest.mark.parametrize(
    ("ranks", "patch", "mentions"),
    [
        (3, partial(faults.at_step, 3, never_return, 1), ["Stuck: rank 1 on", "in step 2"]),
        (2, partial(hang, Stream, "read", 0), ["Stuck: rank 0 on", "validation of step 4"]),
        (1, partial(hang, CheckpointStore, "newest_first", 0), ["Stuck: rank 0 on", "start-up"]),
    ],
    ids=["step", "validation", "start-up"],
)
def test_a_stuck_rank_ends_the_job_and_is_named(ranks, patch, mentions, words, tmp_path):
    arguments = tiny_run(words, tmp_path, "run.timeout_s=5", "eval.every=4")
    outcome = train(ranks, arguments, patch).refused(*mentions, status=1)
    assert "never_return" in outcome.err and ", rank" not in outcome.err
    if "validation of step 4" in mentions:
        assert checkpoints(tmp_path) == ["step-00000004"]


def test_start_up_may_take_long_while_its_code_runs_and_a_step_may_not():
    counter = ProgressCounter()
    with counter.watched(5):
        samples = [counter.sample(), counter.sample()]
        counter.is_starting = False
        samples += [counter.sample(), counter.sample()]
    assert samples[0] < samples[1] == samples[2] == samples[3]


def test_nccl_gets_the_timeout(monkeypatch):
    monkeypatch.setattr(torch.distributed, "init_process_group", started := mock.Mock())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    start_process_group(RankInfo(), torch.device("cuda"), timedelta(seconds=7))
    assert started.call_args.args == ("nccl",)
    assert started.call_args.kwargs["timeout"] == timedelta(seconds=7)


def slow_down_rank_1():
    losses = Task.losses
    if os.environ["RANK"] == "1":
        Task.losses = lambda *inputs, **options: (time.sleep(0.5), losses(*inputs, **options))[1]


def test_the_slowest_rank_is_logged(words, tmp_path):
    arguments = tiny_run(words, tmp_path, "train.steps=3")
    train(2, arguments, slow_down_rank_1).ok()
    assert logged(tmp_path, "perf/slowest_rank")[3] == 1
    assert (
        logged(tmp_path, "perf/slowest_step_s")[3]
        > logged(tmp_path, "perf/slowest_rank_lag_s")[3]
        > 0
    )


def rank_1_dies_in(function):
    if os.environ["RANK"] == "1":
        setattr(torch.distributed, function, lambda *arguments, **options: os._exit(9))


@pytest.mark.parametrize(
    ("function", "mention"),
    [("TCPStore", "rank(s) 1 never arrived"), ("init_process_group", "could not connect")],
)
def test_a_rank_that_dies_while_connecting_leaves_none_waiting(function, mention, words, tmp_path):
    arguments = tiny_run(words, tmp_path, "run.timeout_s=5")
    with start_training(2, arguments, partial(rank_1_dies_in, function)) as job:
        job.wait([0]).refused(mention, status=1)


def test_a_damaged_shard_stops_all_ranks_after_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_TOKENS", 20)
    corpus = samples.prepared(tmp_path, "word")
    arguments = tiny_run(corpus, tmp_path / "run", *ENDLESS)
    train(2, [*arguments, "train.stop_at=1"]).ok()
    ahead = open_model(tmp_path / "run").training["first_lane_offset"] // 320 + 2
    shards = sorted(corpus.glob("train-*.tar"))
    shard = shards[ahead % len(shards)]
    shard.write_bytes(shard.read_bytes()[::-1])
    train(2, arguments).refused(shard)
    assert open_model(tmp_path / "run").training["step"] == steps_logged(tmp_path / "run") > 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [("valid-000000.tar", lambda b: b[::-1]), ("train-000000.tar", lambda b: b[:9])],
)
def test_what_would_fail_later_is_refused_at_the_start(name, damage, words, tmp_path):
    corpus = shutil.copytree(words, tmp_path / "corpus")
    (corpus / name).write_bytes(damage((corpus / name).read_bytes()))
    train(2, tiny_run(corpus, tmp_path / "run", "eval.every=6", "--dry-run")).refused(name)


def overwrite(path):
    path.write_bytes(path.read_bytes()[::-1])


def test_a_corpus_that_changes_under_the_run_is_noticed(straight, words, tmp_path):
    shard = shutil.copytree(words, tmp_path / "corpus") / "train-000000.tar"
    arguments = tiny_run(shard.parent, tmp_path / "run")
    change = partial(faults.at_step, 4, partial(overwrite, shard))
    train(2, arguments, change).refused(shard, "has changed")
    assert open_model(tmp_path / "run").training["step"] == steps_logged(tmp_path / "run") < 12
    overwrite(shard)
    train(2, arguments, partial(faults.at_step, 9, shard.touch)).ok()  # the same bytes will do
    assert_same_run(tmp_path / "run", straight)


def stall_at(step, flag):
    batch = LaneLoader.batch

    def stalling(self, asked):
        if asked == step and os.environ["RANK"] == "1":
            flag.touch()
            never_return()
        return batch(self, asked)

    LaneLoader.batch = stalling


def test_a_read_that_stalls_costs_no_step(words, tmp_path):
    folder, flag = tmp_path / "run", tmp_path / "stalled"
    late_updates = tiny_run(words, folder, "optim.update_every=3")
    with start_training(2, late_updates, partial(stall_at, 5, flag)) as job:
        wait_until(flag.exists, "the stall")
        wait_for_step(folder, 3)
        time.sleep(0.5)  # so that rank 0 is in a collective, where its handler cannot run
        job.signal(0, signal.SIGTERM)
        assert "Stopped at step 3 on SIGTERM" in job.wait().ok(75).err
    outcome = train(2, [*late_updates, "run.timeout_s=6"], partial(stall_at, 9, flag))
    outcome.refused("Gave up waiting for the data of step 7 for rank 1", status=1)
    assert checkpoints(folder) == ["step-00000003", "step-00000006"] and steps_logged(folder) == 6


def test_a_stop_is_obeyed_while_the_server_stalls_at_the_start(site, words, tmp_path):
    site.files |= {path.name: path.read_bytes() for path in words.iterdir()}
    site.faults["valid-000000.tar"].append("stall")
    with start_training(1, tiny_run(site.url, tmp_path / "run", "eval.every=6")) as job:
        wait_until(lambda: not site.faults["valid-000000.tar"], "the request")
        job.signal(0, signal.SIGTERM)
        job.wait().refused("Stopped on SIGTERM, while waiting for the corpus", status=75)


def fail_around_training():
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError("no room")

    read, calls = Stream.read, itertools.count()
    if os.environ["RANK"] == "1":  # in its first validation
        Stream.read = lambda *arguments: read(*arguments) if next(calls) else fail()
    LanguageModel.stream = validation.observe = torch.profiler.profile.export_chrome_trace = fail


def test_faults_in_validation_samples_and_traces_are_warnings(straight, words, tmp_path):
    settings = ["eval.every=6", "eval.lanes=2", "log.attention=true", "log.profile_at=2"]
    err = train(2, tiny_run(words, tmp_path, *settings), fail_around_training).ok().err
    for warning in ("Step 6 was not validated", "No sample", "Attention was not", "No profiler"):
        assert err.count(f"warning: {warning}") == 1
    assert "rank 1" in err and list(logged(tmp_path, "valid/loss")) == [12]
    assert_same_run(tmp_path, straight)


def test_logs_that_cannot_be_written_catch_up(run_dir, tmp_path, capsys):
    logs = LogWriter(run_dir, 0)
    metrics = tmp_path / "metrics.jsonl"
    metrics.unlink()
    metrics.symlink_to("/dev/full")
    for step in (1, 2):
        logs.scalars(step, {"x": 0.5})
    metrics.unlink()
    logs.scalars(3, {"x": 0.5})
    assert list(logged(tmp_path, "x")) == steps_in_tensorboard(tmp_path, "x") == [1, 2, 3]
    assert capsys.readouterr().err.count("No space left on device") == 1
