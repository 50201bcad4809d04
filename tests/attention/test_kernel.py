"""The Triton kernels: in Triton's interpreter, and under `pytest -m gpu` on a GPU.

The interpreter computes bf16 wrongly, and a GPU rounds fp32 products to 19 bits, so each gets
the types that it can be held to.
"""

import random
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.support.attention import dropout_mask, output_and_gradients, random_inputs
from tests.support.samples import segment_losses, tiny_model
from txl_dist.attention import triton_attention
from txl_dist.attention.dropout import lane_mask
from txl_dist.attention.fused import configs, launch
from txl_dist.attention.fused.configs import KernelConfig, Variant
from txl_dist.attention.fused.launch import Launch
from txl_dist.attention.fused.trial import CANDIDATES
from txl_dist.attention.plain import attention_mask, plain_attention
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


def lane_seeds(lanes):
    return torch.tensor([-(2**31), 2**31 - 1, 12345][:lanes], dtype=torch.int32, device=DEVICE)


def filled_with_nan(like, *size, **options):
    new = like.new_zeros(*size, **options)
    return new.fill_(torch.nan) if new.is_floating_point() else new


def split_attention(q, k, v, r, u, v_bias, first_key, dropout, *, memory, seeds=None):
    """The kernel, given the first `memory` keys and values as tensors with their own strides."""
    apart = (k[:, :, :memory].contiguous(), v[:, :, :memory].clone())
    k = k[:, :, memory:].clone()
    v = v[:, :, memory:].clone()
    return triton_attention(q, k, v, r, u, v_bias, first_key, dropout, seeds, apart)


def assert_matches(tensors, first_key, dropout=0.0, memory=None):
    seeds = lane_seeds(len(first_key))
    kernel = triton_attention if memory is None else partial(split_attention, memory=memory)
    actual = output_and_gradients(partial(kernel, seeds=seeds), tensors, first_key, dropout)
    exact = [x.detach().double().requires_grad_() for x in tensors]
    plain = partial(plain_attention, seeds=seeds)
    expected = output_and_gradients(plain, exact, first_key, dropout)
    for name, a, b in zip("out q k v r u v_bias".split(), actual, expected, strict=True):  # noqa: SIM905
        error = (a - b).abs().max() / b.abs().max().clamp(min=1)
        assert error < TOLERANCE[tensors[0].dtype], name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [41, 64, 80, 128])
def test_each_head_width(width, dtype):
    assert_matches(*inputs(1, 2, 70, 45, width, dtype=dtype), dropout=0.25, memory=45)


@pytest.mark.parametrize("seed", range(14 if DEVICE == "cuda" else 7))
def test_ragged_shapes_with_jumping_first_keys(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries = [1, 63, 64, 65, 128, 129, 150][seed % 7]
    memory, rows_of_r = rng.choice([0, 1, 63, 64, 65, 200]), rng.choice([None, None, 1, 70, 400])
    tensors, first_key = inputs(
        rng.randint(1, 2), rng.randint(1, 2), queries, memory, 16, rows_of_r
    )
    assert_matches(tensors, first_key, 0.3 * (seed % 2), memory if seed % 3 else None)


@pytest.mark.parametrize("memory", [0, 1, 64, 66, 70, 75])
def test_the_memory_may_end_at_any_key(memory):
    """The queries are the last 9 of 79 keys, so at 75 the memory holds some of their own."""
    tensors, first_key = inputs(2, 1, 9, 70, 16)
    assert_matches(tensors, first_key // 8, 0.3, memory)


def test_keys_and_values_are_not_copied(monkeypatch):
    (q, k, v, *rest), first_key = inputs(1, 2, 5, 3, 16)
    parts = [k[:, :, 3:], v[:, :, 3:], k[:, :, :3], v[:, :, :3]]
    launches = []
    monkeypatch.setattr(Launch, "__call__", lambda kernel, _: launches.append(kernel))
    triton_attention(q, *parts[:2], *rest, first_key, 0.0, memory=parts[2:]).sum().backward()
    assert len(launches) == 4
    for kernel in launches[:3]:  # the last needs neither
        read = {x.data_ptr() for x in kernel.tensors}
        assert read >= {part.data_ptr() for part in parts}


def test_the_gradient_of_v_bias_is_accurate_when_keys_dwarf_positions():
    """The far larger gradient of u must not get into it, not even to be subtracted again."""
    tensors, first_key = inputs(1, 2, 40, 20, 16, dtype=torch.float16)
    tensors[3] = (tensors[3].detach() / 100).requires_grad_()
    exact = [x.detach().double().requires_grad_() for x in tensors]
    actual = output_and_gradients(triton_attention, tensors, first_key * 0)[-1]
    expected = output_and_gradients(plain_attention, exact, first_key * 0)[-1]
    assert (actual - expected).norm() / expected.norm() < TOLERANCE[torch.float16]


def test_a_memory_alone_may_need_gradients():
    tensors, first_key = inputs(1, 1, 5, 3, 16)
    q, k, v, *rest = (x.detach() for x in tensors)
    memory = (tensors[1][:, :, :3], tensors[2][:, :, :3])
    arguments = (q, k[:, :, 3:], v[:, :, 3:], *rest, first_key * 0, 0.0, None, memory)
    actual, expected = (
        torch.autograd.grad(attention(*arguments).sum(), memory)
        for attention in (triton_attention, plain_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[FINEST], atol=TOLERANCE[FINEST])


# The interpreter has no warps or stages, so there one candidate covers them all.
@pytest.mark.parametrize("candidate", CANDIDATES if DEVICE == "cuda" else CANDIDATES[:1], ids=str)
@pytest.mark.parametrize("tile", configs.tile_sizes(24))
def test_each_candidate_of_the_autotuner(tile, candidate, monkeypatch):
    config = KernelConfig(tile, *candidate)
    monkeypatch.setitem(configs.tuned, Variant(24, FINEST, True, True), (config,) * 4)
    assert_matches(*inputs(1, 2, 67, 35, 24), dropout=0.2, memory=35)


@pytest.mark.parametrize("programs", [1, 3, 100])
def test_the_gradient_of_r_sums_any_groups_of_lanes(programs, monkeypatch):
    monkeypatch.setattr(launch, "ENOUGH_PROGRAMS", programs)  # one, two or three groups
    assert_matches(*inputs(3, 1, 66, 30, 16), memory=30)


@pytest.mark.parametrize("mask", ["full memory", "empty memory", "same_length", "itself alone"])
def test_each_kind_of_first_key_reads_nothing_that_is_unset(mask, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", filled_with_nan)
    tensors, first_key = inputs(1, 1, 140, 131, 16)
    query = torch.arange(140, device=DEVICE)
    first = {
        "full memory": 0,
        "empty memory": 131,
        "same_length": query + 1,
        "itself alone": query + 131,
    }
    assert_matches(tensors, torch.zeros_like(first_key) + first[mask], memory=131)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_dropout_mask_is_exactly_lane_masks(rate):
    tensors, first_key = inputs(2, 2, 20, 37, 64)
    first_key *= 0
    seeds = lane_seeds(2)
    keep = dropout_mask(partial(split_attention, memory=37, seeds=seeds), tensors, first_key, rate)
    assert torch.equal(keep, lane_mask(seeds, keep.shape, rate) & ~attention_mask(first_key, 57))


def test_without_seeds_each_lane_draws_its_own():
    tensors, first_key = inputs(2, 1, 30, 34, 64)
    keep = dropout_mask(triton_attention, tensors, first_key * 0, 0.25)[..., :34].float()
    assert abs(keep.mean() - 0.75) < 0.04
    assert abs((keep[0] * keep[1]).mean() - 0.75**2) < 0.06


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


def test_a_tiles_first_row_past_two_to_the_31():
    """Rows are near enough to be read in place, so the kernel itself must reach the last."""
    tensors, first_key = inputs(1, 1, 2, 320, 16, dtype=torch.float16)
    buffer = torch.empty(322 * 2**23, dtype=torch.float16, device=DEVICE)
    spread = buffer.as_strided(tensors[1].shape, (0, 0, 2**23, 1))
    tensors[1] = spread.copy_(tensors[1].detach()).requires_grad_()
    assert_matches(tensors, first_key * 0)


@pytest.mark.parametrize("wrap", ["checkpoint", "compile", "dynamic"])
def test_the_op_under_checkpointing_and_the_compiler(wrap):
    torch.compiler.reset()
    tensors, first_key = inputs(1, 2, 20, 9, 16)
    attention = partial(split_attention, memory=9)
    expected = output_and_gradients(attention, tensors, first_key, 0.3)
    wrapped = {
        "checkpoint": lambda *given: checkpoint(attention, *given, use_reentrant=False),
        "compile": torch.compile(attention, fullgraph=True, backend="aot_eager"),
        "dynamic": torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True),
    }[wrap]
    actual = output_and_gradients(wrapped, tensors, first_key, 0.3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_compiled_graph_follows_the_tuned_tile_size(monkeypatch):
    torch.compiler.reset()
    tensors, first_key = inputs(1, 1, 5, 3, 16)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(triton_attention, fullgraph=True, backend=counter)
    tiles = []
    monkeypatch.setattr(Launch, "__call__", lambda _, config: tiles.append(config.tile))
    compiled(*tensors, first_key, 0.0)
    small = (KernelConfig(32, 4, 1),) * 4
    monkeypatch.setitem(configs.tuned, Variant(16, FINEST, False, True), small)
    for _ in range(2):
        compiled(*tensors, first_key, 0.0).sum().backward()
    assert tiles == [64] + [32] * 8 and counter.frame_count == 2


@pytest.mark.parametrize("kernel_device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cuda_graph_replays_with_new_seeds(kernel_device):
    tensors, first_key = inputs(2, 2, 70, 45, 64)
    seeds = lane_seeds(2)

    def step():
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = split_attention(*leaves, first_key, 0.3, memory=45, seeds=seeds)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    seeds ^= 77
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


def test_the_op_keeps_torchs_contract():
    (q, k, v, r, *biases), first_key = inputs(1, 2, 5, 3, 16)
    triton_attention(q, k, v, r, *biases, first_key, 0.0)  # registers it
    parts = [k[:, :, 3:], v[:, :, 3:], k[:, :, :3], v[:, :, :3]]
    parts = [x.detach().clone().requires_grad_() for x in parts]
    arguments = (q, *biases, *parts, r, first_key.int(), lane_seeds(1), 0.1, True, [64, 4, 2] * 4)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.txl_dist.attention.default, arguments, test_utils=checks)

    results = [x.detach() for x in torch.ops.txl_dist.attention(*arguments)]
    given = [x.detach() for x in arguments[3:9]]
    arguments = (torch.randn_like(results[0]), given, results, 0.1, arguments[-1])
    backward = torch.ops.txl_dist.attention_backward.default
    torch.library.opcheck(backward, arguments, test_utils="test_faketensor")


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
