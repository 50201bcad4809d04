"""Models in transformers and in lm-evaluation-harness, against txl_dist's own results."""

import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import txl_dist.hf
from tests.support import samples
from tests.support.samples import prose, tiny_model
from txl_dist import CompressConfig, Corpus, LanguageModel, Sampling
from txl_dist.cli import main
from txl_dist.harness import TxlLM

GREEDY = Sampling(temperature=0)
PROMPTS = ["w1 w2 w0 w5 w1 w0 w0 w3 w7 w1 w2 w4 w0", "w3", "w0 w9\nw1 w4"]
KINDS = {
    "word": {"cutoffs": (10, 40), "div_val": 2},
    "byte": {"compress": CompressConfig(cmem_len=4, rate=2), "tie_weight": False},
    "bpe": {"cutoffs": (50,), "gating": "gru"},
    "char": {"final_norm": True},
}


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory):
    """A model as txl_dist opens it, and the folder for transformers."""
    folder = tmp_path_factory.mktemp(request.param)
    tokenizer = Corpus(samples.prepared(folder, request.param)).tokenizer
    torch.manual_seed(0)
    model = tiny_model(vocab_size=len(tokenizer), **KINDS[request.param])
    if request.param == "bpe":
        model.embedding.order.set(torch.randperm(len(tokenizer)), model.device)
    same_length = request.param == "char"
    LanguageModel(model, tokenizer).save(
        folder / "own", tgt_len=4, mem_len=6, same_length=same_length
    )
    assert main(["export", str(folder / "own"), "--format=hf", f"--out={folder}/hf"]) == 0
    return txl_dist.load(folder / "own"), folder / "hf"


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def losses(logits, ids):
    return -logits[0, :-1].gather(1, ids[0, 1:, None])[:, 0]


def test_a_text_100_times_the_memory_scores_the_same_whole_and_in_pieces(both):
    own, folder = both
    model, tokenizer = opened(folder)
    text = prose(130 if own.tokenizer.kind in ("word", "bpe") else 35)
    ids = tokenizer(text, return_tensors="pt").input_ids
    scores = own.score_tokens(text)
    assert ids[0, 1:].tolist() == [score.id for score in scores] and len(scores) > 600
    expected = pytest.approx([score.nll for score in scores], abs=1e-5)

    whole = model(ids, labels=ids)
    assert losses(whole.logits, ids).tolist() == expected
    assert whole.loss.item() == pytest.approx(own.score(text).loss, abs=1e-5)
    cache, logits = None, []
    for piece in ids.split(97, 1):
        output = model(piece, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    assert losses(torch.cat(logits, 1), ids).tolist() == expected

    learning = model.train()(ids[:, :51], labels=ids[:, :51])
    assert abs(learning.loss - losses(whole.logits, ids)[:50].mean()) < 1e-5
    learning.loss.backward()
    assert model.model.layers[0].query.weight.grad.any()


def test_greedy_generation_is_the_same_in_padded_batches(both):
    own, folder = both
    model, tokenizer = opened(folder)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    found = model.generate(**batch, max_new_tokens=20)[:, -20:]
    assert found.tolist() == [own.generate_ids(p, 20, GREEDY)[0].tolist() for p in PROMPTS]
    assert own.generate_batch(PROMPTS, 20, GREEDY) == [own.generate(p, 20, GREEDY) for p in PROMPTS]

    options = {"max_new_tokens": 8, "num_beams": 3}
    cached = model.generate(**batch, **options)
    assert cached.tolist() == model.generate(**batch, **options, use_cache=False).tolist()


def test_a_pipeline_and_a_second_save(both, tmp_path):
    own, folder = both
    for part in opened(folder):
        part.save_pretrained(tmp_path)
    generator = pipeline("text-generation", tmp_path, max_new_tokens=12, do_sample=False)
    for prompt, (answer,) in zip(PROMPTS, generator(PROMPTS, batch_size=2), strict=True):
        assert answer["generated_text"] == prompt + own.generate(prompt, 12, GREEDY)


def test_continuations_and_stop_strings(both):
    own, _ = both
    pairs = [("w1 w2", " w3 w0\n"), (prose(9) + "w0", " w5\n"), ("w2 w4", "")]
    for (context, continuation), found in zip(pairs, own.loglikelihoods(pairs), strict=True):
        scores = own.score_tokens(own.tokenizer.encode(context + continuation))
        scored = scores[len(own.tokenizer.encode(context)) - 1 :]
        assert found.loglikelihood == pytest.approx(-sum(score.nll for score in scored), abs=1e-4)
    sampling = Sampling(seed=0)
    text = own.generate("w1", 40, sampling)
    assert own.generate("w1", 40, sampling, stop=["never", text[9:12]]) == text.split(text[9:12])[0]

    request = SimpleNamespace(args=("w1", {"until": ["never"], "max_gen_toks": 5}))
    assert TxlLM(own).generate_until([request]) == [own.generate("w1", 5, GREEDY)]
    assert TxlLM(own).loglikelihood([SimpleNamespace(args=pairs[0])]) == own.loglikelihoods(
        pairs[:1]
    )


def test_what_cannot_be_handed_over_is_refused(letters, txl, tmp_path, monkeypatch):
    model = tiny_model(vocab_size=256, positions="vaswani")
    LanguageModel(model, Corpus(letters).tokenizer).save(tmp_path / "own", tgt_len=4, mem_len=4)
    export = ["export", tmp_path / "own", "--format=hf", "--out", tmp_path / "hf"]
    txl(*export).refused("model.positions")
    txl("lm-eval", tmp_path / "own", "--model", "hf").refused("--model")

    for name in [name for name in sys.modules if name.startswith("txl_dist.hf")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("transformers", "lm_eval.__main__"):
        monkeypatch.setitem(sys.modules, name, None)
    txl(*export).refused("pip install 'txl_dist[hf]'")
    txl("lm-eval", tmp_path / "own").refused("pip install 'txl_dist[lm-eval]'")
