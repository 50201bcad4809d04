"""The model as a PyTorch module, and a loop of one's own from start to finish."""

import inspect
import json
import logging
import pydoc
from collections import Counter

import pytest
import torch
from torch import nn

import txl_dist
from tests.support.samples import ROOT, prose, segment_losses, tiny_model
from txl_dist import CompressConfig, Corpus, LanguageModel, TxlError


@pytest.fixture
def tokenizer(words):
    return Corpus(words).tokenizer


@pytest.mark.parametrize("compress", [None, CompressConfig(cmem_len=4, rate=2)])
def test_a_model_from_a_plain_loop_saves_and_evaluates_to_that_loops_score(
    compress, tokenizer, txl, tmp_path
):
    text = prose(40)
    ids = torch.from_numpy(tokenizer.encode(text))[None]
    model = tiny_model(compress, vocab_size=len(tokenizer), dropout=0.1).train()
    wrapped = LanguageModel(model, tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        segment_losses(model, ids[:, :61], tgt_len=6, mem_len=4).mean().backward()
        optimizer.step()
    model.logits(ids[:, :40], model.empty_memory(1, 2))  # no backward pass, so it is no training
    wrapped.save(tmp_path / "model")
    whole = ids[:, : (ids.size(1) - 1) // 6 * 6 + 1]
    expected = segment_losses(model.eval(), whole, tgt_len=6, mem_len=4)[0]

    (tmp_path / "text").write_text(text)
    options = ["--text", tmp_path / "text", "--per-token", tmp_path / "nll", "--json"]
    report = json.loads(txl("eval", tmp_path / "model", *options).ok().out)
    found = [json.loads(line)["nll"] for line in (tmp_path / "nll").read_text().splitlines()]
    assert found[: len(expected)] == pytest.approx(expected.tolist(), abs=1e-5)
    model.train()
    assert wrapped.score(text).loss == pytest.approx(report["loss"]) and model.training
    next(unfinished := wrapped.stream("w1"))
    assert model.training and next(unfinished)
    assert txl("generate", tmp_path / "model", "--tokens", 5).ok().out


def test_a_loaded_model_trains_on_and_saves_again(tmp_path):
    loaded = txl_dist.load(ROOT / "tests/frozen/v1/export", trainable=True)
    ids = torch.from_numpy(loaded.tokenizer.encode("w1 w2 w3 w1 w2 w3\n"))[None]
    before = loaded.score("w1 w2 w3 w1 w2 w3").loss
    assert loaded.model.training
    segment_losses(loaded.model.eval(), ids, 7, 11).mean().backward()
    torch.optim.SGD(loaded.model.parameters(), 0.01).step()
    loaded.save(tmp_path / "tuned", mem_len=3)
    assert (loaded.config.train.tgt_len, loaded.config.train.mem_len) == (6, 11)
    again = txl_dist.load(tmp_path / "tuned")
    assert again.score("w1 w2 w3 w1 w2 w3").loss < before and again.config.eval.mem_len == 3
    assert not any(weight.requires_grad for weight in again.model.parameters())
    with pytest.raises(TxlError, match="already holds"):
        loaded.save(tmp_path / "tuned")


def test_what_could_not_be_opened_again_is_not_saved(tokenizer, tmp_path):
    with pytest.raises(TxlError, match="vocab_size is 50"):
        LanguageModel(tiny_model(), tokenizer).save(tmp_path / "model")
    model = tiny_model(vocab_size=len(tokenizer))
    model.layers[0].query = nn.Sequential(model.layers[0].query)
    with pytest.raises(TxlError, match=r"layers\.0\.query"):
        LanguageModel(model, tokenizer).save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_logits_and_hidden_states_agree_with_the_losses():
    model = tiny_model(cutoffs=(10, 30), div_val=2)
    ids = torch.randint(50, (2, 9))
    memory = model(ids, ids, model.empty_memory(2, 5)).memory
    nll, expected, _ = model(ids[:, :-1], ids[:, 1:], memory, same_length=True)
    logits, after = model.logits(ids[:, :-1], memory, same_length=True)
    hidden, _ = model.forward_hidden(ids[:, :-1], memory, same_length=True)
    torch.testing.assert_close(-logits.gather(2, ids[:, 1:, None])[..., 0], nll)
    torch.testing.assert_close(model.softmax(hidden, ids[:, 1:]), nll)
    torch.testing.assert_close(after.rows, expected.rows)


@pytest.mark.parametrize("compress", [None, CompressConfig(cmem_len=4, rate=2)])
def test_hooks_and_adapters_apply_in_training_scoring_and_generation(compress, tokenizer):
    model = tiny_model(compress, vocab_size=len(tokenizer))
    linears = [m for m in model.layers.modules() if isinstance(m, nn.Linear)]
    assert len(linears) == 6 * len(model.layers)
    calls = Counter()
    for module in [*model.layers, *linears]:
        module.register_forward_hook(lambda module, *_: calls.update([module]))
    wrapped = LanguageModel(model, tokenizer)
    ids = torch.randint(50, (1, 5))
    for use in (
        lambda: segment_losses(model, ids, 4, 4),
        lambda: wrapped.score("w1 w2 w3"),
        lambda: wrapped.generate("w1", 2),
    ):
        calls.clear()
        use()
        assert calls.keys() == {*model.layers, *linears}
    before = wrapped.score("w1 w2 w3").loss
    model.layers[0].expand = nn.Sequential(model.layers[0].expand, nn.Tanh())
    assert wrapped.score("w1 w2 w3").loss != before


def test_every_public_name_is_listed_and_says_what_it_is():
    released = "CompressConfig Corpus Lanes LanguageModel Memory ModelConfig Sampling"
    assert {*released.split(), "TransformerXL", "TxlError", "load", "train"} <= {*dir(txl_dist)}
    page = pydoc.render_doc(txl_dist, renderer=pydoc.plaintext)
    for name in txl_dist.__all__:
        own = getattr(txl_dist, name).__doc__
        assert own and not own.startswith(f"{name}(") and inspect.cleandoc(own)[:40] in page, name


def test_functions_check_their_arguments_and_leave_dropout_off(tokenizer, tmp_path):
    model = LanguageModel(tiny_model(vocab_size=len(tokenizer), dropout=0.5).train(), tokenizer)
    (text := tmp_path / "text.txt").write_text("w1 w2 w3 " * 20)
    out = tmp_path / "out"
    for mention, call in {
        "split": lambda: txl_dist.evaluate(model, split="train"),
        "tokenizer": lambda: txl_dist.prepare(text, out=out, tokenizer="bytes"),
        "vocab_sise": lambda: txl_dist.prepare(text, out=out, vocab_sise=9),
        "average": lambda: txl_dist.export(tmp_path, out=out, average=-1),
        "step": lambda: txl_dist.recl({"a": model}, out, step=0),
        "gpus": lambda: txl_dist.plan("demo", gpus=1.5),
    }.items():
        with pytest.raises(txl_dist.TxlError, match=mention):
            call()
    first, again = (
        txl_dist.recl({"a": model}, out, step=4, longest=8, positions=4, text=text) for _ in "12"
    )
    assert first == again and model.model.training


def test_messages_go_to_logging(tokenizer, caplog, capsys, monkeypatch, tmp_path):
    logger = logging.getLogger("txl_dist")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    LanguageModel(tiny_model(vocab_size=len(tokenizer)), tokenizer).save(tmp_path / "model")
    assert "lengths are unknown" in caplog.text and not capsys.readouterr().err
