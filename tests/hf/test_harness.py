"""What lm-evaluation-harness is told of a model."""

import math

import pytest
from lm_eval.api.instance import Instance

from tests.support.samples import tiny_model
from txl_dist import Corpus, LanguageModel, Sampling, TxlError
from txl_dist.data.tokenizers import ByteTokenizer
from txl_dist.harness import TxlLM


def requests(*arguments):
    return [Instance("loglikelihood", {}, arguments, 0, metadata=("task", 7, 1))]


def with_vocabulary(tokenizer):
    return LanguageModel(tiny_model(vocab_size=len(tokenizer)), tokenizer)


@pytest.mark.parametrize("separator", [None, "<end>"])
def test_the_documents_of_one_token_share_a_probability_of_one(separator):
    tokenizer = ByteTokenizer(symbols=list(b"\n<>den"))
    tokenizer.separator = separator
    model = with_vocabulary(tokenizer)
    each = [TxlLM(model).loglikelihood_rolling(requests(text))[0] for text in "\n<>den"]
    assert sum(map(math.exp, each)) == pytest.approx(1, abs=1e-5)
    assert each[-1] == pytest.approx(model.loglikelihood(separator or "\n", "n"), abs=1e-5)


def test_a_text_that_the_model_cannot_spell_is_never_right(words, capsys):
    harness = TxlLM(with_vocabulary(Corpus(words).tokenizer))
    assert harness.loglikelihood(requests("w0", " zebra")) == [(-math.inf, False)]
    assert math.isfinite(*harness.loglikelihood_rolling(requests("w0 w1\n")))
    for document in ("w0 zebra\n", "w0      w1\n"):
        assert harness.loglikelihood_rolling(requests(document)) == [-math.inf]
    assert "cannot spell 1 of the 1 documents" in capsys.readouterr().err


def test_spelling_is_judged_on_the_tokens_that_are_scored(words):
    model = with_vocabulary(Corpus(words).tokenizer)
    assert model.loglikelihood("w0", "w1") == model.loglikelihood("w0", " ") == -math.inf
    assert model.loglikelihood("w0 w", "1") == model.loglikelihood("w0", " w1") > -math.inf
    without_newlines = with_vocabulary(ByteTokenizer(dropped=[10]))
    assert without_newlines.loglikelihood("a", "b\nc") == -math.inf


def test_a_question_with_no_choice_that_the_model_can_spell_is_refused(words):
    harness = TxlLM(with_vocabulary(Corpus(words).tokenizer))
    harness.loglikelihood(requests("w0", " zebra") + requests("w0", " w1"))
    with pytest.raises(TxlError, match="none of the choices of question 7 in task"):
        harness.loglikelihood(requests("w0", " zebra") + requests("w0", " yak"))


def test_generation_stops_at_the_end_of_text(words):
    model = with_vocabulary(Corpus(words).tokenizer)
    unstopped = model.generate("w1", 9, Sampling(temperature=0))
    model.tokenizer.separator = last = unstopped.split()[-1]
    (answer,) = TxlLM(model).generate_until(requests("w1", {"until": [], "max_gen_toks": 9}))
    assert answer == unstopped[: unstopped.index(last)]


def test_generation_settings_are_honoured_or_refused(words):
    harness = TxlLM(with_vocabulary(Corpus(words).tokenizer))

    def answer(**settings):
        return harness.generate_until(requests("w1", {"max_new_tokens": 9, **settings}))[0]

    assert len(answer().replace("\n", " <eos> ").split()) == 9
    assert answer() == answer(do_sample=True, temperature=1.0, top_k=1) == answer(num_beams=1)
    assert answer() != answer(do_sample=True, temperature=1.0)
    for name in ("num_beams", "repetition_penalty", "unheard_of"):
        with pytest.raises(TxlError, match=name):
            answer(**{name: 2})
