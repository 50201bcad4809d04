"""A user's layer that encodes positions itself, and one that knows its place in the model."""

from functools import partial

import pytest
import torch

from tests.support.samples import ROOT, TINY, segment_losses, tiny_model
from txl_dist import CompressConfig, Layer, MemoryTransformer, TxlError
from txl_dist.check.fast_paths import check_inference, shrunk
from txl_dist.config import EvalConfig, load_config
from txl_dist.inference.streams import open_stream
from txl_dist.inference.streams.decoder import Decoder
from txl_dist.model.layer import Context

ROTARY = "research:Rotary"
close = partial(torch.testing.assert_close, rtol=0, atol=2e-5)


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_rotary_scores_are_the_formula():
    model = tiny_model(layer=ROTARY, d_head=8)
    layer, rows = model.layers[1], torch.randn(1, 9, 16)
    assert layer.index == 1 and not any(
        "position" in n or "u_and_v" in n for n in model.state_dict()
    )
    found = layer.operands(
        rows[:, 4:], Context(torch.zeros(1, 5), None, rows[:, :4], torch.empty(9, 16))
    )
    q, k = (
        torch.complex(*x.chunk(2, -1))
        for x in (layer.project_queries(rows[:, 4:]), layer.project_rows(rows)[0])
    )
    distances = torch.arange(4, 9)[:, None] - torch.arange(9)
    turns = torch.exp(1j * distances[..., None] * 10_000 ** -(torch.arange(4) / 4))
    close(found.q @ found.k.mT, (q[..., None, :] * k[:, :, None].conj() * turns).real.sum(-1))


@pytest.mark.parametrize("attention", ["plain", "tiled", "sdpa"])
@pytest.mark.parametrize("cmem_len", [0, 4])
def test_rotary_positions_are_right_in_cached_inference(attention, cmem_len):
    model = tiny_model(CompressConfig(cmem_len=cmem_len, rate=2), layer=ROTARY, attention=attention)
    tokens = torch.randint(50, (2, 41))
    expected = segment_losses(model, tokens, 4, 6)
    stream = open_stream(model, EvalConfig(tgt_len=4, mem_len=6, cmem_len=cmem_len), 2)
    inputs, targets = (x.tensor_split([1, 7, 20], 1) for x in (tokens[:, :25], tokens[:, 1:26]))
    close(torch.cat(list(map(stream.score, inputs, targets)), 1), expected[:, :25])
    decoder = stream if cmem_len else Decoder(stream)
    for at in range(25, 40):
        close(
            -decoder.predict(tokens[:, at, None]).gather(1, tokens[:, at + 1, None])[:, 0],
            expected[:, at],
        )


def test_an_agent_with_rotary_positions_acts_as_it_learns():
    config = tiny_model(layer=ROTARY).config
    model, vectors = MemoryTransformer(config), torch.randn(2, 12, 16)
    whole, _ = model(vectors, memory := model.empty_memory(2, 5))
    with torch.no_grad():
        for step in range(12):
            output, memory = model(vectors[:, step, None], memory)
            close(output[:, 0], whole[:, step])
    with pytest.raises(TxlError, match="Compressive memory needs"):
        MemoryTransformer(config, CompressConfig(cmem_len=2))


class HalfRotary(Layer):
    def rotate(self, heads, positions):
        return heads


def test_what_would_have_no_effect_is_refused():
    with pytest.raises(TxlError, match="has_relative_positions = False"):
        tiny_model(layer=f"{__name__}:HalfRotary")
    with pytest.raises(TxlError, match="untie_r"):
        tiny_model(layer=ROTARY, untie_r=True)
    with pytest.raises(TxlError, match="clamp_len"):
        open_stream(tiny_model(layer=ROTARY), EvalConfig(tgt_len=4, mem_len=6, clamp_len=3))


class ByPlaceInTheCall(Layer):
    def project_rows(self, rows, **frozen):
        return super().project_rows(rows, **frozen) * torch.arange(rows.size(1)).cos()[:, None]


@pytest.mark.parametrize(
    ("layer", "is_right"), [(ROTARY, True), (f"{__name__}:ByPlaceInTheCall", False)]
)
def test_txl_check_finds_wrong_cached_scores_though_the_layers_start_at_zero(layer, is_right):
    settings = [f"{key}={value}" for key, value in TINY.items()]
    config = shrunk(
        load_config("demo", [*settings, "model.zero_init=true", f"model.layer={layer}"])
    )
    assert (check_inference(config, torch.device("cpu")).problem is None) == is_right
