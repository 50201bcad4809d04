"""Following a job: its printed lines, its logs and `txl status`."""

import json
import re
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.support.ranks import start_training, train, wait_for_step
from tests.support.samples import logged, saved_weights, steps_in_tensorboard, tiny_run
from txl_dist.cli import status


def test_each_step_save_and_validation_has_its_line_and_its_times(stopped, words):
    options = ["log.every=2", "eval.every=9", "checkpoint.every=3"]
    printed = train(2, tiny_run(words, stopped, *options)).ok().err
    lines = re.findall(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d step (\d+)(.*)", printed, re.MULTILINE)
    pattern = r"/12: loss (\S+) .* lr (\S+) +norm (\S+) .* tokens/s +\d:\d\d:\d\d left"
    steps = {
        int(step): found.groups() for step, rest in lines if (found := re.match(pattern, rest))
    }
    assert {8, 10, 12} <= steps.keys()
    for step, values in steps.items():
        tags = ("train/loss", "optim/lr", "optim/grad_norm")
        expected = [logged(stopped, tag)[step] for tag in tags]
        assert list(map(float, values)) == pytest.approx(expected, rel=5e-3)
    for event in (": saved", ": valid"):
        assert {step for step, rest in lines if rest.startswith(event)} >= {"9", "12"}

    assert logged(stopped, "perf/save_s").keys() <= logged(stopped).keys()
    wall = logged(stopped, "progress/wall_s")
    assert list(wall.values()) == sorted(wall.values())  # across the restart too
    assert logged(stopped, "progress/tokens") == {step: 48 * step for step in wall}
    for tag in ("progress/wall_s", "perf/save_s", "perf/valid_s"):
        assert max(logged(stopped, tag)) >= 10
        assert steps_in_tensorboard(stopped, tag) == list(logged(stopped, tag))
    board = EventAccumulator(str(stopped / "tensorboard")).Reload()
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    shown = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (shown["optim.lr"].number_value, shown["optim.name"].string_value) == (0.01, "adam")


def test_layer_norms_are_the_same_on_every_engine(words, tmp_path):
    engines = ["engine.zero_stage=0", "engine.zero_stage=2", "engine.zero_stage=3"]
    found = []
    for number, engine in enumerate([*engines, "engine.name=fairscale"]):
        folder = tmp_path / str(number)
        options = ["log.layer_norms=true", "train.steps=2", "checkpoint.every=1", "optim.name=muon"]
        train(2 if number else 1, tiny_run(words, folder, engine, *options)).ok()
        records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        last = [record for record in records if "train/loss" in record][-1]
        found.append({tag: value for tag, value in last.items() if "_norm/" in tag})
        assert found[-1] == pytest.approx(found[0], rel=1e-4)
    gradients = [value for tag, value in found[-1].items() if tag.startswith("grad")]
    assert torch.tensor(gradients).norm() == pytest.approx(last["optim/grad_norm"], rel=1e-5)
    weights = saved_weights(folder / "checkpoints/step-00000001")
    layer = torch.cat([x.flatten() for name, x in weights.items() if name.startswith("layers.1.")])
    assert found[-1]["weight_norm/layer_01"] == pytest.approx(layer.norm().item(), rel=1e-5)


def test_status_tells_running_stopped_and_finished_apart(
    straight, stopped, words, txl, tmp_path, monkeypatch
):
    live = tmp_path / "[red]live"
    with start_training(1, tiny_run(words, live, "train.steps=100000", "eval.every=2")) as job:
        wait_for_step(live, 4)
        runs = json.loads(txl("status", straight, stopped, live, "--json").ok().out)
        job.signal(0, signal.SIGKILL)
    assert [run["state"] for run in runs] == ["finished", "stopped", "running"]
    assert [run["step"] for run in runs[:2]] == [12, 6]
    assert runs[2]["best_loss"] == logged(live, "valid/loss")[runs[2]["best_step"]]
    assert runs[0]["seconds_left"] == 0 < runs[2]["seconds_left"]
    assert runs[2]["differences"] == {
        "train.steps": 100000, "train.stop_at": None, "eval.every": 2, "checkpoint.every": 250,
    }  # fmt: skip
    table = txl("status", live, words).ok().out
    assert "stopped" in table and "[red]live" in table
    assert "train.steps=100000" in txl("status", straight, live).ok().out
    monkeypatch.setattr(status, "MOST_KEYS", 1)
    assert "keys, which --json lists" in txl("status", straight, live).ok().out
    txl("status", words).refused("not a run folder")
    txl("status", words / "absent").refused("does not exist", "queued")


def test_a_short_run_without_validation_prints_its_loss(words, tmp_path):
    printed = train(1, tiny_run(words, tmp_path, "train.steps=3", "log.every=10")).ok().err
    assert f"loss {logged(tmp_path)[3]:.4f}" in printed
