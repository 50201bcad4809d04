"""The rest of the GPU's fast step, as far as a CPU can run it."""

import json
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.ranks import train
from tests.support.samples import logged, segment_losses, tiny_model, tiny_run
from txl_dist.bench.activations import activation_bytes
from txl_dist.cluster.group import Group
from txl_dist.config import EvalConfig, load_config
from txl_dist.errors import UserError
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.inference.streams.decoder import Decoder
from txl_dist.model import adaptive
from txl_dist.train import engines
from txl_dist.train.fast_paths import should_compile


@pytest.mark.parametrize("attention", ["sdpa", "triton"])
def test_all_layers_and_steps_share_one_unbroken_graph(attention, kernel_device):
    torch.compiler.reset()
    device = kernel_device
    model = tiny_model(attention=attention, dropout=0.1, dropatt=0.1, n_layer=3).to(device).train()
    counter = CompileCounterWithBackend("aot_eager")
    for layer in model.layers:
        layer.compile(dynamic=False, fullgraph=True, backend=counter)
    segment_losses(model, torch.randint(50, (2, 17)), 4, 6).mean().backward()
    assert counter.frame_count == 1 and model.u_and_v.grad.any()


def compile_without_generating_code():
    """The tracing is the same as inductor's, which would spend a minute in the C++ compiler."""
    torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
    torch._dynamo.config.error_on_recompile = True
    compile_layers = engines.compile_layers

    def checked(model):
        assert all(weight.data_ptr() % 16 == 0 for weight in model.layers.parameters())
        compile_layers(model)
        assert torch._inductor.config.compile_threads == 1  # no pool for a signal to kill

    engines.compile_layers = checked


def test_a_compiled_run_is_the_eager_run_and_never_recompiles(words, tmp_path):
    quiet = ["model.dropout=0", "model.dropatt=0", "eval.every=6"]
    arguments = tiny_run(words, tmp_path / "a", *quiet, "engine.compile=true")
    assert "compiled" in train(1, arguments, compile_without_generating_code).ok().err
    train(1, tiny_run(words, tmp_path / "b", *quiet)).ok()
    assert logged(tmp_path / "a") == pytest.approx(logged(tmp_path / "b"), abs=1e-4)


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


def split_the_softmax():
    adaptive.LOGITS_AT_ONCE = 40


def test_ranks_with_different_numbers_of_parts_agree_under_zero_3(words, tmp_path):
    train(2, tiny_run(words, tmp_path / "a", "engine.zero_stage=3"), split_the_softmax).ok()
    train(1, tiny_run(words, tmp_path / "b")).ok()
    assert logged(tmp_path / "a") == pytest.approx(logged(tmp_path / "b"), abs=1e-4)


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
def test_the_fixed_shape_decoder_predicts_as_the_stream_does(window, read_before, device):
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


def test_the_profiler_window(words, tmp_path):
    train(1, tiny_run(words, tmp_path, "log.profile_at=3", "log.profile_steps=2")).ok()
    events = json.loads((tmp_path / "trace-step-3.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2


def test_asking_for_the_kernel_on_a_cpu(txl, words, tmp_path):
    txl("train", *tiny_run(words, tmp_path, "model.attention=triton", "--dry-run")).refused("GPU")
