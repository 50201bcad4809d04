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
from dataclasses import dataclass

from txl_dist.errors import UserError


def derive_seed(*parts: object) -> int:
    """A well-mixed 63-bit number, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class Lanes:
    """The positions of `count` contiguous streams in a text of `tokens`, for any step."""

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


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def lanes_of_rank(batch_size: int, rank: int, ranks: int) -> range:
    if batch_size % ranks:
        below = batch_size // ranks * ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        raise UserError(
            f"train.batch_size={batch_size} does not divide among {ranks} ranks. Set it to "
            f"{sizes}, or run on one of these numbers of ranks: {divisors(batch_size)}."
        )
    share = batch_size // ranks
    return range(rank * share, (rank + 1) * share)


def micro_batches(lanes: range, size: int) -> list[range]:
    if len(lanes) % size:
        raise UserError(
            f"train.micro_batch_size={size} does not divide a rank's {len(lanes)} lanes. "
            f"Set it to auto, or to one of {divisors(len(lanes))}."
        )
    return [lanes[start : start + size] for start in range(0, len(lanes), size)]
