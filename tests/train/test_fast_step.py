"""The rest of the GPU's fast step, as far as a CPU can run it."""

import copy
import json
import os
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.ranks import train
from tests.support.samples import logged, tiny_model, tiny_run
from txl_dist.bench.workloads import activation_bytes
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.config import EvalConfig, load_config
from txl_dist.errors import UserError
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.inference.streams.decoder import Decoder
from txl_dist.model import adaptive
from txl_dist.model.regularisers import DropoutSeeds
from txl_dist.train.engines.flat import FlatModel
from txl_dist.train.place import should_compile


@pytest.mark.parametrize(("attention", "n_layer"), [("sdpa", 8), ("triton", 2)])
def test_all_blocks_and_steps_share_one_unbroken_graph(
    attention, n_layer, kernel_device, monkeypatch
):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    counted = partial(torch.compile, fullgraph=True, backend=counter, dynamic=False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: counted(function))
    model = tiny_model(attention=attention, dropout=0.1, dropatt=0.1, n_layer=n_layer)
    flat = FlatModel(model.to(kernel_device).train())
    flat.set_compiled(True)
    assert torch._inductor.config.compile_threads == 1  # no pool for a signal to kill
    tokens, memory = torch.randint(50, (2, 4)), model.empty_memory(2, 6)
    for step in torch.arange(2, dtype=torch.int32, device=kernel_device):
        seeds = DropoutSeeds.of(step[None], range(2), n_layer)
        nll, memory, _ = flat(tokens, tokens, memory, seeds=seeds)
        nll.mean().backward()
    assert counter.frame_count == 4  # a block, the loss, and dropout on hidden states and positions
    assert all(tensor.grad.any() for tensor in flat.flats)


@pytest.mark.parametrize(
    "options", [{"activation_checkpointing": True, "untie_r": True}, {"positions": "vaswani"}]
)
def test_flat_parameters_get_the_gradients_of_the_named_ones(options):
    model = tiny_model(n_layer=8, d_inner=23, cutoffs=(10, 30), div_val=2, **options)
    twin, tokens = copy.deepcopy(model), torch.randint(50, (2, 5))
    flat = FlatModel(model, world_size=3)
    for module in (flat, twin):
        module(tokens, tokens, twin.empty_memory(2, 4)).nll.mean().backward()
    gradient_of = flat.by_name(lambda tensor: tensor.grad)
    assert [name for name, _ in model.named_parameters()] == [*dict(twin.named_parameters())]
    for name, weight in twin.named_parameters():
        torch.testing.assert_close(gradient_of(name), weight.grad, rtol=0, atol=0)
    assert len(flat.flats) == 5 and all(len(tensor) % (3 * 8) == 0 for tensor in flat.flats)
    assert all(weight.data_ptr() % 16 == 0 for weight in model.parameters())


def never_recompile():
    torch.compile = partial(torch.compile, fullgraph=True)
    mark = PROGRESS.mark

    def after_the_first_step(place=None):
        torch._dynamo.config.error_on_recompile |= place == "step 2"
        mark(place)

    PROGRESS.mark = after_the_first_step


def compile_without_generating_code():
    """The tracing is the same as Inductor's, which spends a minute in the C++ compiler."""
    never_recompile()
    torch.compile = partial(torch.compile, backend="aot_eager")


def fail_to_compile_on_rank_1():
    def backend(graph, inputs):
        if os.environ["RANK"] == "1":
            raise OSError("the compiler ran out of disk")
        return graph.forward

    torch.compile = partial(torch.compile, backend=backend)


@pytest.fixture(scope="module")
def eager(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eager")
    train(1, tiny_run(words, folder)).ok()
    return logged(folder)


@pytest.mark.slow
def test_inductor_with_overlapping_reduction_gives_the_eager_run(eager, words, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"overlap_comm": true}}')
    options = ["engine.compile=true", "eval.every=6", "--deepspeed_config", tmp_path / "ds.json"]
    outcome = train(2, tiny_run(words, tmp_path, *options), never_recompile).ok()
    assert "compiled" in outcome.err and "failed to compile" not in outcome.err
    assert logged(tmp_path) == pytest.approx(eager, abs=1e-4)


def test_compiled_recomputation_gives_the_eager_run(eager, words, tmp_path):
    options = ["engine.compile=true", "model.activation_checkpointing=true", "engine.zero_stage=0"]
    outcome = train(1, tiny_run(words, tmp_path, *options), compile_without_generating_code).ok()
    assert "failed to compile" not in outcome.err
    assert logged(tmp_path) == pytest.approx(eager, abs=1e-4)


def test_a_failed_compilation_is_reported_once_and_all_ranks_run_eagerly(eager, words, tmp_path):
    outcome = train(2, tiny_run(words, tmp_path, "engine.compile=true"), fail_to_compile_on_rank_1)
    assert outcome.ok().err.count("failed to compile") == outcome.err.count("out of disk") == 1
    assert logged(tmp_path) == pytest.approx(eager, abs=1e-4)


def test_a_gpu_whose_triton_cannot_build_runs_uncompiled(capsys):
    gpu = Group(device=torch.device("cuda"))  # the tests hide any real one, so Triton does fail
    assert not should_compile(load_config("demo"), gpu)
    assert capsys.readouterr().err.count("Python's headers") == 1
    with pytest.raises(UserError, match="Python's headers"):
        should_compile(load_config("demo", ["engine.compile=true"]), gpu)


def test_a_softmax_in_parts_gives_the_same_in_a_fraction_of_the_memory(monkeypatch):
    model = tiny_model(vocab_size=3000, cutoffs=(1000, 2000), div_val=2)
    h, targets, results = (
        torch.randn(4, 101, 16).requires_grad_(),
        torch.randint(3000, (4, 101)),
        [],
    )
    for limit in (10**9, 20_000):
        monkeypatch.setattr(adaptive, "LOGITS_AT_ONCE", limit)
        nll = model.softmax(h, targets)
        gradients = torch.autograd.grad(nll.mean(), [h, *model.softmax.parameters()])
        peak = activation_bytes(model, lambda: model.softmax(h, targets).mean())["peak"]
        results.append(((nll, *gradients), peak))
    (whole, whole_peak), (in_parts, peak) = results
    torch.testing.assert_close(in_parts, whole)
    assert peak < 4 * 404 * 1000 / 2 and whole_peak > 4 * 404 * 1000  # the head's fp32 logits


@given(st.lists(st.integers(0, 49), min_size=1, max_size=20), st.integers(0, 5))
def test_padded_tails_change_no_loss_and_no_gradient(targets, spare):
    softmax = tiny_model(cutoffs=(10, 30), div_val=2).softmax
    h, targets = torch.randn(1, len(targets), 16).requires_grad_(), torch.tensor([targets])
    counts = [sum(int(target) in tail for target in targets[0]) for tail in softmax.clusters[1:]]
    results = []
    for tail_rows in (None, [min(count + spare, targets.numel()) for count in counts]):
        nll = softmax(h, targets, tail_rows)
        results.append([nll, *torch.autograd.grad(nll.mean(), [h, *softmax.parameters()])])
    torch.testing.assert_close(*results)


def test_too_few_tail_rows_are_an_error_and_not_a_wrong_loss():
    with pytest.raises(RuntimeError, match="more targets than tail_rows"):
        tiny_model(cutoffs=(10,)).softmax(torch.randn(1, 3, 16), torch.full((1, 3), 20), [2])


def split_the_softmax():
    adaptive.LOGITS_AT_ONCE = 40


def test_ranks_with_different_numbers_of_parts_agree_under_zero_3(eager, words, tmp_path):
    train(2, tiny_run(words, tmp_path, "engine.zero_stage=3"), split_the_softmax).ok()
    assert logged(tmp_path) == pytest.approx(eager, abs=1e-4)


def test_the_forward_pass_never_reads_from_the_device():
    """Tensors on the meta device have no values, so any wait for one would raise."""
    with torch.device("meta"):
        model = tiny_model(attention="sdpa", cutoffs=(10, 30), div_val=2, dropword=0.1).train()
    tokens = torch.randint(50, (2, 8))
    out = model(tokens, tokens, model.empty_memory(2, 8), starts=tokens < 5)
    out.nll.mean().backward()
    assert out.nll.is_meta and model.u_and_v.grad is not None


def test_a_memory_as_long_as_the_segment_is_not_copied():
    inputs = [torch.randn(2, 4, 16)] * 2
    assert tiny_model().empty_memory(2, 4).after(inputs).rows[0].data_ptr() == inputs[0].data_ptr()


@pytest.mark.parametrize("read_before", [0, 3, 30])
@pytest.mark.parametrize(
    "window",
    [
        {},
        {"same_length": True, "clamp_len": 2},
        {"zero_memory": True},
        {"mem_len": 0, "tgt_len": 1},
    ],
)
def test_the_fixed_shape_decoder_predicts_as_the_stream_does(window, read_before, device, capsys):
    """On a GPU, this is the CUDA graph."""
    model = tiny_model(cutoffs=(20,)).to(device)
    settings = EvalConfig(**{"tgt_len": 4, "mem_len": 6} | window)
    stream, twin, tokens = (
        CachedStream(model, settings, 2),
        CachedStream(model, settings, 2),
        torch.randint(50, (2, 45)),
    )
    for token in tokens[:, :read_before, None].unbind(1):
        stream.read(token), twin.read(token)
    decoder = Decoder(twin)
    for token in tokens[:, read_before:, None].unbind(1):
        torch.testing.assert_close(decoder.predict(token), stream.predict(token))
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_the_profiler_window(words, tmp_path):
    train(1, tiny_run(words, tmp_path, "log.profile_at=3", "log.profile_steps=2")).ok()
    events = json.loads((tmp_path / "trace-step-3.json").read_text())["traceEvents"]
    adam_steps = sum(event["name"].startswith("Optimizer.step") for event in events)
    assert adam_steps == 2 * 3  # one for each flat tensor


def test_asking_for_the_kernel_on_a_cpu(txl, words, tmp_path):
    txl("train", *tiny_run(words, tmp_path, "model.attention=triton", "--dry-run")).refused("GPU")
