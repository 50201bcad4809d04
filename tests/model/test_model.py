import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.support.samples import segment_losses, tiny_model
from txl_dist.config import Config, load_config
from txl_dist.model import adaptive, aligned
from txl_dist.model.counts import training_flops_per_token
from txl_dist.model.positions import relative_positions
from txl_dist.train.step import MemoryBuffer

ADAPTIVE = {"cutoffs": (10, 30), "div_val": 2}


@given(
    tgt_len=st.integers(1, 9),
    mem_len=st.integers(1, 12),
    changed=st.integers(1, 20),
    same_length=st.booleans(),
    attention=st.sampled_from(["plain", "tiled", "sdpa"]),
)
def test_no_score_depends_on_a_later_token_or_another_lane(
    tgt_len, mem_len, changed, same_length, attention
):
    torch.manual_seed(0)
    model, tokens = tiny_model(attention=attention), torch.randint(50, (3, 22))
    other = tokens.clone()
    other[1, changed] = (other[1, changed] + 1) % 50
    before, after = (
        segment_losses(model, text, tgt_len, mem_len, same_length=same_length)
        for text in (tokens, other)
    )
    assert torch.equal(before[[0, 2]], after[[0, 2]])
    assert torch.equal(before[1, : changed - 1], after[1, : changed - 1])
    assert before[1, changed] != after[1, changed]


def test_positions_stay_distinct_to_4096_in_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        table = relative_positions(4097, 64, None, torch.device("cpu"))
    assert torch.equal(table, relative_positions(4097, 64, None, torch.device("cpu")))
    assert len(table.bfloat16().unique(dim=0)) == 4097


def test_a_bf16_model_hands_its_layers_distinct_positions():
    model, seen = tiny_model().bfloat16(), []
    model.layers[0].position.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    segment_losses(model, torch.randint(50, (1, 2)), 1, 4096)
    assert len(seen[0].unique(dim=0)) == 4097


def test_same_length_scores_do_not_depend_on_the_segment_length():
    model, tokens = tiny_model(), torch.randint(50, (2, 41))
    short, long = (segment_losses(model, tokens, n, 6, same_length=True) for n in (3, 17))
    torch.testing.assert_close(short, long, rtol=0, atol=1e-5)


@pytest.mark.parametrize("untie_r", [False, True])
def test_activation_checkpointing_changes_no_gradient(untie_r):
    tokens, gradients = torch.randint(50, (2, 17)), []
    for recompute in (False, True):
        torch.manual_seed(1)
        model = tiny_model(
            dropout=0.2, dropatt=0.2, untie_r=untie_r, activation_checkpointing=recompute
        )
        segment_losses(model.train(), tokens, 8, 8).mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_every_parameter_gets_a_gradient_when_clusters_are_empty():
    model = tiny_model(**ADAPTIVE, tie_weight=False)
    segment_losses(model, torch.randint(10, (2, 5)), 4, 4).mean().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("shape", [{}, ADAPTIVE, {"cutoffs": (10, 30), "d_embed": 12}])
def test_probabilities_sum_to_one_and_agree_with_the_loss(shape):
    softmax, h, targets = tiny_model(**shape).softmax, torch.randn(1, 50, 16), torch.arange(50)
    log_probabilities = softmax.log_probabilities(h)[0]
    torch.testing.assert_close(log_probabilities.exp().sum(-1), torch.ones(50))
    torch.testing.assert_close(softmax(h, targets[None])[0], -log_probabilities.diagonal())


@pytest.mark.parametrize("at_once", [1 << 26, 100])
@pytest.mark.parametrize("shape", [{}, ADAPTIVE, {"cutoffs": (16, 30), "d_embed": 12}])
def test_padding_for_tensor_cores_changes_no_loss_and_no_gradient(shape, at_once, monkeypatch):
    model, tokens = tiny_model(**shape).double(), torch.randperm(50).view(2, 25)
    monkeypatch.setattr(adaptive, "LOGITS_AT_ONCE", at_once)

    def results():
        losses = segment_losses(model, tokens, 12, 4)
        return losses, torch.autograd.grad(losses.mean(), list(model.parameters()))

    plain = results()
    for module in (adaptive, aligned):
        monkeypatch.setattr(module, "needs_alignment", lambda _: True)
    torch.testing.assert_close(results(), plain, rtol=1e-5, atol=1e-6)


def test_initialisation_follows_the_paper():
    model = tiny_model(d_model=256, vocab_size=400, init_std=0.02, proj_init_std=0.01, **ADAPTIVE)
    layer = model.layers[0].requires_grad_(False)
    assert layer.expand.weight.std() == pytest.approx(0.02, rel=0.05)
    assert model.embedding.projections[1].weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert layer.attention_norm.weight.mean() == pytest.approx(1, abs=0.01)
    assert not layer.expand.bias.any() and not layer.attention_norm.bias.any()


def test_resized_memory_keeps_its_newest_rows():
    model = tiny_model()
    memory = model.empty_memory(1, 4).after([torch.randn(1, 3, 16)] * 2)
    shorter, longer = memory.resized(2), memory.resized(6)
    assert (shorter.filled.item(), longer.filled.item()) == (2, 3)
    assert torch.equal(shorter.rows[0], memory.rows[0][:, 2:])
    assert torch.equal(longer.rows[0][:, 2:], memory.rows[0])


def test_every_method_takes_the_options_that_a_task_passes_on():
    model, ids = tiny_model().eval(), torch.randint(9, (2, 4))
    memory, options = model.empty_memory(2, 3), {"seeds": None, "tail_rows": (8, 8)}
    hidden, _, _ = model.encode(ids, memory, None, **options)
    assert torch.equal(hidden, model.forward_hidden(ids, memory, **options)[0])


def test_only_the_lanes_with_non_finite_memory_are_emptied():
    empty = tiny_model().empty_memory(2, 3)
    memory = empty.after(list(torch.randn(2, 2, 3, 16)))
    memory.rows[1][0, 1, 5] = torch.nan
    buffer = MemoryBuffer(empty)
    buffer.update(memory)
    cleared = buffer.memory
    assert cleared.filled.tolist() == [0, 3]
    for found, before in zip(cleared.rows, memory.rows, strict=True):
        assert not found[0].any() and torch.equal(found[1], before[1])


@pytest.mark.parametrize(
    ("preset", "gigaflops"), [("enwik8_12l", 0.338), ("enwik8_24l", 2.23), ("lm1b_24l", 4.78)]
)
def test_useful_flops_of_the_presets(preset, gigaflops):
    config = load_config(preset)
    counted = training_flops_per_token(config)
    # Counted independently, to three digits; the projection of positions may be in them.
    assert counted / 1e9 == pytest.approx(gigaflops, rel=0.02)


def test_useful_flops_are_what_torch_counts_less_the_waste():
    model, (lanes, tgt_len, mem_len) = tiny_model(attention="plain"), (3, 8, 12)
    with FlopCounterMode(display=False) as counter:
        segment_losses(model, torch.randint(50, (lanes, 9)), tgt_len, mem_len).mean().backward()
    masked = 18 * 14 * lanes * tgt_len * (tgt_len - 1) / 2
    positions = 4 * 16 * 14 * (tgt_len + mem_len)
    useful = (
        training_flops_per_token(Config(model=model.config, train={"tgt_len": 8, "mem_len": 12}))
        * lanes
        * tgt_len
    )
    assert useful == counter.get_total_flops() - 2 * (masked + positions)
