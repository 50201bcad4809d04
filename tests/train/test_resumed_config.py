"""A resumed run keeps its config. A key changes only when the user sets it."""

import json

import pytest

from tests.support.ranks import train
from tests.support.samples import checkpoints, logged, tiny_run
from txl_dist.config import load_config
from txl_dist.config.resume import request_run
from txl_dist.errors import UserError


def test_keys_that_are_left_out_stay_but_for_those_that_act_once(words, tmp_path):
    own = ["checkpoint.every=1", "checkpoint.keep=50", "optim.clip=0.5", "train.stop_at=5"]
    train(1, tiny_run(words, tmp_path, *own)).ok()
    outcome = train(1, ["demo", *tiny_run(words, tmp_path)]).ok()
    assert len(checkpoints(tmp_path)) == 12 and load_config(tmp_path).optim.clip == 0.5
    assert "checkpoint.keep=50" in outcome.out + outcome.err


def test_a_files_key_changes_the_run_only_when_it_is_edited(words, tmp_path):
    path, run = tmp_path / "mine.yaml", tmp_path / "run"
    path.write_text("extends: demo\noptim: {clip: 0.5, beta1: 0.8}")
    train(1, [str(path), *tiny_run(words, run, "train.stop_at=1", "optim.clip=0.7")]).ok()

    def resumed():
        optim = request_run(path, [f"run.dir={run}"]).config.optim
        return optim.clip, optim.beta1

    assert resumed() == (0.7, 0.8)
    path.write_text("extends: demo\noptim: {clip: 0.5, beta1: 0.6}")
    assert resumed() == (0.7, 0.6)
    path.write_text("extends: demo\noptim: {clip: 0.1}")
    assert resumed() == (0.1, 0.8)
    with pytest.raises(UserError, match="began from the preset demo, and not from demo_fast"):
        request_run("demo_fast", [f"run.dir={run}"])


def test_the_deepspeed_config_stays_until_another_is_given(words, tmp_path):
    path, run = tmp_path / "ds.json", tmp_path / "run"
    path.write_text(json.dumps({"data_types": {"grad_accum_dtype": "bf16"}}))
    own = ["engine.precision=bf16", "train.micro_batch_size=1", "train.steps=4"]
    given = ["--deepspeed_config", str(path)]
    train(1, [*tiny_run(words, tmp_path / "straight", *own), *given]).ok()
    train(1, [*tiny_run(words, run, *own, "train.stop_at=1"), *given]).ok()
    path.unlink()
    train(1, [str(run)]).ok()
    assert logged(run) == logged(tmp_path / "straight")
    assert request_run(run, []).deepspeed_config and not request_run(run, [], {}).deepspeed_config


def test_another_runs_config_changes_a_run_only_once(words, stopped, tmp_path):
    run = f"run.dir={tmp_path}/second"
    train(1, [str(stopped), run, "train.stop_at=1", "checkpoint.keep=50"]).ok()
    assert request_run(stopped, [run]).config.checkpoint.keep == 50


def test_a_refused_start_leaves_the_settings_as_they_were(stopped, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"zero_optimization": {"no_such_setting": 1}}))
    (stopped / "deepspeed_config.json").write_text("the user's own")
    train(1, [str(stopped), "optim.clip=0.3", "--deepspeed_config", str(path)]).refused("no_such")
    request = request_run(stopped, [])
    assert request.config.optim.clip != 0.3 and not request.deepspeed_config


@pytest.mark.parametrize("key", ["model.init_std=0.5", "optim.average_after=2", "log.profile_at=3"])
def test_a_change_that_comes_too_late_is_refused(key, stopped):
    train(1, [str(stopped), key]).refused(key.partition("=")[0], "no effect after step 6")
