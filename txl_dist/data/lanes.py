"""Which tokens each batch row reads.

Memory is valid only if a row continues the text that it read last. So the training split is a
ring, and each row is a lane that walks around it. With 12 tokens, 3 lanes and segments of 2:

    token    0 1 2 3 4 5 6 7 8 9 10 11
    step 1   a a     b b     c c
    step 2       a a     b b     c  c
    step 3   c c     a a     b b            each lane runs on into its neighbour's text

A position depends on the lane and the step alone, never on the rank that reads it.
"""

import hashlib
import math
from dataclasses import dataclass
from itertools import pairwise

from txl_dist.errors import UserError


def derive_seed(*parts: object) -> int:
    """A well-mixed 63-bit number, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class Lanes:
    """The positions of `count` contiguous streams in a text of `tokens`, for any step.

    Args:
        tokens: The text's length.
        count: The number of lanes, which is the batch size.
        tgt_len: The tokens that a lane reads in each step.

    Example:
        >>> Lanes(tokens=12, count=3, tgt_len=2).offset(lane=1, steps_done=1)
        6
    """

    tokens: int
    count: int
    tgt_len: int
    shift: int = 0

    def __post_init__(self) -> None:
        if self.tokens <= self.count * self.tgt_len:
            raise UserError(
                f"The corpus is too small: its {self.tokens:,} training tokens do not fill one "
                f"step of {self.count} lanes by {self.tgt_len} tokens. Use more text, or lower "
                "train.batch_size or train.tgt_len."
            )

    def offset(self, lane: int, steps_done: int) -> int:
        """Where the lane's next segment starts."""
        start = self.shift + lane * (self.tokens // self.count)
        return (start + steps_done * self.tgt_len) % self.tokens


def lanes_of_rank(batch_size: int, rank: int, world_size: int, replicas: int = 1) -> range:
    """A rank's block of its replica's lanes. If they do not divide, the first ranks have one more.

    A replica has every R-th lane, so that each gets its share of every corpus in a mixture.
    """
    if world_size % replicas:
        raise UserError(
            f"train.replicas={replicas} does not divide the {world_size} rank(s). Set it to a "
            "number that does, or to 'nodes'. A run can resume with any number of replicas."
        )
    if world_size > batch_size:
        raise UserError(
            f"train.batch_size={batch_size} leaves some of the {world_size} ranks without a lane. "
            f"Raise it, or run on at most {batch_size}."
        )
    replica, place = divmod(rank, world_size // replicas)
    return _split(range(replica, batch_size, replicas), world_size // replicas)[place]


def even_passes(batch_size: int, world_size: int, at_most: int) -> tuple[int, int]:
    """How many passes every rank makes in a step, and the most lanes that one of them has."""
    lanes = len(lanes_of_rank(batch_size, 0, world_size))
    passes = math.ceil(lanes / at_most)
    return passes, math.ceil(lanes / passes)


def micro_batches(lanes: range, passes: int) -> list[range]:
    """A rank's lanes in even parts: one for each pass, unless it has fewer lanes than that."""
    return _split(lanes, min(passes, len(lanes)))


def _split(lanes: range, count: int) -> list[range]:
    size, larger = divmod(len(lanes), count)
    edges = (part * size + min(part, larger) for part in range(count + 1))
    return [lanes[start:stop] for start, stop in pairwise(edges)]
