"""`txl train` as a user meets it: its outputs, and its answers to mistakes."""

import json
import math
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.ranks import command, free_port, train
from tests.support.samples import ROOT, logged, tiny_run
from txl_dist.config import load_config

TAGS = """train/loss train/ppl valid/loss valid/ppl optim/lr optim/grad_norm optim/loss_scale
optim/skipped_steps perf/tokens_per_s perf/step_s perf/data_wait_s perf/mfu perf/peak_memory_gib
perf/slowest_step_s perf/slowest_rank perf/slowest_rank_lag_s perf/save_s perf/valid_s
valid/bpb valid/tokens progress/wall_s progress/tokens progress/left_s"""


@pytest.fixture(scope="module")
def run(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(2, tiny_run(words, folder, "log.every=5", "eval.every=8")).ok()


def test_both_logs_hold_every_tag(run):
    folder, _ = run
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert sorted(board.Tags()["scalars"]) == sorted(TAGS.split())
    for tag in TAGS.split():
        points = {event.step: event.value for event in board.Scalars(tag)}
        expected = [8, 12] if "valid" in tag else [10, 12] if "save" in tag else [5, 10, 12]
        assert list(points) == (
            [5, 8, 10, 12] if tag in ("progress/wall_s", "progress/tokens") else expected
        )
        assert points == pytest.approx(logged(folder, tag))
    assert logged(folder, "train/ppl")[5] == pytest.approx(math.exp(logged(folder)[5]))
    assert b"n_layer: 2" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def test_one_rank_prints_and_the_config_is_saved(run):
    folder, outcome = run
    assert outcome.out.count("tensorboard --logdir") == outcome.out.count("Validation: ") == 1
    assert outcome.err.count("parameters") == 1
    assert load_config(folder / "config.yaml").model.vocab_size > 150


def test_eval_of_the_final_weights_repeats_the_last_validation(run, txl):
    score = json.loads(txl("eval", run[0], "--json").ok().out)
    assert score["loss"] == pytest.approx(logged(run[0], "valid/loss")[12], abs=1e-6)
    assert score["bits_per_token"] == pytest.approx(score["loss"] / math.log(2))


@pytest.mark.parametrize(
    ("mistake", "mention"),
    [
        ("train.stesp=3", "Did you mean 'train.steps'"),
        ("--frobnicate", "unrecognized arguments"),
        ("train.batch_size=1", "run on at most 1"),
        ("run.resume_from=5", "no checkpoint of step 5"),
        ("model.cutoffs=[10,5000]", "beyond the vocabulary"),
        ("data.path=/no/such/corpus", "txl prepare"),
        ("data.path=null", "data.path is not set"),
        ("train.tgt_len=5000", "too small"),
        ("run.dir=/dev/null/run", "/dev/null"),
    ],
)
def test_a_mistake_gets_one_message_and_no_rank_hangs(mistake, mention, words, tmp_path):
    train(2, tiny_run(words, tmp_path, mistake)).refused(mention)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("content", "mentions"),
    [
        ('{"zero_optimization": {"stage": 2}}', ["zero_optimization.stage", "engine.zero_stage"]),
        ('{"optimizer": {"type": "Adam"}}', ["optimizer", "optim.name"]),
        ('{"zero_optimization": {"stag": 1}}', ["stag"]),
        ('{"zero_optimization": true}', ["must be an object"]),
        ('{"data_types": {"grad_accum_dtype": "float"}}', ["grad_accum_dtype", "fp32, bf16"]),
        ('{"communication_data_type": "float"}', ["communication_data_type", "fp32, bf16"]),
        ("{oops", ["not valid JSON"]),
    ],
)
def test_a_bad_deepspeed_config(content, mentions, words, tmp_path):
    (tmp_path / "ds.json").write_text(content)
    arguments = tiny_run(words, tmp_path, "--deepspeed_config", tmp_path / "ds.json")
    train(2, arguments).refused(*mentions)


def test_a_dry_run_writes_nothing(txl, words, tmp_path):
    arguments = tiny_run(words, tmp_path / "run", "train.micro_batch_size=auto", "--dry-run")
    outcome = txl("train", *arguments).ok()
    assert "n_layer: 2" in outcome.out and "1 micro-batch(es) x 8 lane(s)" in outcome.err
    assert not (tmp_path / "run").exists()


def test_the_default_command_trains_the_demo(tmp_path):
    launch = ["deepspeed", "--master_port", free_port(), ROOT / "launch" / "train.py"]
    outcome = command(*launch, "train.steps=3", "eval.valid_tokens=500", cwd=tmp_path).ok()
    assert "bpc" in outcome.out and "tensorboard --logdir runs/demo" in outcome.out
    assert list(logged(tmp_path / "runs" / "demo", "valid/bpc")) == [3]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "manifest.json"])
def test_a_folder_with_files_of_its_own_is_left_alone(name, words, tmp_path):
    (tmp_path / name).write_text("mine")
    train(1, tiny_run(words, tmp_path)).refused("not a run folder", name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def as_under_open_mpi():
    os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"


def test_a_local_rank_that_is_not_the_devices_number(words, tmp_path):
    train(1, tiny_run(words, tmp_path, "train.steps=1"), as_under_open_mpi).ok()
