import pytest
import torch

from tests.support.samples import segment_losses, tiny_model
from txl_dist.attention.plain import probabilities
from txl_dist.config import EvalConfig, load_config
from txl_dist.data.corpus import ArrayTokens
from txl_dist.errors import UserError
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.generate import Sampling, generate
from txl_dist.model.layer import Context

ENCODINGS = ["relative", "shaw", "vaswani", "al_rfou"]


def test_shaws_scores_are_the_formula():
    layer, rows = tiny_model(positions="shaw", max_distance=3).layers[0], torch.randn(1, 9, 16)
    layer.bias.data.normal_()
    h, first_key = rows[:, 4:], torch.zeros(1, 5).long()
    operands = layer.operands(h, Context(first_key, None, rows[:, :4], torch.empty(9, 16)))
    q, scores = layer.project_queries(h)[0], torch.full((2, 5, 9), -torch.inf)
    k, _ = layer.project_rows(rows)
    for i in range(5):
        for j in range(4 + i + 1):
            distance = min(4 + i - j, 3)
            products = q[:, i] * (k[0, :, j] + layer.by_distance[:, distance])
            scores[:, i, j] = (products.sum(-1) + layer.bias[:, distance, 0]) / 7**0.5
    torch.testing.assert_close(probabilities(*operands)[0], scores.softmax(-1))


def test_al_rfous_positions_count_down_at_every_layer():
    for layer in tiny_model(positions="al_rfou", max_distance=4).layers:
        inputs = (
            torch.zeros(1, 3, 16),
            Context(torch.zeros(1, 3), None, torch.zeros(1, 4, 16), torch.empty(7, 16)),
        )
        h, _ = layer.add_positions(*inputs)
        torch.testing.assert_close(h[0], layer.learnt[[2, 1, 0]])
        torch.testing.assert_close(
            layer.operands(*inputs).k,
            layer.project_rows(layer.learnt[None, [4, 4, 4, 3, 2, 1, 0]])[0],
        )


@pytest.mark.parametrize("positions", ENCODINGS)
@pytest.mark.parametrize("mem_len", [0, 9])
def test_evaluation_and_generation_agree_with_the_training_pass(positions, mem_len):
    model, tokens = tiny_model(positions=positions, max_distance=10), torch.randint(50, (1, 1100))
    settings = EvalConfig(tgt_len=7, mem_len=mem_len, lanes=1 + mem_len)
    expected = segment_losses(model, tokens[:, :-1], 7, mem_len)
    score = evaluate(model, ArrayTokens(tokens[0, :-1].numpy()), settings)
    assert score.loss == pytest.approx(expected.mean().item(), abs=1e-6)

    ((drawn,),) = generate(model, settings, tokens[0, :45].tolist(), 1, Sampling(temperature=0))
    endings = torch.cat([tokens[:, :45].expand(50, -1), torch.arange(50)[:, None]], dim=1)
    assert drawn == segment_losses(model, endings, 7, mem_len)[:, -1].argmin()


@pytest.mark.parametrize("positions", ENCODINGS)
def test_a_sliding_window_gives_each_token_its_own_pass(positions):
    model, tokens = tiny_model(positions=positions), torch.randint(50, (1, 30))
    windows = [tokens[:, max(end - 6, 0) : end + 1] for end in range(1, 30)]
    expected = torch.stack([segment_losses(model, window, 6, 0)[0, -1] for window in windows])
    settings = EvalConfig(tgt_len=6, mem_len=0, sliding=True, lanes=2)
    score = evaluate(model, ArrayTokens(tokens[0].numpy()), settings)
    assert score.loss == pytest.approx(expected.mean().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("eval.sliding=true", "without memory"),
        ("compress.cmem_len=4", "does not divide train.tgt_len=64"),
        ("compress.cmem_len=4 compress.rate=2 eval.tgt_len=5", "does not divide eval.tgt_len=5"),
        ("eval.cmem_len=4", "needs a model with compressed memory"),
        ("model.positions=shaw eval.clamp_len=3", "needs model.positions=relative"),
    ],
)
def test_settings_that_do_not_go_together(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", settings.split())
