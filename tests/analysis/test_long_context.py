"""Loss by position and by memory length, and the recall of a passkey."""

import csv
import json

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import txl_dist
from tests.support.ranks import on_ranks
from tests.support.samples import prose, tiny_model
from txl_dist import CompressConfig, Corpus, LanguageModel
from txl_dist.analysis import recall
from txl_dist.cli import main
from txl_dist.data.tokenizers import ByteTokenizer, IdsTokenizer

TEXTS = [prose(lines, seed=lines) for lines in (3, 1, 9)]


def rows_of(path):
    assert imread(path.with_suffix(".png")).std() > 0
    with path.open(newline="") as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def lines_of(text):
    return list(map(json.loads, text.splitlines()))


@pytest.fixture
def scoring(tmp_path):
    """The arguments that score three documents with a random model."""
    model = LanguageModel(tiny_model(vocab_size=256), ByteTokenizer())
    model.save(tmp_path / "model", tgt_len=4, mem_len=4)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return ["eval", str(tmp_path / "model"), "--text", str(tmp_path / "a.jsonl")]


def test_the_loss_by_position_is_the_mean_of_each_tokens_on_any_ranks(scoring, txl, tmp_path):
    options = ["--by-position", "--out", tmp_path / "out", "--per-token", tmp_path / "each"]
    assert "last position" in txl(*scoring, *options).ok().out
    each = lines_of((tmp_path / "each").read_text())
    places = [(number, at) for number, text in enumerate(TEXTS) for at in range(len(text))]
    assert [(own["document"], own["position"]) for own in each] == places[1:]
    rows = rows_of(tmp_path / "out/by_position.csv")
    assert rows[-1]["last_position"] == len(TEXTS[2]) - 1
    for row in rows:
        losses = [
            o["nll"] for o in each if row["first_position"] <= o["position"] <= row["last_position"]
        ]
        assert (row["tokens"], row["loss"]) == pytest.approx((len(losses), np.mean(losses)))
    assert sum(row["tokens"] for row in rows) == len(each)

    on_ranks(2, main, [*scoring, "eval.lanes=5", "--by-position", f"--out={tmp_path}/two"]).ok()
    assert rows_of(tmp_path / "two/by_position.csv") == [pytest.approx(row) for row in rows]


def test_a_list_of_lengths_gives_each_lengths_own_score(scoring, txl, tmp_path):
    lengths = [64, 128, 256]  # which as one number would be 64 million
    options = ["--json", "--by-position", "--out", tmp_path]
    reports = lines_of(txl(*scoring, "eval.mem_len=64,128,256", *options).ok().out)
    alone = [json.loads(txl(*scoring, f"eval.mem_len={n}", "--json").out)["loss"] for n in lengths]
    assert [own["loss"] for own in reports] == alone and len(set(alone)) == 3
    table = rows_of(tmp_path / "by_mem_len.csv")
    assert [(row["mem_len"], row["loss"]) for row in table] == list(
        zip(lengths, alone, strict=True)
    )
    assert {row["mem_len"] for row in rows_of(tmp_path / "by_position.csv")} == set(lengths)

    assert "loss at 0" in txl(*scoring, "eval.mem_len=[0, 8]", "--by-position").ok().out
    assert json.loads(txl(*scoring, "eval.mem_len=4,000", "--json").ok().out)["mem_len"] == 4000
    txl(*scoring, "eval.mem_len=0,8", "eval.tgt_len=2,4").refused("Only one key")
    txl(*scoring, "eval.mem_len=8,8").refused("once")
    txl(*scoring, "--out", tmp_path).refused("--by-position")


def test_a_key_is_asked_for_at_the_stated_distance_and_beyond_the_sinks(
    letters, words, monkeypatch
):
    texts = []
    score = recall.score_continuations
    monkeypatch.setattr(recall, "score_continuations", lambda *a: texts.extend(a[2]) or score(*a))
    for tokenizer, guessing in (
        (ByteTokenizer(), 10),
        (ByteTokenizer(b" abcdefghijklmnopqrstuvwxyz"), 26),
        (Corpus(words).tokenizer, len(Corpus(words).tokenizer)),
        (IdsTokenizer(90), 90),
    ):
        network = tiny_model(vocab_size=len(tokenizer), positions="rotary", d_head=6, sink_len=30)
        model, keys = LanguageModel(network, tokenizer), recall.Passkeys(tokenizer)
        assert keys.guessing_loss == pytest.approx(5 * np.log(guessing))
        texts.clear()
        recall.recall_at(model, keys, recall.ArrayTokens(np.zeros(9, int)), 40, trials=3, seed=0)
        assert len({tuple(ids[context:]) for ids, context in texts}) == 3
        for ids, context in texts:
            assert ids[context - 40 : -40].tolist() == ids[context:].tolist() and context - 40 > 30


def test_a_model_that_has_learnt_to_copy_recalls_only_within_its_reach(txl, tmp_path):
    tokenizer = IdsTokenizer(12)
    model = tiny_model(vocab_size=12, d_model=32, d_head=16, n_layer=1, init_std=0.1).train()
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):  # each token is the one from 12 before
        ids = torch.randint(12, (16, 12)).repeat(1, 3)
        adam.zero_grad()
        model(ids[:, :-1], ids[:, 1:], model.empty_memory(16, 0)).nll[:, 11:].mean().backward()
        adam.step()
    LanguageModel(model.eval(), tokenizer).save(tmp_path / "model", tgt_len=4, mem_len=16)
    np.save(tmp_path / "filler.npy", np.arange(12))
    arguments = ["recall", tmp_path / "model", "--distances=12,64"]
    txl(*arguments).refused("--text")
    arguments += ["--text", tmp_path / "filler.npy"]
    near, far = lines_of(txl(*arguments, "--json", "--out", tmp_path).ok().out)
    assert (near["recalled"], far["recalled"], near["memory"], near["all_layers"]) == (1, 0, 16, 20)
    assert near["key_loss"] < 1 and far["key_loss"] > far["guessing_loss"]
    assert [row["recalled"] for row in rows_of(tmp_path / "recall.csv")] == [1, 0]
    assert "0%" in txl(*arguments, "eval.mem_len=0").ok().out
    txl(*arguments, "--distances=9").refused("at least 10")


def test_the_reach_counts_compressed_rows(tmp_path):
    model = tiny_model(CompressConfig(cmem_len=4, rate=2), vocab_size=256)
    LanguageModel(model, ByteTokenizer()).save(tmp_path / "model", tgt_len=4, mem_len=8)
    found = txl_dist.recall(txl_dist.load(tmp_path / "model"), trials=1)
    assert (found["memory"], found["all_layers"]) == (16, 36)
    assert [row["distance"] for row in found["by_distance"]] == [32, 64]
