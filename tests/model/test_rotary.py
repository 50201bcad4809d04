"""Rotary positions, grouped heads, RMSNorm, SwiGLU and attention sinks, from scratch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import train
from tests.support.samples import assert_same_run, logged, segment_losses, tiny_model, tiny_run
from txl_dist import CompressConfig, MemoryTransformer, Sampling
from txl_dist.analysis.attention import observe
from txl_dist.config import EvalConfig
from txl_dist.config.model import LLAMA_LAYER
from txl_dist.data.corpus import ArrayTokens
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.generate import generate_each
from txl_dist.inference.streams import open_padded, open_stream
from txl_dist.inference.streams.decoder import Decoder

LAYER = LLAMA_LAYER | {"n_head": 4, "n_kv_head": 2, "d_head": 6}
KEYS = [f"model.{key}={value}" for key, value in (LAYER | {"sink_len": 2, "dropatt": 0}).items()]


def rotary(compress=None, **changes):
    torch.manual_seed(0)
    return tiny_model(compress, **LAYER | changes)


@given(
    sink_len=st.integers(0, 5),
    mem_len=st.integers(0, 9),
    function=st.sampled_from([None, "conv", "most_used"]),
    window=st.sampled_from([None, 7]),
    cuts=st.lists(st.integers(1, 23), unique=True, max_size=5),
    has_documents=st.booleans(),
)
def test_cached_inference_in_any_chunks_is_the_plain_forward_pass(
    sink_len, mem_len, function, window, cuts, has_documents
):
    compress = function and CompressConfig(cmem_len=3, rate=2, function=function)
    shape = {"sink_len": sink_len, "sliding_window": window}
    fast, plain = (rotary(compress, attention=name, **shape) for name in ("auto", "plain"))
    ids, starts = torch.randint(50, (2, 25)), torch.rand(2, 24) < 0.1 * has_documents
    expected = segment_losses(plain, ids, 4, mem_len, starts)
    torch.testing.assert_close(segment_losses(fast, ids, 4, mem_len, starts), expected)
    stream = open_stream(
        fast, EvalConfig(tgt_len=4, mem_len=mem_len, cmem_len=3 * bool(compress)), 2
    )
    chunks = (x.tensor_split(sorted(cuts), 1) for x in (ids[:, :-1], ids[:, 1:], starts))
    torch.testing.assert_close(torch.cat(list(map(stream.score, *chunks)), 1), expected.detach())


def test_gradients_match_plain_attention():
    ids, gradients = torch.randint(50, (2, 17)), []
    for attention in ("sdpa", "plain"):
        model = rotary(attention=attention, sink_len=2, qk_norm=True).train()
        segment_losses(model, ids, 4, 5).mean().backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    torch.testing.assert_close(*gradients)


def test_sinks_are_the_rows_of_the_newest_documents_first_tokens():
    model, ids = rotary(sink_len=3, n_layer=3), torch.randint(50, (1, 20))
    memory, starts = model.empty_memory(1, 4), torch.arange(20)[None] == 7
    for at in range(0, 20, 4):
        _, memory = model.forward_hidden(ids[:, at : at + 4], memory, starts=starts[:, at : at + 4])
    _, alone = model.forward_hidden(ids[:, 7:10], model.empty_memory(1, 3))
    view = memory.with_sinks(model.sink_rows(memory))
    torch.testing.assert_close([rows[:, :3] for rows in view.rows], list(alone.rows))
    assert view.filled.tolist() == [7]


@pytest.mark.parametrize("keys", [{}, {"within_documents": True}, {"sliding": True, "mem_len": 0}])
def test_a_text_cut_into_lanes_keeps_its_sinks(keys):
    model = rotary(sink_len=5)
    text = ArrayTokens(np.random.RandomState(0).randint(50, size=300), np.array([0, 90, 130, 134]))
    settings = EvalConfig(**{"tgt_len": 4, "mem_len": 4} | keys)
    whole = evaluate(model, text, settings).nats
    for lanes in (2, 5, 37):
        cut = evaluate(model, text, settings.model_copy(update={"lanes": lanes}))
        assert cut.nats == pytest.approx(whole, abs=1e-4)


def test_long_prompts_of_unequal_length_keep_their_sinks():
    model, settings = rotary(sink_len=2), EvalConfig(tgt_len=4, mem_len=4)
    prompts = [torch.randint(50, (length,)).tolist() for length in (61, 30)]
    drawn = list(generate_each(model, settings, prompts, 9, Sampling(temperature=0)))
    for prompt, own in zip(prompts, zip(*drawn, strict=True), strict=True):
        h = open_stream(model, settings).read(torch.tensor([[*prompt, *own[:-1]]]))
        with torch.inference_mode():
            assert model.softmax.log_probabilities(h[0, -9:]).argmax(1).tolist() == list(own)


def test_the_other_streams_agree():
    model, settings = rotary(sink_len=2), EvalConfig(tgt_len=4, mem_len=4)
    ids = torch.randint(50, (2, 20))
    cached = open_padded(model, settings, [0, 3]).read(ids)
    uncached = open_padded(model.train(), settings, [0, 3])
    in_two = torch.cat([uncached.read(part) for part in ids.split(13, 1)], 1)
    torch.testing.assert_close(in_two[:, 3:].detach(), cached[:, 3:])

    model = rotary(sliding_window=6)
    stream, twin = open_stream(model, settings, 2), open_stream(model, settings, 2)
    decoder = Decoder(stream)
    for token in ids.split(1, 1):
        torch.testing.assert_close(decoder.predict(token), twin.predict(token))


def test_a_memory_transformer_gives_the_same_whole_and_by_steps():
    model, vectors = MemoryTransformer(rotary().config).eval(), torch.randn(2, 12, 16)
    whole, _ = model(vectors, memory := model.empty_memory(2, 5))
    for step in range(12):
        output, memory = model(vectors[:, step : step + 1], memory)
        torch.testing.assert_close(output[:, 0], whole[:, step])


def test_the_sinks_share_of_attention_is_measured():
    model = rotary(sink_len=2, init_std=1e-6)  # so all keys get the same
    seen = observe(model, EvalConfig(tgt_len=1, mem_len=5), ArrayTokens(np.arange(50)), segments=3)
    expected = {"sinks": 2 / 8, "compressed": 0, "memory": 5 / 8, "segment": 1 / 8}
    assert seen.shares == pytest.approx(expected, abs=1e-4)


def test_grouped_heads_also_go_with_relative_positions():
    grouped, full = tiny_model(n_head=4, n_kv_head=2), tiny_model(n_head=4)
    weights = dict(grouped.state_dict())
    for name in [name for name in weights if "key_value" in name]:
        weights[name] = weights[name].view(4, 7, 16).repeat_interleave(2, 0).view(-1, 16)
    full.load_state_dict(weights)
    ids = torch.randint(50, (2, 13))
    torch.testing.assert_close(segment_losses(grouped, ids, 4, 4), segment_losses(full, ids, 4, 4))


def test_every_engine_trains_the_same_run_and_a_restart_is_exact(words, tmp_path):
    def run(name, ranks, *options):
        settings = [*KEYS, "compress.cmem_len=4", "train.within_documents=true", *options]
        train(ranks, tiny_run(words, tmp_path / name, *settings)).ok()
        return logged(tmp_path / name)

    expected = run("straight", 1)
    run("restarted", 1, "train.stop_at=5"), run("restarted", 1)
    assert_same_run(tmp_path / "restarted", tmp_path / "straight")
    engines = ("engine.zero_stage=0", "engine.zero_stage=3", "engine.zero_stage=2")
    for engine, stop in zip(engines, (3, 7, 10), strict=True):
        run("mixed", 2, engine, f"train.stop_at={stop}", "model.activation_checkpointing=true")
    assert run("mixed", 2, "engine.name=fairscale") == pytest.approx(expected, abs=1e-4)
    replicas = run("replicas", 2, "train.replicas=2", "train.sync_every=4")
    assert replicas[1] == pytest.approx(expected[1], abs=1e-5) and replicas[12] < replicas[1] - 0.5


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ("model.n_kv_head=3", "does not divide"),
        ("model.d_head=5", "even model.d_head"),
        ("model.attention=triton", "model.attention=triton"),
        ("eval.same_length=true", "eval.same_length"),
        ("eval.clamp_len=3", "eval.clamp_len"),
        ("model.positions=relative", "model.sink_len"),
        ("model.family=llama model.norm=layer", "model.norm=rms"),
        ("optim.only_compressors=true", "compress.cmem_len"),
    ],
)
def test_what_does_not_go_together_is_refused_by_name(settings, mention, txl):
    txl("plan", *KEYS, *settings.split()).refused(mention)
