"""No score is better than the truth, or goes by another score's name."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import samples
from tests.support.ranks import train
from tests.support.samples import ROOT, logged, prose, tiny_model, tiny_run
from txl_dist import Corpus, LanguageModel, load
from txl_dist.config import EvalConfig
from txl_dist.data.corpus import ArrayTokens
from txl_dist.data.tokenizers import ByteTokenizer
from txl_dist.inference.evaluate import evaluate

TEXTS = [f"w{number} é {prose(2, number)}" for number in range(200)]


@pytest.fixture
def model_of(txl, tmp_path, monkeypatch):
    """Prepares `TEXTS` as `data`, and saves a model of its vocabulary as `model`."""
    monkeypatch.chdir(tmp_path)

    def make(*options):
        for name, texts in (("a", TEXTS), ("v", TEXTS[:20])):
            (tmp_path / f"{name}.json").write_text(json.dumps(texts))
        txl("prepare", "a.json", "--valid", "v.json", "--out", "data", *options).ok()
        tokenizer = Corpus("data").tokenizer
        model = LanguageModel(tiny_model(vocab_size=len(tokenizer)), tokenizer)
        model.save("model", tgt_len=8, mem_len=8)
        return load("model")

    return make


def report(txl, *arguments):
    return json.loads(txl("eval", *arguments, "--json").ok().out)


@pytest.mark.parametrize("separator", [[], ["--separator", "<|endoftext|>"]], ids=len)
@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_bpb_divides_by_the_texts_own_bytes(tokenizer, separator, model_of, txl):
    model = model_of("--tokenizer", tokenizer, *separator)
    first = model.tokenizer.token_bytes(int(Corpus("data").split("valid").read(0, 1)[0]))
    own_bytes = len("".join(TEXTS[:20]).encode()) - len(first)
    found = report(txl, "model", "--data", "data")
    assert found["bpb"] == pytest.approx(found["bits_per_token"] * found["tokens"] / own_bytes)
    own_characters = own_bytes if tokenizer == "byte" else len("".join(TEXTS[:20])) - 1
    bpc = pytest.approx(found["bits_per_token"] * found["tokens"] / own_characters)
    assert found.get("bpc") == (None if tokenizer == "bpe" else bpc)


def test_unknown_words_and_lost_spacing_leave_no_bpb(model_of, txl, tmp_path):
    model = model_of("--tokenizer", "word")
    score = model.score("w0 w1 w0\n")
    assert score.bpb == pytest.approx(score.nats / math.log(2) / 7) and score.bpc is None
    for text, why in [("w0 antidisestablishment\n", "unknown"), (f"w0{' ' * 99}w1\n", "spacing")]:
        assert model.score(text).bpb is None
        (tmp_path / "text").write_text(text)
        found = report(txl, "model", "--text", "text")
        assert not {"bpb", "bpc"} & found.keys() and why in found["no_bpb"]


def test_a_word_that_cannot_be_spelt_has_no_probability(model_of):
    model = model_of("--tokenizer", "word")
    known, unknown = model.loglikelihoods([("w0", " w1"), ("w0", " zebra")])
    assert math.isfinite(known.loglikelihood) and unknown == (-math.inf, False)


def test_a_lines_first_token_is_scored_without_a_line_end_too():
    model = LanguageModel(tiny_model(vocab_size=256), ByteTokenizer())
    model = replace(model, tokenizer=ByteTokenizer(dropped=b"\n"))
    (line,) = model.score_lines(["abc"])
    assert line.tokens == 3 and line.nll == pytest.approx(model.score(" abc").nats, abs=1e-4)


@given(st.integers(1, 1999), st.integers(1, 9), st.integers(1, 5))
def test_a_partial_score_is_of_tokens_from_all_over_the_text(limit, tgt_len, lanes):
    model = tiny_model(n_layer=1)
    text = ArrayTokens(np.random.default_rng(0).integers(50, size=2001))
    settings = EvalConfig(tgt_len=tgt_len, mem_len=4, lanes=lanes, within_documents=False)
    whole, part = np.full((2, 2001), np.nan)
    for losses, most in ((whole, None), (part, limit)):

        def record(offset, own, losses=losses):
            losses[offset : offset + len(own)] = own

        score = evaluate(model, text, settings, limit=most, record=record)
    (places,) = np.nonzero(~np.isnan(part))
    assert len(places) == score.tokens == limit
    np.testing.assert_allclose(part[places], whole[places], atol=1e-5)
    if limit >= 32 * tgt_len:
        assert np.histogram(places, 4, (0, 2001))[0] == pytest.approx([limit / 4] * 4, rel=0.3)


def test_validation_in_training_stands_for_the_whole_split(words, txl, tmp_path):
    (tmp_path / "valid").write_text("w0 w0\n" * 500 + "w150 w170\n" * 500)
    options = ["--valid", tmp_path / "valid", "--vocab", words, "--out", tmp_path / "data"]
    txl("prepare", words.with_name("text.txt"), *options).ok()
    run = tmp_path / "run"
    train(2, tiny_run(tmp_path / "data", run, "eval.every=12", "eval.valid_tokens=384")).ok()
    assert logged(run, "valid/loss")[12] == pytest.approx(report(txl, run)["loss"], rel=0.02)


def test_a_corpus_that_was_prepared_anew_is_not_taken_for_the_models_own(txl, tmp_path):
    corpus = samples.prepared(tmp_path / "first", "byte")
    run, export = tmp_path / "run", tmp_path / "export"
    train(1, tiny_run(corpus, run, "train.steps=1")).ok()
    txl("export", run, "--out", export).ok()
    load(export).save(tmp_path / "saved")
    txl("eval", export).ok()
    shutil.rmtree(corpus)
    samples.prepared(tmp_path / "second", "byte", seed=1).rename(corpus)
    for command in [
        *(["eval", model] for model in (run, export, tmp_path / "saved")),
        ["attention", run, "--out", tmp_path / "a"],
        ["recl", run, "--out", tmp_path / "r"],
        ["features", run, "--out", tmp_path / "f.npy"],
    ]:
        txl(*command).refused("not the one that the model was trained on", "--data")
    txl("eval", run, "--data", corpus).ok()


def test_nor_is_it_for_an_export_that_records_no_fingerprint(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frozen = ROOT / "tests/frozen/v2"
    txl("export", frozen / "export", "--out", "again").ok()
    shutil.copytree(frozen / "corpus-word", "corpus-word")
    txl("eval", "again").ok()
    (tmp_path / "text").write_text(prose())
    txl("prepare", "text", "--vocab", "again", "--out", "corpus-word", "--overwrite").ok()
    txl("eval", "again").refused("not the one that the model was trained on")
