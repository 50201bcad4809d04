import pytest
from hypothesis import given
from hypothesis import strategies as st

from txl_dist.data.lanes import Lanes, lanes_of_rank, micro_batches
from txl_dist.errors import UserError

small = st.integers(1, 9)


@given(small, small, st.integers(1, 500), st.integers(0, 2**63), st.integers(0, 10**7))
def test_segments_are_contiguous_and_lanes_do_not_overlap(count, tgt_len, spare, shift, step):
    tokens = count * tgt_len + spare
    lanes, read = Lanes(tokens, count, tgt_len, shift), set()
    for lane in range(count):
        offset = lanes.offset(lane, step)
        assert lanes.offset(lane, step + 1) == (offset + tgt_len) % tokens
        read |= {(offset + i) % tokens for i in range(tgt_len)}
    assert len(read) == count * tgt_len


@given(small, small, small)
def test_each_lane_belongs_to_one_micro_batch_of_one_rank(ranks, accumulation, size):
    batch_size = ranks * accumulation * size
    owned = [
        lane
        for rank in range(ranks)
        for lanes in micro_batches(lanes_of_rank(batch_size, rank, ranks), size)
        for lane in lanes
    ]
    assert owned == list(range(batch_size))


def test_the_example_in_the_docstring():
    lanes = Lanes(12, 3, 2)
    steps = [[lanes.offset(lane, step) for lane in range(3)] for step in range(3)]
    assert steps == [[0, 4, 8], [2, 6, 10], [4, 8, 0]]


def test_refusals_name_the_sizes_that_work():
    with pytest.raises(UserError, match=r"16 or 24.*\[1, 2, 11, 22\]"):
        lanes_of_rank(22, 0, 8)
    with pytest.raises(UserError, match=r"\[1, 2, 3, 6\]"):
        micro_batches(range(6), 4)
