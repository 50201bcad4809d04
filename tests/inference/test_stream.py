"""Cached inference against the training forward pass."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import on_ranks
from tests.support.samples import segment_losses, tiny_model
from txl_dist.cluster.group import join
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import EvalConfig
from txl_dist.data.corpus import ArrayTokens
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.streams import base
from txl_dist.inference.streams import cached as cached_module
from txl_dist.inference.streams.cached import CachedStream

close = partial(torch.testing.assert_close, rtol=0, atol=1e-5, check_dtype=False)


@st.composite
def windows(draw):
    mem_len = draw(st.sampled_from([0, 1, 5, 16, 90]))
    return EvalConfig(
        tgt_len=draw(st.sampled_from([1, 4, 7, 70])),
        mem_len=mem_len,
        same_length=mem_len > 0 and draw(st.booleans()),
        clamp_len=draw(st.sampled_from([None, 1, 3, 75, 500])),
    )


def training_losses(model, tokens, settings):
    window = {"same_length": settings.same_length, "clamp_len": settings.clamp_len}
    return segment_losses(model, tokens, settings.tgt_len, settings.mem_len, **window)


@given(
    attention=st.sampled_from(["tiled", "sdpa"]),
    settings=windows(),
    cuts=st.sets(st.integers(1, 199), max_size=12),
    largest_chunk=st.sampled_from([9, 1024]),
    pre_lnorm=st.booleans(),
)
def test_any_chunks_give_the_training_scores(attention, settings, cuts, largest_chunk, pre_lnorm):
    torch.manual_seed(0)
    model = tiny_model(attention=attention, pre_lnorm=pre_lnorm, untie_r=pre_lnorm, cutoffs=(20,))
    tokens = torch.randint(50, (2, 201))
    inputs, targets = (t.tensor_split(sorted(cuts), 1) for t in (tokens[:, :-1], tokens[:, 1:]))
    with pytest.MonkeyPatch.context() as patch:
        for module in (base, cached_module):
            patch.setattr(module, "CHUNK", largest_chunk)
        cached = CachedStream(model, settings, lanes=2)
        scores = torch.cat(list(map(cached.score, inputs, targets)), dim=1)
    close(scores, training_losses(model, tokens, settings))


def losses_by_offset(model, tokens, settings, group=None):
    recorded = []

    def record(offset, losses):
        recorded.extend(enumerate(losses.tolist(), offset))

    return evaluate(model, ArrayTokens(tokens.numpy()), settings, group, record=record), recorded


@given(settings=windows(), length=st.integers(2, 300), lanes=st.sampled_from([1, 2, 5, 19, 400]))
def test_every_token_after_the_first_is_scored_once_whatever_the_lanes(settings, length, lanes):
    torch.manual_seed(0)
    model, tokens = tiny_model(), torch.randint(50, (length,))
    score, recorded = losses_by_offset(model, tokens, settings.model_copy(update={"lanes": lanes}))
    offsets, losses = zip(*sorted(recorded), strict=True)
    assert offsets == tuple(range(1, length)) and score.tokens == length - 1
    close(torch.tensor(losses), training_losses(model, tokens[None], settings)[0])
    assert score.loss == pytest.approx(np.mean(losses))


def score_on_ranks():
    with join(get_rank_info()) as group:
        torch.manual_seed(0)
        model = tiny_model()
        for length, lanes in [(2, 4), (30, 1), (101, 2), (333, 7)]:
            tokens, settings = torch.randint(50, (length,)), EvalConfig(tgt_len=4, mem_len=6)
            alone, expected = losses_by_offset(model, tokens, settings)
            shared = settings.model_copy(update={"lanes": lanes})
            score, own = losses_by_offset(model, tokens, shared, group)
            close(sorted(pair for part in group.gather(own) for pair in part), expected)
            assert (score.tokens, score.loss) == (alone.tokens, pytest.approx(alone.loss, abs=1e-6))


def test_the_number_of_ranks_changes_no_score():
    on_ranks(3, score_on_ranks).ok()


def test_ten_times_the_text_needs_no_more_memory():
    model, settings, peaks = tiny_model(), EvalConfig(tgt_len=16, mem_len=32), []
    for length in (4_000, 40_000):
        text = ArrayTokens(np.zeros(length, np.uint8))
        tracemalloc.start()
        evaluate(model, text, settings)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 36_000  # not even a byte for each further token

    cached, sizes = CachedStream(model, settings), []
    for _ in range(5):
        cached.read(torch.zeros(1, 1000, dtype=torch.long))
        sizes.append([cache._buffer.shape for cache in cached.caches])
    assert sizes[0] == sizes[-1]
