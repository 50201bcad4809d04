"""Small models through the real commands, with every engine."""

import json
import re

import pytest

from tests.cuda.runs import UNCOMPILED, train, txl
from tests.cuda.trace import Event, Trace
from tests.support.samples import logged, prose
from txl_dist import prepare
from txl_dist.config.model import LLAMA_LAYER


def assert_same_collectives(run):
    first, *others = (trace.of("collective") for trace in run.traces)
    assert all(other == first for other in others)
    if others:
        assert first
        sent, received = run.traces[0].of("send"), run.traces[1].of("receive")
        to_rank_1 = [e.details["count"] for e in sent if e.details["peer"] == 1]
        assert to_rank_1 == [e.details["count"] for e in received if e.details["peer"] == 0]


def assert_replayed(run, steps):
    """Most of the steps are replays that never wait. A tail that grows needs a new capture."""
    for trace in run.traces:
        replayed = [trace.step(n) for n in steps if not trace.step(n).of("capture")]
        assert len(replayed) >= len(steps) / 2 and len(trace.graph()) > 100
        for step in replayed:
            assert len(step.of("replay")) == 1 and len(step.launches()) < 10
            assert step.stalls() == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_path_trains_resumes_evaluates_and_generates(ranks, words, tmp_path):
    first = train(words, tmp_path, "train.stop_at=6", "eval.every=12", ranks=ranks).clean()
    assert "ZeRO 1, bf16, triton attention, compiled, CUDA graphs" in first.err
    assert_replayed(first, range(2, 6))
    kernels = first.trace.graph().names("kernel")
    assert {"forward", "backward_queries", "backward_keys", "backward_positions"} <= set(kernels)
    assert any(name.startswith("triton_") for name in kernels)  # Inductor's

    resumed = train(words, tmp_path, "eval.every=12", ranks=ranks).clean()
    assert "Resuming from step 6" in resumed.err and list(logged(tmp_path, "valid/loss")) == [12]
    assert_replayed(resumed, range(8, 12))

    scored = txl("eval", tmp_path, "--json", "eval.lanes=2", ranks=ranks).clean()
    assert json.loads(scored.out)["tokens"] > 0 and "forward" in scored.trace.names("kernel")
    for run in (first, resumed):
        assert_same_collectives(run)
    assert len(txl("generate", tmp_path, "--tokens=7").clean().trace.of("replay")) == 7


@pytest.mark.parametrize(
    ("options", "has_graph"),
    [
        ("engine.zero_stage=0", True),
        ("engine.zero_stage=2 train.batch_size=3 train.micro_batch_size=1", True),
        ("engine.zero_stage=3", False),
        ("engine.offload=optimizer", False),
        ("engine.name=fairscale", False),
        ("engine.name=fairscale engine.zero_stage=2", False),
        ("engine.precision=fp16 eval.precision=fp16 optim.spike_threshold=6", True),
        ("optim.name=muon", True),
        ("compress.cmem_len=5 train.within_documents=true", True),
        ("model.attention=sdpa model.activation_checkpointing=true model.dropword=0.1", True),
    ],
)
def test_each_option_trains_on_two_ranks_and_resumes_on_one(options, has_graph, words, tmp_path):
    options = [*options.split(), UNCOMPILED, "eval.every=6"]
    first = train(words, tmp_path, *options, "train.stop_at=6", ranks=2).clean()
    assert_same_collectives(first)
    resumed = train(words, tmp_path, *options).clean()
    assert list(logged(tmp_path, "valid/loss")) == [6, 12]
    if has_graph:
        assert_replayed(first, range(2, 6))
        assert_replayed(resumed, range(8, 12))
    assert json.loads(txl("eval", tmp_path, "--json").clean().out)["tokens"] > 0
    assert txl("generate", tmp_path, "--tokens=3").clean().out


def test_a_plain_step_never_waits_for_the_device(words, tmp_path):
    run = train(words, tmp_path, UNCOMPILED, "engine.cuda_graphs=false", ranks=2).clean()
    assert [trace.step(5).stalls() for trace in run.traces] == [[], []]
    assert len(run.trace.step(5).launches()) > 100


def test_weights_are_gathered_inside_the_graph_while_earlier_blocks_compute(words, tmp_path):
    run = train(words, tmp_path, UNCOMPILED, "model.n_layer=4", "train.steps=3", ranks=2).clean()
    captured = run.trace[run.trace.index(Event("capture", "begin", {})) :]
    events = Trace(captured).of("collective", "wait", "product")
    letters = "".join({"all-gather": "G"}.get(e.name, e.kind[0]) for e in events)
    # Five gathers start. The embeddings, and then each block, wait for one more and compute.
    assert re.match(r"G{5}(wp+){5}", letters), letters
    assert [event.details["launches"] for event in events.of("wait")[:5]] == [1, 2, 3, 4, 5]
    assert run.trace.graph().names("collective").count("all-gather") == 5


def test_replicas_replay_and_exchange_without_waiting_for_the_device(words, tmp_path):
    options = [UNCOMPILED, "train.replicas=2", "train.sync_every=3", "train.sync_delay=1"]
    first = train(words, tmp_path, *options, "train.stop_at=6", "eval.every=6", ranks=2).clean()
    ours, theirs = (trace.step(3).of("collective") for trace in first.traces)
    assert ours == theirs and {event.name for event in ours} == {"all-reduce"}
    assert not first.trace.graph().of("collective")
    assert [bool(first.trace.step(n).of("collective")) for n in (2, 3, 4)] == [False, True, False]
    assert not any(first.trace.step(n).stalls() for n in (2, 3, 4))
    assert "Resuming from step 6" in train(words, tmp_path, *options, ranks=2).clean().err


def test_an_imported_models_layer_is_compiled_and_replayed_with_fused_attention(tmp_path):
    pairs = [{"prompt": prose(2, seed), "completion": f"={seed}"} for seed in range(60)]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    corpus = prepare(tmp_path / "pairs.json", out=tmp_path / "corpus").corpus.folder
    keys = LLAMA_LAYER | {"family": "qwen3", "n_kv_head": 1, "sink_len": 2, "dropatt": 0}
    keys |= {"cutoffs": "[]", "div_val": 1}
    options = [*(f"model.{key}={value}" for key, value in keys.items()), "eval.every=12"]
    options += ["compress.cmem_len=4", "train.within_documents=true"]
    folder = tmp_path / "run"
    first = train(corpus, folder, *options, "train.stop_at=6", ranks=2).clean()
    assert "bf16, sdpa attention, compiled, CUDA graphs" in first.err
    assert_replayed(first, range(2, 6))
    assert_same_collectives(first)
    kernels = " ".join(first.trace.graph().names("kernel"))
    assert "fmha" in kernels and "SoftMax" not in kernels and "softmax_warp" not in kernels
    train(corpus, folder, *options, "engine.zero_stage=3").clean()
    assert txl("generate", folder, "--tokens=9").clean().out
