import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import train
from tests.support.samples import logged, saved_weights, segment_losses, tiny_model, tiny_run
from txl_dist.checkpoint.store import open_model
from txl_dist.config import EvalConfig
from txl_dist.data.corpus import ArrayTokens
from txl_dist.inference.evaluate import evaluate
from txl_dist.model.ops import Dropout
from txl_dist.model.regularisers import drop_words


@given(st.sets(st.integers(1, 39), max_size=5), st.sampled_from([1, 4, 9]), st.integers(1, 12))
def test_within_documents_each_scores_as_if_it_stood_alone(cuts, tgt_len, mem_len):
    torch.manual_seed(0)
    model, tokens, edges = tiny_model(), torch.randint(50, (1, 41)), [0, *sorted(cuts), 40]
    alone = [
        segment_losses(model, tokens[:, start : stop + 1], tgt_len, mem_len, same_length=True)
        for start, stop in zip(edges, edges[1:], strict=False)  # noqa: RUF007
    ]
    starts = torch.isin(torch.arange(40), torch.tensor(edges))[None]
    together = segment_losses(model, tokens, tgt_len, mem_len, starts, same_length=True)
    torch.testing.assert_close(together, torch.cat(alone, dim=1), rtol=0, atol=1e-5)

    settings = EvalConfig(tgt_len=tgt_len, mem_len=mem_len, within_documents=True, lanes=3)
    cached = evaluate(model, ArrayTokens(tokens[0].numpy(), np.array(edges)), settings)
    expected = segment_losses(model, tokens, tgt_len, mem_len, starts).mean().item()
    assert cached.loss == pytest.approx(expected, abs=1e-5)


def test_training_within_one_token_documents_has_no_use_for_memory(txl, tmp_path):
    records = (json.dumps({"text": chr(97 + i * i % 23)}) for i in range(400))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    txl("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "data").ok()
    curves = []
    for options in ("true train.mem_len=9", "true train.mem_len=0", "false train.mem_len=0"):
        settings = f"model.dropout=0 model.dropatt=0 train.within_documents={options}".split()
        train(1, tiny_run(tmp_path / "data", tmp_path / options, *settings)).ok()
        curves.append(logged(tmp_path / options))
    assert curves[0] == pytest.approx(curves[1], abs=1e-4) != curves[2]


def test_variational_dropout_keeps_one_mask_through_time():
    out = Dropout(0.5, variational=True)(torch.ones(2, 5, 200))
    assert (
        (out == out[:, :1]).all() and not torch.equal(*out) and set(out.unique().tolist()) == {0, 2}
    )


def test_word_dropout_takes_every_occurrence_of_a_word():
    tokens = torch.arange(50).repeat(2, 2)
    out = drop_words(torch.ones(2, 100, 3), tokens, tiny_model(dropword=0.5).config)
    assert (out.view(4, 50, 3) == out[0, :50, :1]).all() and set(out.unique().tolist()) == {0, 2}


def test_penalties_are_on_the_last_layers_output():
    model, last = tiny_model(activation_penalty=0.2, temporal_penalty=0.1), []
    model.layers[-1].register_forward_hook(lambda *call: last.append(call[2]))
    tokens, memory = torch.randint(50, (2, 7)), model.empty_memory(2, 0)
    penalties, h = model.train()(tokens, tokens, memory).auxiliary, last[0]
    expected = {
        "activation": 0.2 * (h**2).mean(),
        "temporal": 0.1 * ((h[:, 1:] - h[:, :-1]) ** 2).mean(),
    }
    torch.testing.assert_close(penalties, expected)
    assert model.eval()(tokens, tokens, memory).auxiliary == {}


def test_the_averaged_weights_survive_a_resume_and_are_the_ones_used(words, txl, tmp_path):
    settings = ["optim.average_after=8", "optim.average_lr=0.02", "model.activation_penalty=0.2"]
    settings += ["checkpoint.every=1", "checkpoint.keep=4", "eval.every=12", "engine.zero_stage=2"]
    train(2, tiny_run(words, tmp_path, *settings, "train.stop_at=10")).ok()
    train(1, tiny_run(words, tmp_path, *settings)).ok()
    last_four = [saved_weights(folder) for folder in (tmp_path / "checkpoints").iterdir()]
    mean = {name: sum(weights[name] for weights in last_four) / 4 for name in last_four[0]}
    torch.testing.assert_close(dict(open_model(tmp_path).weights()), mean)
    report = json.loads(txl("eval", tmp_path, "--json").ok().out)
    assert report["loss"] == pytest.approx(logged(tmp_path, "valid/loss")[12], abs=1e-6)
    assert (
        logged(tmp_path, "optim/lr")[9] == 0.02 and logged(tmp_path, "auxiliary/activation")[1] > 0
    )
