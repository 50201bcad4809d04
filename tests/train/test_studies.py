"""Budgets, what a start records of itself, and `txl compare`."""

import csv
import json
import math
import shutil
import statistics
import subprocess

import pytest
import torch

from tests.support.ranks import train
from tests.support.samples import ROOT, logged, tiny_run
from txl_dist import Corpus
from txl_dist.config import load_config


def with_budget(corpus, folder, *budget):
    return [own for own in tiny_run(corpus, folder) if "train.steps" not in own] + list(budget)


def test_a_budget_in_tokens_or_epochs_becomes_steps(words, txl, tmp_path):
    size = len(Corpus(words).split("train"))
    steps = math.ceil(0.05 * size / 48)
    planned = txl("plan", *with_budget(words, tmp_path, "train.epochs=0.05"), "--json").ok().out
    assert json.loads(planned)["steps"] == steps
    assert json.loads(planned)["passes"] == {str(words): steps * 48 / size}
    assert "48 passes" in txl("plan", *with_budget(words, tmp_path, "train.epochs=48")).ok().out

    first = train(1, with_budget(words, tmp_path, "train.epochs=0.05", "train.stop_at=2")).ok()
    assert f"makes {steps * 48 / size:.3g} passes" in first.err
    longer = with_budget(words, tmp_path, "train.epochs=0.05", "train.tgt_len=12")
    train(1, longer).refused("train.tgt_len was 6")
    assert "keeps" not in train(1, with_budget(words, tmp_path, "train.epochs=0.05")).ok().err
    assert max(logged(tmp_path)) == steps
    train(1, [str(tmp_path), "train.tokens=1e3"]).ok()  # which extends it
    assert logged(tmp_path, "progress/tokens")[21] == 1008 and max(logged(tmp_path)) == 21

    txl("plan", "train.tokens=9", "train.steps=9").refused("train.steps and train.tokens")
    (tmp_path / "a.yaml").write_text("train: {epochs: 2, steps: 3}")
    txl("plan", tmp_path / "a.yaml").refused("train.epochs and train.steps")
    (tmp_path / "a.yaml").write_text("extends: demo\ntrain: {epochs: 2}")
    assert load_config(tmp_path / "a.yaml", ["train.steps=5"]).train.epochs is None


def test_each_start_records_its_command_code_and_hardware_and_no_password(words, site, tmp_path):
    site.files |= {path.name: path.read_bytes() for path in words.iterdir()}
    url = site.url.replace("://", "://ann:hunter2@")
    arguments = tiny_run(url, tmp_path / "run", f"data.cache_dir={tmp_path}/cache")
    train(1, [*arguments, "train.stop_at=3"]).ok()
    train(2, arguments).ok()
    text = (tmp_path / "run/starts.jsonl").read_text()
    first, second = map(json.loads, text.splitlines())
    assert "hunter2" not in text and f"data.path={site.url}" in first["command"]
    assert first["command"].startswith("txl train ") and first["command"].endswith("stop_at=3")
    assert (first["step"], second["step"], second["hardware"]["world_size"]) == (0, 3, 2)
    assert first["libraries"]["torch"] == torch.__version__
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (first["commit"] or "").removesuffix("-dirty") == head.stdout.strip()


def test_runs_that_differ_only_in_their_seed_are_compared_as_a_group(words, txl, tmp_path):
    def run(mem_len, seed, *more):
        folder = tmp_path / f"m{mem_len}-s{seed}"
        settings = [f"train.mem_len={mem_len}", f"run.seed={seed}", "eval.every=4", *more]
        train(1, tiny_run(words, folder, *settings, "eval.sample_tokens=0")).ok()
        return folder

    long = [run(10, 1), run(10, 2, "checkpoint.keep=1", "log.every=5")]
    short = [run(2, 1), run(2, 2, "train.stop_at=9")]
    for folder in long:  # whether or not that step's training is logged too
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        assert [row["progress/tokens"] for row in rows if "valid/loss" in row] == [192, 384, 576]

    shown = txl("compare", *long, *short, long[0], words, "--out", tmp_path / "out").ok()
    assert "step 8 of 12" in shown.err and "not run folders" in shown.err
    with (tmp_path / "out/table.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [(row["train.mem_len"], row["runs"]) for row in table] == [("2", "2"), ("10", "2")]
    for row, group, step in zip(table, (short, long), (8, 12), strict=True):
        losses = [logged(folder, "valid/loss")[step] for folder in group]
        expected = statistics.mean(losses), statistics.stdev(losses)
        assert (float(row["loss_mean"]), float(row["loss_std"])) == pytest.approx(expected)
        assert "{:.4f} ± {:.4f}".format(*expected) in shown.out
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {
        "loss_by_tokens.png",
        "loss_by_time.png",
    }

    txl("compare", *long, shutil.copytree(long[0], tmp_path / "copy")).refused("the same seed")
    record = json.loads((long[1] / ".record.json").read_text()) | {"diverged": "It blew up."}
    (long[1] / ".record.json").write_text(json.dumps(record))
    row = json.loads(txl("compare", *long, "--json").ok().out)
    assert (row["runs"], row["diverged"], row["loss_std"]) == (1, 1, None)
    (long[0] / "metrics.jsonl").write_text("")
    txl("compare", *long).refused(long[0], "no validation")
