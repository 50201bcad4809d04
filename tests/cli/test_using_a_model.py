"""eval, generate and export, and the Python API beside them."""

import json
import os
import shutil
import sys
from importlib.metadata import version

import pytest
import torch

import txl_dist
from tests.support import samples
from tests.support.ranks import on_ranks, train
from tests.support.samples import logged, saved_weights, tiny_run
from txl_dist.checkpoint.format import WEIGHTS, write_manifest, write_tensors
from txl_dist.checkpoint.store import open_model
from txl_dist.cli import main

TEXT = "w1 w0 never-seen\n\nw3 w0 w1 w2 w0"


@pytest.fixture(scope="module")
def run(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(1, tiny_run(words, folder, "checkpoint.every=4", "eval.every=4")).ok()
    return folder


@pytest.fixture(scope="module")
def byte_run(letters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    train(1, tiny_run(letters, folder, "train.steps=1")).ok()
    return folder


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_per_token_scores_of_a_file(run, txl, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    options = ["--text", tmp_path / "text", "--per-token", tmp_path / "nll", "eval.mem_len=40"]
    (report,) = json_lines(txl("eval", run, "--json", *options).ok().out)
    rows = json_lines((tmp_path / "nll").read_text())
    assert " ".join(row["token"] for row in rows) == "w0 <unk> <eos> <eos> w3 w0 w1 w2 w0 <eos>"
    assert (report["tokens"], report["unknown_tokens"], report["mem_len"]) == (10, 1, 40)
    assert report["loss"] == pytest.approx(sum(row["nll"] for row in rows) / 10)

    model = txl_dist.load(run, mem_len=40)
    assert model.score(TEXT).loss == report["loss"]
    assert [token.nll for token in model.score_tokens(TEXT)] == pytest.approx(
        [r["nll"] for r in rows]
    )


def test_per_token_scores_replace_only_earlier_scores(run, txl, tmp_path):
    (tmp_path / "texts").mkdir()
    (text := tmp_path / "texts/a.txt").write_text(TEXT)
    (link := tmp_path / "link").symlink_to(tmp_path / "scores")
    options = ["eval", run, "--text", text.parent, "--per-token"]
    txl(*options, text).refused("overwrite")
    assert text.read_text() == TEXT
    for _ in range(2):
        assert "10.0% of the tokens" in txl(*options, link).ok().err
    assert link.is_symlink() and len(json_lines((tmp_path / "scores").read_text())) == 10


def test_ranks_refuse_to_share_a_pipe(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    on_ranks(2, main, ["eval", str(run), "--text", f"{tmp_path}/pipe"]).refused("is a pipe")


def test_several_ranks_write_the_same_file(run, txl, tmp_path):
    options = ["eval", str(run), "--split", "test", "--json", "--per-token"]
    (alone,) = json_lines(txl(*options, tmp_path / "alone").ok().out)
    (shared,) = json_lines(
        on_ranks(2, main, [*options, f"{tmp_path}/shared", "eval.lanes=5"]).ok().out
    )
    assert (shared["tokens"], shared["loss"]) == (alone["tokens"], pytest.approx(alone["loss"]))
    rows = [json_lines((tmp_path / name).read_text()) for name in ("alone", "shared")]
    assert rows[1] == [row | {"nll": pytest.approx(row["nll"], abs=1e-5)} for row in rows[0]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]


def test_each_line_is_scored_on_its_own(run, tmp_path):
    lines = samples.prose(40).splitlines()
    (tmp_path / "text").write_text("\n".join(lines) + "\n")
    outcome = on_ranks(2, main, ["eval", str(run), "--text", f"{tmp_path}/text", "--lines"]).ok()
    model = txl_dist.load(run)
    assert json_lines(outcome.out) == [
        {
            "line": n,
            "text": line,
            "tokens": alone.tokens,
            "nll": pytest.approx(alone.nats, abs=1e-4),
            "unknown_tokens": alone.unknown,
        }
        for n, line in enumerate(lines, start=1)
        for alone in [model.score(f"\n{line}\n")]
    ]


def test_the_api_cleans_lines_as_the_command_does(run):
    model, saved = txl_dist.load(run), "\ufeffw1 w0\r\n\r\nw2\r\n"
    expected = model.score_lines(["w1 w0", "", "w2"])
    assert [line.tokens for line in expected] == [3, 1, 2]
    assert model.score_lines(saved) == model.score_lines(saved.splitlines(True)) == expected


def test_mistakes_in_the_api(run, words):
    for mistake, mention in [
        (lambda: txl_dist.load(run, device="gpu"), "device gpu"),
        (lambda: txl_dist.load(run, device="cuda"), "device cuda"),
        (lambda: txl_dist.load(run).sample("w1", 0), "0 samples"),
        (lambda: txl_dist.Sampling(seed=2**70), "seed"),
        (lambda: txl_dist.Corpus(words).split("val"), "Did you mean 'valid'"),
    ]:
        with pytest.raises(txl_dist.TxlError, match=mention):
            mistake()


def test_a_diverged_model_is_named(run, txl, tmp_path):
    saved, spoilt = open_model(run), tmp_path / "spoilt"
    weights = ((name, weight * torch.nan) for name, weight in saved.weights().items())
    spoilt.mkdir()  # by hand, since an export refuses such weights
    write_manifest(spoilt, saved.config, saved.tokenizer, write_tensors(spoilt, WEIGHTS, weights))
    assert "diverged" in txl("eval", spoilt).ok().err
    txl("recl", run, spoilt, "--step", 3, "--longest", 6, "--out", tmp_path).refused(spoilt)


def test_the_version_and_a_closed_output(run, txl, monkeypatch):
    assert txl("--version").ok().out.split() == ["txl_dist", version("txl_dist")]
    monkeypatch.setattr(sys, "stdout", None)
    txl("generate", run, "--tokens", 3).ok()


def test_lines_end_with_their_documents(byte_run, txl, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "ab"}\n{"body": "c"}')
    outcome = txl(
        "eval", byte_run, "--text", tmp_path / "a.jsonl", "--text-field", "body", "--lines"
    )
    assert [(row["text"], row["tokens"]) for row in json_lines(outcome.ok().out)] == [
        ("ab", 3),
        ("c", 2),
    ]


def test_generate_follows_its_seed_and_the_api(run, txl, tmp_path):
    def sample(*options):
        return txl("generate", run, "--tokens", 30, *options).ok().out

    first = sample("--prompt", "w1 w0", "--seed", 1)
    assert len(first.replace("\n", " <eos> ").split()) == 30
    assert first == txl_dist.load(run).generate("w1 w0", 30, txl_dist.Sampling(seed=1))
    assert first != sample("--prompt", "w1 w0", "--seed", 2)
    assert sample("--greedy") == sample("--top-k", 1) == sample("--temperature", 0)
    (tmp_path / "prompt").write_text("w1 w0\r\n", "utf-8-sig")
    from_file = sample("--prompt-file", tmp_path / "prompt", "--seed", 1)
    assert from_file == sample("--prompt", "w1 w0\n", "--seed", 1)
    assert len({row["text"] for row in json_lines(sample("--samples", 3, "--json"))}) == 3


def test_random_bytes_come_out_as_valid_utf8(byte_run):
    options = ["--prompt", "caf\udce9", "--top-k", "0", "--seed", "0"]
    assert "\ufffd" in on_ranks(1, main, ["generate", str(byte_run), *options]).ok().out


def test_tensorboard_has_a_sample_at_each_validation(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("sample/text_summary")] == [4, 8, 12]


def test_an_export_needs_neither_the_run_nor_the_corpus(txl, tmp_path):
    corpus = samples.prepared(tmp_path / "data", "word")
    train(1, tiny_run(corpus, tmp_path / "run", "train.steps=2")).ok()
    txl("export", tmp_path / "run", "--out", tmp_path / "model").ok()
    expected = txl_dist.load(tmp_path / "run").score(TEXT).loss
    for name in ("run", "data"):
        shutil.rmtree(tmp_path / name)
    assert txl_dist.load(tmp_path / "model").score(TEXT).loss == expected
    names = sorted(path.name for path in (tmp_path / "model").iterdir())
    assert names == ["config.yaml", "manifest.json", "vocab.json", "weights-00000-000.safetensors"]


def test_an_export_can_average_checkpoints(run, txl, tmp_path):
    txl("export", run, "--average", 2, "--out", tmp_path).ok()
    a, b = (saved_weights(run / "checkpoints" / f"step-{step:08d}") for step in (8, 12))
    torch.testing.assert_close(
        saved_weights(tmp_path), {name: (a[name] + b[name]) / 2 for name in a}
    )


def test_the_best_checkpoint_can_be_chosen(run, txl):
    (report,) = json_lines(txl("eval", run, "--best", "--json").ok().out)
    assert report["loss"] == pytest.approx(min(logged(run, "valid/loss").values()))


def test_mistakes(run, byte_run, words, letters, txl, tmp_path):
    (tmp_path / "empty").touch()
    checkpoint = run / "checkpoints" / "step-00000004"
    for arguments, mention in [
        (["eval", tmp_path], "no model"),
        (["eval", words], "holds a txl_dist corpus"),
        (["eval", run, "--data", letters], "different vocabularies"),
        (["eval", run, "--text", tmp_path / "empty"], f"are empty: {tmp_path}/empty"),
        (["eval", run, "--text", tmp_path / "absent"], "no file"),
        (["eval", run, "model.n_layer=1"], "Only eval keys"),
        (["eval", run, "eval.memlen=1"], "eval.mem_len"),
        (["eval", run, "eval.mem_len=0", "eval.same_length=true"], "needs memory"),
        (["eval", run, "--per-token", tmp_path], "needs a file"),
        (["eval", run, "--per-token", "-"], "needs a file"),
        (["eval", run, "--data", tmp_path / "moved"], "--data DIR"),
        (["export", run, "--out", checkpoint.with_name("step-99")], "for a checkpoint"),
        (["export", run, "--out", tmp_path / "empty/x"], f"{tmp_path}/empty/x:"),
        (["eval", byte_run, "--best"], "eval.every"),
        (["generate", run, "--top-p", "2"], "top-p"),
        (["generate", run, "--tokens", "-1"], "whole number"),
        (["export", run, "--out", checkpoint, "--overwrite"], "is a checkpoint"),
        (["export", run, "--average", 9, "--out", tmp_path / "x"], "checkpoint.keep"),
        (["export", run, byte_run, "--out", tmp_path / "x"], "differ"),
        (["eval", run, "--text", ""], "no file"),
        (["eval", "~no-such-user/run"], "no model"),
        (["evl"], "Did you mean 'eval'"),
    ]:
        txl(*arguments).refused(mention)


def test_a_damaged_export_is_refused(run, txl, tmp_path):
    txl("export", run, "--out", tmp_path).ok()
    (weights,) = tmp_path.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    txl("generate", tmp_path).refused(weights)


def test_no_prompt_or_an_empty_file_for_a_model_without_a_line_end(txl, tmp_path):
    (tmp_path / "text").write_text("abc" * 50)
    (tmp_path / "empty").touch()
    txl("prepare", tmp_path / "text", "--tokenizer=char", "--out", tmp_path / "data").ok()
    tokenizer = txl_dist.Corpus(tmp_path / "data").tokenizer
    model = txl_dist.LanguageModel(samples.tiny_model(vocab_size=len(tokenizer)), tokenizer)
    model.save(tmp_path / "model", tgt_len=4, mem_len=4)
    command = ["generate", tmp_path / "model", "--greedy", "--tokens=5"]
    assert txl(*command).ok().out == txl(*command, "--prompt-file", tmp_path / "empty").ok().out
