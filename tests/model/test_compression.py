import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.samples import segment_losses, tiny_model
from txl_dist.attention.plain import probabilities
from txl_dist.config import CompressConfig, EvalConfig
from txl_dist.data.corpus import ArrayTokens
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.streams import open_stream
from txl_dist.model.layer import Context
from txl_dist.model.positions import relative_positions

KINDS = [(function, "attention") for function in ("conv", "dilated", "most_used", "mean", "max")]
KINDS += [("conv", "autoencoder")]


def compressive(function="conv", loss="attention", cmem_len=5, rate=2, **changes):
    torch.manual_seed(0)
    config = CompressConfig(cmem_len=cmem_len, rate=rate, function=function, loss=loss)
    model = tiny_model(config, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    return model


def convolve(linear, rows, size, **options):
    """A layer of ours as torch's real convolution over [n, d]."""
    kernel = linear.weight.unflatten(1, (size, -1)).mT
    return F.conv1d(rows.T, kernel, linear.bias, **options).T


def literal_compress(compressor, old, usage):
    function, rate = compressor.config.function, compressor.config.rate
    if function == "most_used":
        return old[sorted(sorted(range(len(old)), key=lambda i: usage[i])[-len(old) // rate :])]
    if function in ("mean", "max"):
        return {"mean": F.avg_pool1d, "max": F.max_pool1d}[function](old.T, rate).T
    for dilation, linear in zip((1, 2, 4), compressor.dilated, strict=False):
        old = old + convolve(linear, F.pad(old, (0, 0, dilation, 0)), 2, dilation=dilation)
    return convolve(compressor.strided, old, rate, stride=rate)


def literal_loss(compressor, layer, h, old, new):
    if compressor.transposed is not None:
        rate, decoder = compressor.config.rate, compressor.transposed
        kernel = decoder.weight.unflatten(0, (rate, -1)).permute(2, 1, 0)
        bias = decoder.bias.view(rate, -1).repeat(len(new), 1)
        return F.mse_loss(F.conv_transpose1d(new.T, kernel, stride=rate).T + bias, old)

    def attention(rows):
        q, (k, v) = layer.project_queries(h[None]), layer.project_rows(rows[None])
        return (q @ k.mT / 7**0.5).softmax(-1) @ v

    return F.mse_loss(attention(new), attention(old))


def literal_run(model, tokens, tgt_len, mem_len):
    """The paper's algorithm for one lane, with memories that start empty and grow."""
    config, layers = model.compress, len(model.layers)
    memory, compressed = [torch.zeros(0, 16)] * layers, [torch.zeros(0, 16)] * layers
    for segment in tokens.unfold(0, tgt_len + 1, tgt_len):
        h, loss = model.embedding(segment[:-1], tokens.device), torch.tensor(0.0)
        for i, (layer, compressor) in enumerate(zip(model.layers, model.compressors, strict=True)):
            before = torch.cat([compressed[i], memory[i]])
            table = relative_positions(len(before) + tgt_len, 16, None, tokens.device)
            inputs = (
                h[None],
                Context(torch.zeros(1, tgt_len).long(), model.u_and_v, before[None], table),
            )
            usage = probabilities(*layer.operands(*inputs))
            usage = usage.mean((0, 1, 2))[len(compressed[i]) :]

            rows = torch.cat([memory[i], h])
            leaving = max(len(rows) - mem_len, 0)
            whole = slice(leaving % config.rate, leaving)  # the oldest odd rows are lost
            if len(old := rows[whole]):
                new = literal_compress(compressor, old, usage[whole])
                compressed[i] = torch.cat([compressed[i], new])[-config.cmem_len :]
                if config.is_learnt:
                    loss += literal_loss(compressor, layer, h, old, new) / layers
            memory[i], h = rows[leaving:], layer(*inputs)[0]
        yield model.softmax(h, segment[1:]), loss


@pytest.mark.parametrize(("function", "loss"), KINDS)
@pytest.mark.parametrize(
    ("tgt_len", "mem_len", "cmem_len"), [(6, 6, 5), (6, 13, 7), (12, 2, 3), (3, 0, 4)]
)
@torch.no_grad()
def test_against_the_literal_algorithm(function, loss, tgt_len, mem_len, cmem_len):
    model = compressive(function, loss, cmem_len, rate=3, pre_lnorm=mem_len == 13).train()
    tokens, memory = torch.randint(50, (2, 8 * tgt_len + 1)), model.empty_memory(2, mem_len)
    literal = [literal_run(model, lane, tgt_len, mem_len) for lane in tokens]
    for segment, *lanes in zip(
        tokens.unfold(1, tgt_len + 1, tgt_len).unbind(1), *literal, strict=True
    ):
        nll, memory, auxiliary = model(segment[:, :-1], segment[:, 1:], memory)
        expected_nll, expected_loss = map(torch.stack, zip(*lanes, strict=True))
        torch.testing.assert_close(nll, expected_nll, rtol=0, atol=1e-5)
        torch.testing.assert_close(
            auxiliary.get("compression", torch.zeros(())), expected_loss.mean()
        )
    assert memory.filled.tolist() == [mem_len + cmem_len] * 2


def test_with_cmem_len_0_nothing_changes():
    results = []
    for compress in (None, CompressConfig(cmem_len=0, rate=2, function="dilated")):
        torch.manual_seed(0)
        model = tiny_model(compress, dropout=0.1).train()
        nll = segment_losses(model, torch.randint(50, (2, 16)), 5, 4)
        results.append((nll, torch.autograd.grad(nll.sum(), list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("loss", ["attention", "autoencoder"])
def test_each_loss_moves_only_its_own_weights_step_after_step(loss):
    model = compressive("dilated", loss, pre_lnorm=True).train()
    names, parameters = zip(*model.named_parameters(), strict=True)
    own, memory = {name for name in names if "compressors" in name}, model.empty_memory(2, 4)

    def moved_by(value):
        gradients = torch.autograd.grad(value, parameters, allow_unused=True, retain_graph=True)
        return {name for name, g in zip(names, gradients, strict=True) if g is not None and g.any()}

    for step, segment in enumerate(torch.randint(50, (4, 2, 5))):
        nll, memory, auxiliary = model(segment[:, :-1], segment[:, 1:], memory)
        assert moved_by(auxiliary["compression"]) == (own if step else set())
        assert moved_by(nll.mean()) == set(names) - own  # key_value is among them


def test_only_compressed_memory_reaches_a_distant_token():
    tokens = torch.randint(50, (1, 41))
    other = tokens.clone()
    other[0, 8] = (other[0, 8] + 1) % 50

    def farthest_effect(model):
        difference = segment_losses(model, tokens, 4, 4) - segment_losses(model, other, 4, 4)
        return int(difference[0].nonzero().max()) - 8

    assert farthest_effect(tiny_model()) == 2 * 4 + 3  # n_layer * mem_len, and the segment
    assert farthest_effect(compressive(cmem_len=4)) == 2 * (4 + 2 * 4) + 3


@pytest.mark.parametrize("function", [function for function, _ in KINDS[:5]])
@settings(max_examples=12)  # for each function
@given(
    lengths=st.sampled_from([(4, 4, 5), (4, 7, 11), (6, 0, 2), (10, 3, 1)]),
    cuts=st.sets(st.integers(1, 59), max_size=20),
    documents=st.sets(st.integers(0, 59), max_size=2),
    same_length=st.booleans(),
    clamp_len=st.sampled_from([None, 3]),
)
def test_cached_inference_agrees_in_any_chunks(
    function, lengths, cuts, documents, same_length, clamp_len
):
    model, tokens = compressive(function), torch.randint(50, (2, 61))
    (tgt_len, mem_len, cmem_len), window = (
        lengths,
        {"same_length": same_length, "clamp_len": clamp_len},
    )
    starts = torch.zeros(2, 60, dtype=torch.bool)
    starts[1, sorted(documents)] = True
    expected = segment_losses(model, tokens, tgt_len, mem_len, starts, cmem_len, **window)

    config = EvalConfig(tgt_len=tgt_len, mem_len=mem_len, cmem_len=cmem_len, lanes=3, **window)
    chunks = (x.tensor_split(sorted(cuts), 1) for x in (tokens[:, :-1], tokens[:, 1:], starts))
    scores = torch.cat(list(map(open_stream(model, config, 2).score, *chunks)), dim=1)
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-5)
    in_lanes = evaluate(model, ArrayTokens(tokens[0].numpy()), config)
    assert in_lanes.loss == pytest.approx(expected[0].mean().item(), abs=1e-6)


@pytest.mark.parametrize("function", ["dilated", "most_used"])
def test_nothing_leaks_from_an_earlier_document(function):
    model, tokens = compressive(function), torch.randint(50, (2, 41))
    tokens[1, 13:] = tokens[0, 13:]
    losses = segment_losses(model, tokens, 8, 3, (torch.arange(40) == 13).expand(2, -1))
    torch.testing.assert_close(losses[0, 13:], losses[1, 13:], rtol=0, atol=1e-6)


def test_resizing_keeps_the_compressed_rows_unless_a_gap_would_open():
    memory = compressive().empty_memory(1, 4)
    memory = memory._replace(rows=tuple(torch.randn(2, 1, 9, 16)), filled=torch.tensor([7]))
    assert [memory.resized(*size).filled.item() for size in [(4, 9), (4, 2), (2, 5), (6, 5)]] == [
        7,
        6,
        5,
        4,
    ]
    assert torch.equal(memory.resized(4, 2).rows[0], memory.rows[0][:, 3:])
