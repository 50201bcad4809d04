"""The real clients of Weights & Biases and MLflow: offline, on a local store, without telemetry."""

import json
import os
import sqlite3
import struct
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.ranks import train
from tests.support.samples import logged, tiny_run
from txl_dist.train.metrics import trackers


def offline(folder, store=None):
    sys.argv = ["txl", "train", "data.path=https://ann:hunter2@localhost/corpus"]
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    os.environ |= {f"WANDB_{kind}_DIR": f"{folder}/home" for kind in ("CACHE", "CONFIG", "DATA")}
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    os.environ["MLFLOW_TRACKING_URI"] = store or f"sqlite:///{folder}/mlflow.db"
    os.chdir(folder)


def wandb_history(path):
    """The rows in an offline run's file: LevelDB's log format, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        held += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            items, held = Record.FromString(held).history.item, b""
            yield {own.key or own.nested_key[0]: json.loads(own.value_json) for own in items}


@pytest.mark.slow
def test_both_get_each_step_once_in_one_run_across_restarts(words, tmp_path):
    run = tmp_path / "run"
    arguments = tiny_run(words, run, "log.trackers=[wandb,mlflow]", "eval.every=12")
    patch = partial(offline, tmp_path)
    train(1, [*arguments, "train.stop_at=7", "checkpoint.every=4"], patch).ok()
    (run / "checkpoints/step-00000007").rename(tmp_path / "lost")  # so it does three steps again
    assert "failed" not in train(2, [*arguments, "optim.clip=0.5"], patch).ok().err
    expected = {tag: logged(run, tag) for tag in ("train/loss", "valid/loss")}

    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        assert store.execute("select name, status from runs").fetchall() == [("run", "FINISHED")]
        assert ("train.mem_len", "9") in store.execute("select key, value from params")
        assert ("optim.clip", "0.5") in store.execute("select key, value from tags")
        in_mlflow = store.execute("select key, step, value from metrics order by step").fetchall()
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for path in files for row in wandb_history(path)]
    in_wandb = [(tag, row["step"], value) for row in rows for tag, value in row.items()]
    for points in (in_mlflow, in_wandb):
        assert {"optim/lr", "perf/tokens_per_s", "progress/tokens"} <= {own[0] for own in points}
        for tag, values in expected.items():
            steps, found = zip(*(own[1:] for own in points if own[0] == tag), strict=True)
            assert list(steps) == list(values) and found[-1] == pytest.approx(values[12])
    assert not any(
        b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_a_tracker_that_fails_does_not_stop_training(words, tmp_path):
    arguments = tiny_run(words, tmp_path / "run", "log.trackers=mlflow")
    done = train(1, arguments, partial(offline, tmp_path, "no-such-kind://store")).ok()
    assert done.err.count("mlflow failed") == 1 and len(logged(tmp_path / "run")) == 12


def test_a_tracker_catches_up_after_a_fault_and_is_not_waited_for_if_it_hangs(
    monkeypatch, tmp_path
):
    sent, faults, hangs, released = [], [OSError("down")] * 2, threading.Event(), threading.Event()

    class Client:
        def __init__(self, run):
            pass

        def send(self, step, values):
            if step == 1:
                raise ValueError("never accepted")
            if faults:
                raise faults.pop()
            if step == 5:
                hangs.set(), released.wait()
            sent.append(step)

        def finish(self, state):
            pass

    monkeypatch.setitem(trackers.CLIENTS, "wandb", Client)
    monkeypatch.setattr(trackers, "SECONDS_TO_RETRY", 0)
    tracker = trackers.Tracker("wandb", trackers.TrackedRun("id", tmp_path, {}))
    for step in range(1, 7):
        tracker.send(step, {})
    assert hangs.wait(60)
    tracker.close("FINISHED", seconds=0.1)
    assert sorted(sent) == [2, 3, 4]
    released.set()


@pytest.mark.parametrize("refused", [None, 2])
def test_a_tracker_says_at_the_end_if_it_lacks_a_step(refused, monkeypatch, tmp_path):
    def send(step, values):
        assert step != refused

    warnings = []
    client = SimpleNamespace(send=send, finish=lambda state: None)
    monkeypatch.setitem(trackers.CLIENTS, "wandb", lambda run: client)
    monkeypatch.setattr(trackers.log, "warning", warnings.append)
    tracker = trackers.Tracker("wandb", trackers.TrackedRun("id", tmp_path, {}))
    for step in (1, 2, 3):
        tracker.send(step, {})
    tracker.close("FINISHED", seconds=60)
    assert any("has not got all of the logs" in own for own in warnings) == bool(refused)


def test_a_tracker_that_is_not_installed_is_refused_before_training(
    words, txl, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    arguments = tiny_run(words, tmp_path, "log.trackers=wandb")
    txl("train", *arguments, "--dry-run").refused("txl_dist[wandb]")
