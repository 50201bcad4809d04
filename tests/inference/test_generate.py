import pytest
import torch

from tests.support.samples import segment_losses, tiny_model
from txl_dist.config import EvalConfig
from txl_dist.data.tokenizers.basic import ByteTokenizer, WordTokenizer
from txl_dist.errors import UserError
from txl_dist.inference.generate import Detokenizer, Sampling, generate


@pytest.mark.parametrize("prompt_length", [1, 6, 53])
@pytest.mark.parametrize("same_length", [False, True])
def test_each_token_is_drawn_from_the_training_passs_distribution(
    prompt_length, same_length, monkeypatch
):
    model, seen, draw = tiny_model(cutoffs=(20,)), [], Sampling.draw
    monkeypatch.setattr(Sampling, "draw", lambda *given: (seen.append(given[1]), draw(*given))[1])
    settings = EvalConfig(tgt_len=4, mem_len=6, same_length=same_length)
    prompt = torch.randint(50, (prompt_length,))
    drawn = torch.tensor(
        list(generate(model, settings, prompt.tolist(), 20, Sampling(seed=1), 3))
    ).T

    whole = torch.cat([prompt.expand(3, -1), drawn], dim=1)
    expected = segment_losses(model, whole, 4, 6, same_length=same_length)[:, -20:]
    actual = -torch.stack(seen, dim=1).gather(2, drawn[..., None])[..., 0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert len(drawn.unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(top_k=0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(top_p=0.01), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1e-300), [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(sampling, expected):
    log_probabilities = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(40_000, -1)
    counts = sampling.draw(log_probabilities, torch.default_generator)[:, 0].bincount(minlength=4)
    assert (counts / 40_000).tolist() == pytest.approx(expected, abs=0.01)
    assert (counts == 0).tolist() == [share == 0 for share in expected]


@pytest.mark.parametrize(
    "bad", [{"top_k": -1}, {"top_p": 0}, {"top_p": 1.1}, {"temperature": float("nan")}]
)
def test_bad_sampling_is_refused(bad):
    with pytest.raises(UserError):
        Sampling(**bad)


def test_a_character_is_held_back_until_it_is_whole():
    detokenizer = Detokenizer(ByteTokenizer(), after=0)
    assert [detokenizer.add(byte) for byte in "é€".encode()] == ["", "é", "", "", "€"]
    assert [detokenizer.add(0xFF), detokenizer.add(0xE2), detokenizer.finish()] == [
        "\ufffd",
        "",
        "\ufffd",
    ]


def test_words_are_spelt_with_spaces_and_line_ends():
    detokenizer = Detokenizer(WordTokenizer(["<eos>", "<unk>", "a"]), after=2)
    assert "".join(map(detokenizer.add, [2, 0, 1, 2])) == " a\n<unk> a"
