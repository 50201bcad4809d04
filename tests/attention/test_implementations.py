import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import (
    dropout_mask,
    output_and_gradients,
    plain_with_mask,
    random_inputs,
)
from txl_dist.attention import IMPLEMENTATIONS, tiled
from txl_dist.attention.plain import attention_mask, plain_attention

shapes = st.tuples(
    st.integers(1, 3),  # lanes
    st.integers(1, 3),  # heads
    st.sampled_from([1, 2, 7, 64, 65, 150]),  # queries
    st.sampled_from([0, 1, 13, 90]),  # memory
    st.integers(1, 9),  # width
    st.none() | st.integers(1, 200),  # rows of r
)


@pytest.mark.parametrize("name", ["tiled", "sdpa"])
@given(shape=shapes)
def test_matches_plain_on_ragged_shapes(name, shape):
    torch.manual_seed(0)
    tensors, first_key = random_inputs(*shape)
    expected = output_and_gradients(plain_attention, tensors, first_key)
    actual = output_and_gradients(IMPLEMENTATIONS[name], tensors, first_key)
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(IMPLEMENTATIONS[name](*tensors, first_key, 0.0), expected[0])


@pytest.mark.parametrize("scores_per_tile", [1, 50_000, 1 << 30])
def test_tiled_dropout_matches_plain_with_the_same_mask(scores_per_tile, monkeypatch):
    monkeypatch.setattr(tiled, "SCORES_PER_TILE", scores_per_tile)
    tensors, first_key = random_inputs(2, 3, 131, 45, 8)
    keep = dropout_mask(tiled.tiled_attention, tensors, first_key, 0.25)
    visible = ~attention_mask(first_key, 176).expand_as(keep)
    assert keep[visible].float().mean() == pytest.approx(0.75, abs=0.01)

    actual = output_and_gradients(tiled.tiled_attention, tensors, first_key, 0.25)
    expected = output_and_gradients(plain_with_mask(keep, monkeypatch), tensors, first_key, 0.25)
    torch.testing.assert_close(actual, expected)
