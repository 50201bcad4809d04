"""The Triton kernels: in Triton's interpreter, and under `pytest -m gpu` on a GPU.

The interpreter computes bf16 wrongly, and a GPU rounds fp32 products to 19 bits, so each gets
the types that it can be held to.
"""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.attention import (
    dropout_mask,
    output_and_gradients,
    plain_with_mask,
    random_inputs,
)
from tests.support.samples import segment_losses, tiny_model
from txl_dist.attention import triton_attention
from txl_dist.attention.plain import plain_attention, unseen
from txl_dist.config import EvalConfig
from txl_dist.inference.streams.cached import CachedStream

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.usefixtures("kernel_device")

# As a share of each result's largest value.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = [torch.bfloat16, torch.float16] if DEVICE == "cuda" else [torch.float32, torch.float16]
FINEST = min(DTYPES, key=TOLERANCE.get)


def inputs(*shape, dtype=FINEST):
    tensors, first_key = random_inputs(*shape, dtype=dtype)
    return [x.detach().to(DEVICE).requires_grad_() for x in tensors], first_key.to(DEVICE)


def assert_matches(tensors, first_key, dropout=0.0, plain=plain_attention):
    actual = output_and_gradients(triton_attention, tensors, first_key, dropout)
    exact = [x.detach().double().requires_grad_() for x in tensors]
    expected = output_and_gradients(plain, exact, first_key, dropout)
    for name, a, b in zip("out q k v r u v_bias".split(), actual, expected, strict=True):  # noqa: SIM905
        error = (a - b).abs().max() / b.abs().max().clamp(min=1)
        assert error < TOLERANCE[tensors[0].dtype], name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [41, 64, 80, 128])
def test_each_head_width(width, dtype):
    assert_matches(*inputs(1, 2, 70, 77, width, dtype=dtype))


@pytest.mark.parametrize("seed", range(14))
def test_ragged_shapes_with_jumping_first_keys(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries = [1, 63, 64, 65, 128, 129, 150][seed % 7]
    memory, rows_of_r = rng.choice([0, 1, 63, 64, 65, 200]), rng.choice([None, None, 1, 70, 400])
    assert_matches(*inputs(rng.randint(1, 2), rng.randint(1, 2), queries, memory, 16, rows_of_r))


@pytest.mark.parametrize("mask", ["full memory", "empty memory", "same_length", "itself alone"])
def test_each_kind_of_first_key(mask):
    tensors, first_key = inputs(1, 1, 140, 131, 16)
    query = torch.arange(140, device=DEVICE)
    first = {
        "full memory": 0,
        "empty memory": 131,
        "same_length": query + 1,
        "itself alone": query + 131,
    }
    assert_matches(tensors, torch.zeros_like(first_key) + first[mask])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_matches_plain_with_the_same_mask(dtype, monkeypatch):
    tensors, first_key = inputs(2, 2, 90, 37, 64, dtype=dtype)
    first_key //= 4
    keep = dropout_mask(triton_attention, tensors, first_key, 0.25)
    assert abs(keep[~unseen(first_key, 127).expand_as(keep)].float().mean() - 0.75) < 0.015
    # No two lanes, heads, rows, or neighbouring keys share their draws.
    block = keep[:, :, -30:, 32:96].float()
    for a, b in [block, block.unbind(1), block.chunk(2, 2), (block[..., ::2], block[..., 1::2])]:
        assert abs((a * b).mean() - 0.75**2) < 0.04
    assert_matches(tensors, first_key, 0.25, plain_with_mask(keep, monkeypatch))


def test_it_is_deterministic_and_follows_the_seed():
    tensors, first_key = inputs(1, 1, 70, 10, 16)
    first, second = (output_and_gradients(triton_attention, tensors, first_key, 0.5) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(triton_attention(*tensors, first_key, 0.5), first[0])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(axis):
    """Keys and values lie far apart in one buffer, of which only the pages used are touched."""
    tensors, first_key = inputs(3, 3, 2, 1, 16, dtype=torch.float16)
    strides = [144, 48, 16, 1]
    strides[axis] = 2**30 + 1024
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    for i in (1, 2):
        spread = buffer.as_strided(tensors[i].shape, strides, 512 * i).detach()
        tensors[i] = spread.copy_(tensors[i].detach()).requires_grad_()
    assert_matches(tensors, first_key * 0)


@pytest.mark.parametrize("wrap", ["checkpoint", "compile"])
def test_the_op_under_checkpointing_and_the_compiler(wrap):
    tensors, first_key = inputs(1, 2, 20, 9, 16)
    expected = output_and_gradients(triton_attention, tensors, first_key, 0.3)
    wrapped = {
        "checkpoint": lambda *given: checkpoint(triton_attention, *given, use_reentrant=False),
        "compile": torch.compile(triton_attention, fullgraph=True, backend="aot_eager"),
    }[wrap]
    actual = output_and_gradients(wrapped, tensors, first_key, 0.3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_op_keeps_torchs_contract():
    tensors, first_key = inputs(1, 2, 5, 3, 16)
    triton_attention(*tensors, first_key, 0.0)  # registers it
    arguments = (*tensors, first_key.int(), None, 0.0, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.txl_dist.attention.default, arguments, test_utils=checks)


def test_cached_evaluation_through_the_kernel():
    tokens, models = torch.randint(50, (1, 151)), []
    for attention in ("plain", "triton"):
        torch.manual_seed(0)
        models.append(tiny_model(attention=attention).to(DEVICE))
    stream = CachedStream(
        models[1].to(FINEST), EvalConfig(tgt_len=9, mem_len=70, clamp_len=20, same_length=True)
    )
    scores = map(stream.score, tokens[:, :-1].split(80, 1), tokens[:, 1:].split(80, 1))
    expected = segment_losses(models[0], tokens, 9, 70, same_length=True, clamp_len=20)
    torch.testing.assert_close(torch.cat(list(scores), 1), expected, rtol=TOLERANCE[FINEST], atol=0)
