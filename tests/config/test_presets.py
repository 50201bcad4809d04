import json

import pytest

from tests.support.ranks import train
from tests.support.samples import logged
from txl_dist.config import load_config
from txl_dist.config.load import presets
from txl_dist.model.counts import count_parameters

RECIPES = sorted(name for name in presets() if "demo" not in name and name != "finetune")
# What the authors' model has at the same shape and vocabulary.
COUNTS = {
    "enwik8_12l": 41_055_436,
    "enwik8_18l": 88_709_068,
    "enwik8_24l": 277_231_820,
    "text8_24l": 277_050_395,
    "lm1b_18l": 357_812_065,
    "lm1b_24l": 841_354_841,
    "lm1b_24l_large_batch": 841_354_841,
    "wt103_base": 151_107_538,
    "wt103_large": 285_170_506 + 17 * 2 * 1024,
    "ptb": 26_351_560,
}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts(name, txl):
    assert json.loads(txl("plan", name, "--json").ok().out)["parameters"] == COUNTS[name]


def test_counts_that_follow_from_those():
    layer = 5 * 1024**2 + 2 * 1024 * 4096 + 4096 + 5 * 1024  # of lm1b_18l
    expected = COUNTS["lm1b_18l"] + 2 * layer + 20 * (6144 - 4096) * (2 * 1024 + 1)
    assert count_parameters(load_config("lm1b_20l")) == expected
    assert count_parameters(load_config("lm1b_24l", ["model.untie_r=false"])) == 841_295_961


@pytest.mark.parametrize("name", RECIPES)
def test_a_preset_trains_and_evaluates_shrunk(name, words, txl, tmp_path):
    clusters = len(load_config(name).model.cutoffs)
    shrunk = "model.n_layer=1 model.d_model=64 model.n_head=2 model.d_inner=8 train.steps=3"
    shrunk += f" train.batch_size=2 model.cutoffs={[10, 40, 150][:clusters]}".replace(", ", ",")
    shrunk += " eval.sample_tokens=5" + " compress.cmem_len=6 eval.cmem_len=9" * (
        "compressive" in name
    )
    train(1, [name, *shrunk.split(), f"data.path={words}", f"run.dir={tmp_path}"]).ok()
    report = json.loads(txl("eval", tmp_path, "--json").ok().out)
    assert (
        report["loss"] == pytest.approx(logged(tmp_path, "valid/loss")[3]) and report["ppl"] < 400
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_preset_names_its_origins_and_its_data(name, txl, tmp_path, monkeypatch):
    header = presets()[name].read_text()
    assert all(f"# {heading}: " in header for heading in ("Source", "Target", "Departure"))
    monkeypatch.chdir(tmp_path)
    data = load_config(name).data
    source = data.dataset or "YOUR_FILES"
    txl("train", name, "--dry-run").refused(f"txl prepare {source} --out {data.path}")
