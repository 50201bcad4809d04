"""Several corpora in one run, and vocabularies that are not in order of frequency."""

import json
import math

import numpy as np
import pytest
import torch

import txl_dist
from tests.support.ranks import train
from tests.support.samples import logged, prose, tiny_model, tiny_run
from txl_dist.config import load_config
from txl_dist.data.locate import open_data
from txl_dist.data.mixture import share_lanes


def mixed(mix, folder, *overrides):
    settings = [word for word in tiny_run("", folder, *overrides) if word != "data.path="]
    return [*settings, f"data.mix={mix}"]


@pytest.fixture
def other(words, txl, tmp_path):
    """A corpus with the vocabulary of `words`, and one word only."""
    (tmp_path / "other.txt").write_text("w7 " * 3000)
    txl("prepare", tmp_path / "other.txt", "--vocab", words, "--out", tmp_path / "other").ok()
    return tmp_path / "other"


def test_lanes_are_shared_as_nearly_as_they_can_be():
    assert share_lanes([3, 1], 8) == [6, 2]
    assert share_lanes([0.5, 0.3, 0.2], 7) == [4, 2, 1]
    assert share_lanes([1000, 1, 1], 4) == [2, 1, 1]


def test_each_lane_continues_its_own_corpus(words, other):
    config = load_config(None, mixed(f"{words}:2,{other}:1", "run"))
    corpus = open_data(config.data, 8)
    loader = txl_dist.LaneLoader(config, corpus, range(3, 8), None)
    first, second = loader.batch(1), loader.batch(2)
    assert (first["targets"][:, -1] == second["tokens"][:, 0]).all()
    is_other = (first["tokens"] == corpus.tokenizer.encode("w7")[0]).all(1)
    assert is_other.tolist() == [False, False, True, True, True]


def test_a_mixture_moves_between_ranks_and_validates_each_corpus(words, other, txl, tmp_path):
    mix, options = f"{words}:2,{other}:1", ["eval.every=6", "eval.valid_tokens=null"]
    report = train(1, mixed(mix, tmp_path / "a", *options)).ok().err
    assert "5 lane(s), 62.5%" in report and "3 lane(s), 37.5%" in report
    train(3, mixed(mix, tmp_path / "b", *options, "train.stop_at=5")).ok()
    train(2, [str(tmp_path / "b")]).ok()
    assert logged(tmp_path / "b") == pytest.approx(logged(tmp_path / "a"), abs=1e-4)

    each = [logged(tmp_path / "a", f"valid/{name}/loss")[12] for name in ("corpus", "other")]
    assert logged(tmp_path / "a", "valid/loss")[12] == pytest.approx(np.average(each, 0, [5, 3]))
    scores = json.loads(txl("eval", tmp_path / "a", "--json").ok().out)
    assert [own["loss"] for own in scores["corpora"]] == pytest.approx(each, abs=1e-5)
    changed = mixed(f"{words}:1,{other}:2", tmp_path / "a", "train.steps=20")
    txl("train", *changed, "--dry-run").refused("data.mix")


def test_a_branch_may_change_its_text_but_not_its_vocabulary(
    half_done, words, letters, other, tmp_path
):
    origin = f"run.branch_from={half_done}/checkpoints/step-00000006"
    arguments = mixed(f"{words}:1,{other}:3", tmp_path / "branch", origin, "eval.every=6")
    train(1, [*arguments, "train.stop_at=8", "checkpoint.keep=9"]).ok()
    train(2, [*arguments, "run.resume_from=6"]).ok()
    assert list(logged(tmp_path / "branch")) == list(range(7, 13))
    assert logged(tmp_path / "branch", "valid/other/loss")
    train(1, tiny_run(letters, tmp_path / "no", origin)).refused("another vocabulary")


def test_mixtures_that_are_refused(words, letters, other, txl, tmp_path):
    for mix, options, mention in (
        (f"{words}:1,{letters}:1", [], "different vocabularies"),
        (f"{words}:1,{other}:1", ["train.batch_size=1"], "2 corpora"),
        (f"{words}:1,{other}:0", [], "greater than 0"),
        (f"{words},{other}", [], "its weight"),
    ):
        txl("train", *mixed(mix, tmp_path / "run", *options), "--dry-run").refused(mention)


def test_clusters_go_by_frequency_in_every_stored_form(letters, txl, tmp_path):
    run = tiny_run(letters, tmp_path / "run", "eval.every=4", "train.steps=4")
    train(2, [*run, "train.stop_at=2", "engine.zero_stage=3"]).ok()
    train(1, run).ok()
    txl("export", tmp_path / "run", "--out", tmp_path / "model").ok()
    report = json.loads(txl("eval", tmp_path / "model", "--json").ok().out)
    assert report["loss"] == pytest.approx(logged(tmp_path / "run", "valid/loss")[4], abs=1e-5)

    loaded = txl_dist.load(tmp_path / "model")
    model, ids = loaded.model, torch.tensor([list(prose(5).encode())])
    assert model.token_ranks[list(b"w ")].tolist() == [0, 1]
    assert model.token_ranks[ids].max() < 13  # as many as there are symbols in the text
    logits, _ = model.logits(ids[:, :-1], model.empty_memory(1, 0))
    nll, _, _ = model(ids[:, :-1], ids[:, 1:], model.empty_memory(1, 0))
    torch.testing.assert_close(-logits.gather(2, ids[:, 1:, None])[..., 0], nll)


@pytest.mark.parametrize("kind", ["byte", "char", "bpe"])
def test_bits_per_byte_counts_the_bytes_that_were_scored(kind, txl, tmp_path):
    text = "é" + prose(60).replace("w", "日")
    (tmp_path / "a.txt").write_text(text)
    txl("prepare", tmp_path / "a.txt", "--tokenizer", kind, "--out", tmp_path / "data").ok()
    tokenizer = txl_dist.Corpus(tmp_path / "data").tokenizer
    model = tiny_model(vocab_size=len(tokenizer))
    txl_dist.LanguageModel(model, tokenizer).save(tmp_path / "m", tgt_len=8, mem_len=8)
    report = json.loads(
        txl("eval", tmp_path / "m", "--text", tmp_path / "a.txt", "--json").ok().out
    )
    scored = len(text.encode()) - len(tokenizer.decode(tokenizer.encode(text)[:1].tolist()))
    assert report["bpb"] == pytest.approx(report["loss"] * report["tokens"] / math.log(2) / scored)
