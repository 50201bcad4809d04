import json
import math

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.ranks import train
from tests.support.samples import logged, segment_losses, tiny_model, tiny_run
from txl_dist.analysis import plots, recl
from txl_dist.analysis.attention import head_map, observe, score_terms
from txl_dist.config import CompressConfig, Config, EvalConfig
from txl_dist.data.corpus import ArrayTokens
from txl_dist.inference.language_model import LanguageModel

CONTEXTS = range(100, 1001, 100)


def improving_until(*limits):
    """Losses that fall by 0.1 with each step of context, up to each model's limit."""
    curves = [[5 - min(context, limit) / 1000 for context in CONTEXTS] for limit in limits]
    return np.repeat(np.array(curves)[..., None], 20, axis=2)


def test_recl_is_where_a_model_stops_gaining():
    losses = improving_until(100, 400, 900, 2000)
    assert recl.effective_lengths(losses, CONTEXTS, 1.0) == [100, 400, 900, None]
    assert recl.relative_gains(losses, 1.0)[1, :4] == pytest.approx([1 - math.exp(-0.1)] * 3 + [0])


def test_recl_is_relative_to_the_groups_best():
    losses = improving_until(400, 900)
    losses[1] += 1  # it gains for long, but never gets ahead
    assert recl.effective_lengths(losses, CONTEXTS, 1.0) == [400, 100]
    assert recl.effective_lengths(losses[1:], CONTEXTS, 1.0) == [900]


def test_a_small_fraction_looks_at_the_hardest_positions_alone():
    losses = np.ones((1, 10, 20))
    losses[0, :, 7] = improving_until(600)[0, :, 0]  # a gain of 0.1 in one position of 20
    found = [recl.effective_lengths(losses, CONTEXTS, r)[0] for r in (0.1, 1.0)]
    assert found == [600, 100]


@pytest.mark.parametrize("context", [1, 5, 8, 30])
def test_a_context_is_all_that_the_model_reads(context):
    model, tokens = tiny_model(), torch.randint(50, (80,))
    config = Config(eval={"tgt_len": 4, "mem_len": 6, "same_length": True})
    targets = np.array([30, 41, 79])
    losses = recl.losses_given(
        LanguageModel(model, None, config),
        ArrayTokens(tokens.numpy()),
        targets,
        context,
    )
    windows = torch.stack([tokens[at - context : at + 1] for at in targets])
    expected = segment_losses(model, windows, 4, 6, same_length=True)[:, -1]
    assert losses == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_uniform_attention_is_observed_as_such():
    model = tiny_model(CompressConfig(cmem_len=3, rate=2))
    for weight in (model.u_and_v, *(layer.query.weight for layer in model.layers)):
        weight.data.zero_()
    settings = EvalConfig(tgt_len=2, mem_len=5, cmem_len=3, same_length=True)
    seen = observe(model, settings, ArrayTokens(np.arange(50)), segments=3)
    expected = np.tile([1 / 8] * 8 + [np.nan] * 2, (2, 2, 1))  # `same_length` masks the last two
    assert seen.by_distance == pytest.approx(expected, abs=1e-6, nan_ok=True)
    assert seen.shares == pytest.approx(
        {"compressed": 3 / 16, "memory": 10 / 16, "segment": 3 / 16}
    )


def test_observed_attention_stays_within_documents():
    text = ArrayTokens(np.arange(48), starts=np.arange(0, 48, 4))
    for within in (False, True):
        settings = EvalConfig(tgt_len=4, mem_len=5, within_documents=within)
        assert (observe(tiny_model(), settings, text, 3).shares["memory"] == 0) == within


def test_the_four_terms_add_up_to_the_score():
    seen = observe(tiny_model(), EvalConfig(tgt_len=4, mem_len=5), ArrayTokens(np.arange(50)), 1)
    weights = np.exp(sum(score_terms(seen.last[1], head=1)))
    weights /= np.nansum(weights, axis=1, keepdims=True)
    np.testing.assert_allclose(weights, head_map(seen.last[1], head=1), atol=1e-6)


@pytest.fixture(scope="module")
def runs(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    settings = {
        "$vanilla^": "model.positions=vaswani train.mem_len=0 eval.sliding=true",
        "compressive": "compress.cmem_len=4 log.attention=true eval.every=6",
    }
    for name, options in settings.items():
        train(1, tiny_run(words, folder / name, *options.split())).ok()
    return [folder / name for name in settings]


def is_a_picture(path):
    return imread(path).std() > 0.05


def test_the_recl_command(runs, txl, tmp_path):
    options = ["--step", 3, "--longest", 12, "--positions", 40, "--out", tmp_path]
    assert "r = 0.5" in txl("recl", *runs, *options).ok().out
    beyond_reach = ["--first", 9, "--out", tmp_path / "far"]
    assert "at most 9" in txl("recl", runs[0], *options, *beyond_reach).ok().out
    txl("recl", runs[1], "--best", *options, *beyond_reach).ok()
    txl("recl", runs[0], "--best", *options).refused("valid")
    summary = json.loads((tmp_path / "recl.json").read_text())
    vanilla, compressive = summary["perplexity"]
    assert vanilla[1] == vanilla[3] and compressive[1] != compressive[3]
    assert summary["recl"]["1.0"][0] <= 6
    assert all(is_a_picture(tmp_path / name) for name in ("gain.png", "perplexity.png"))
    txl("recl", *runs, "--out", tmp_path).refused("--longest")


@pytest.mark.parametrize("run", [0, 1])
def test_the_attention_command(run, runs, txl, tmp_path):
    (tmp_path / "short").write_text("w1 w2 w3 w4")
    text = ["--text", tmp_path / "short"] * (run == 0)
    assert "Share of attention" in txl("attention", runs[run], *text, "--out", tmp_path).ok().out
    assert all(is_a_picture(tmp_path / f"{name}.png") for name in ("distance", "head", "terms"))
    arrays = np.load(tmp_path / "attention.npz")
    assert np.nansum(arrays["head"], 1) == pytest.approx(1)
    assert arrays["terms"].shape == (4, *arrays["head"].shape)
    assert arrays["labels"][-1].startswith(("w", "<eos>"))
    txl("attention", runs[run], "--head", 3).refused("--head up to 2")


@pytest.mark.parametrize("tgt_len", [4, 200])
def test_a_heads_map_has_token_labels_at_any_length(tgt_len, monkeypatch):
    monkeypatch.setattr(plots, "as_png", lambda figure: figure)
    text = ArrayTokens(np.arange(400) % 50)
    seen = observe(tiny_model(), EvalConfig(tgt_len=tgt_len, mem_len=tgt_len), text, 1)
    figure = plots.head_plot(seen, 0, 0, [f"t{token}" for token in seen.last_tokens])
    last = {axes.get_xticklabels()[-1].get_text() for axes in figure.axes if len(axes.get_xticks())}
    assert f"t{seen.last_tokens[-1]}" in last


def test_tensorboard_shows_attention_during_training(runs):
    board = EventAccumulator(str(runs[1] / "tensorboard")).Reload()
    assert [image.step for image in board.Images("attention/by_distance")] == [6, 12]
    shares = [
        logged(runs[1], f"attention/{part}")[12] for part in ("compressed", "memory", "segment")
    ]
    assert min(shares) > 0 and sum(shares) == pytest.approx(1)
