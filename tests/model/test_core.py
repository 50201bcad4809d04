"""`MemoryTransformer`: vectors in and out, by segments or by steps."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import tiny_model
from txl_dist import CompressConfig, MemoryTransformer, ModelConfig, TxlError

close = partial(torch.testing.assert_close, rtol=0, atol=2e-5)
SHAPE = {"n_layer": 2, "d_model": 16, "n_head": 2, "d_head": 7, "d_inner": 24, "dropout": 0}


def core_of(compress=None, **changes):
    torch.manual_seed(0)
    return MemoryTransformer(ModelConfig(**SHAPE, init_std=0.2, **changes), compress)


def in_pieces(core, vectors, memory, reset, cuts):
    outputs = []
    for piece, marks in zip(
        vectors.tensor_split(cuts, 1), reset.tensor_split(cuts, 1), strict=True
    ):
        hidden, memory = core(piece, memory, marks)
        outputs.append(hidden)
    return torch.cat(outputs, 1)


@given(
    mem_len=st.sampled_from([2, 3, 7]),
    cmem_len=st.sampled_from([0, 1, 4]),
    rate=st.integers(1, 3),
    function=st.sampled_from(["conv", "dilated", "max"]),
    gating=st.sampled_from(["none", "gru"]),
    cuts=st.sets(st.integers(1, 39), max_size=6),
)
def test_steps_pieces_and_lone_episodes_give_the_whole_segments_result(
    mem_len, cmem_len, rate, function, gating, cuts
):
    core = core_of(CompressConfig(cmem_len=cmem_len, rate=rate, function=function), gating=gating)
    vectors, reset = torch.randn(3, 40, 16), torch.rand(3, 40) < 0.08
    reset[0], reset[1, 17] = False, True
    empty = core.empty_memory(3, mem_len)
    whole, _ = core(vectors, empty, reset)
    close(in_pieces(core, vectors, empty, reset, sorted(cuts)), whole)
    with torch.no_grad():  # with cached keys and values
        close(in_pieces(core, vectors, empty, reset, list(range(1, 40))), whole)
    close(core(vectors[1:2, 17:], empty.select([1]), reset[1:2, 17:])[0], whole[1:2, 17:])


@pytest.mark.parametrize("cmem_len", [0, 2])
@pytest.mark.parametrize("mem_len", [0, 1])
def test_the_shortest_memories_give_the_same_result_by_steps_and_train(mem_len, cmem_len):
    core = core_of(CompressConfig(cmem_len=cmem_len, rate=1))
    vectors, empty = torch.randn(2, 6, 16, requires_grad=True), core.empty_memory(2, mem_len)
    whole, _ = core(vectors, empty)
    with torch.no_grad():
        close(in_pieces(core, vectors, empty, torch.zeros(2, 6), list(range(1, 6))), whole)
    whole[:, -1, 0].sum().backward()
    assert vectors.grad[:, -1].any() and vectors.grad[:, -2].any() == bool(mem_len + cmem_len)


@pytest.mark.parametrize(("cmem_len", "rate"), [(0, 1), (2, 3)])
def test_it_is_the_language_model_on_segments_of_one_group(cmem_len, rate):
    compress = CompressConfig(cmem_len=cmem_len, rate=rate)
    model, core = tiny_model(compress), core_of(compress)
    assert not core.load_state_dict(model.state_dict(), strict=False).missing_keys
    tokens = torch.randint(50, (2, 30))
    memory, expected = model.empty_memory(2, 6), []
    for segment in tokens.split(rate, 1):
        hidden, memory = model.forward_hidden(segment, memory)
        expected.append(hidden)
    found, _ = core(model.embedding(tokens, model.device), core.empty_memory(2, 6 + rate - 1))
    close(found, torch.cat(expected, 1))


@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_cross_the_segment_and_its_compression_but_no_reset(recomputes):
    core = core_of(CompressConfig(cmem_len=8, rate=2), activation_checkpointing=recomputes)
    vectors = torch.randn(2, 14, 16, requires_grad=True)
    with torch.inference_mode():
        _, memory = core(torch.randn(2, 5, 16), core.empty_memory(2, 2))
    hidden, after = core(vectors, memory, torch.arange(28).view(2, 14) == 20)
    (hidden[:, -1] * torch.randn(16)).sum().backward()
    assert vectors.grad.any(2).tolist() == [[True] * 14, [False] * 6 + [True] * 8]
    assert all(weight.grad.any() for weight in core.parameters())
    assert not any(rows.requires_grad for rows in after.rows)


def test_acting_projects_one_row_a_step_until_the_weights_change():
    core, step, rows_seen = core_of(), torch.randn(2, 1, 16), []
    core.layers[0].key_value.register_forward_hook(lambda _, x, y: rows_seen.append(y.size(1)))
    memory = core.empty_memory(2, 5)
    with torch.no_grad():
        for _ in range(20):
            _, memory = core(torch.randn(2, 1, 16), memory)
    assert rows_seen == [5] + [1] * 20 and memory.filled.tolist() == [5, 5]

    def train():
        (core(step, memory)[0] * step).sum().backward()
        for weight in core.parameters():
            weight.data -= weight.grad

    def average_into_a_target_network():
        for weight in core.parameters():
            weight.data.lerp_(torch.randn_like(weight), 0.1)

    def load():
        core.load_state_dict(core_of().state_dict())

    for change in (train, load, average_into_a_target_network):
        change()
        with torch.no_grad():
            expected, _ = core(step, memory.select(slice(None)))  # which has no cache
            found, memory = core(step, memory)
        close(found, expected)


def test_the_gate_is_gtrxls():
    gate = core_of(gating="gru").layers[0].gates[0]
    x, y = torch.randn(2, 16), torch.randn(2, 16)
    (wr, wz, wg), (ur, uz) = gate.from_output.weight.chunk(3), gate.from_stream.weight.chunk(2)
    r = torch.sigmoid(y.relu() @ wr.T + x @ ur.T)
    z = torch.sigmoid(y.relu() @ wz.T + x @ uz.T - 2)
    h = torch.tanh(y.relu() @ wg.T + (r * x) @ gate.from_reset.weight.T)
    close(gate(x, y), (1 - z) * x + z * h)


def test_mistakes_are_named():
    core = core_of(CompressConfig(cmem_len=2, rate=4))
    vectors, memory = torch.randn(2, 3, 16), core.empty_memory(2, 4)
    for mention, call in {
        "length, 16": lambda: core(vectors[:, 0], memory),
        "reset must be": lambda: core(vectors, memory, torch.ones(2)),
        "too short for rate=4": lambda: core(vectors, core.empty_memory(2, 2)),
        "most_used": lambda: core_of(CompressConfig(cmem_len=2, function="most_used")),
        "fixed segments": lambda: core_of(positions="vaswani"),
    }.items():
        with pytest.raises(TxlError, match=mention):
            call()
