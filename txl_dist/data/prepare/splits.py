"""Decides which documents are held out, from their content alone and not their names or order."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

HELD_OUT_SHARE = 0.05
HELD_OUT_AT_MOST = 5_000_000  # bytes, samples or ids, for each of valid and test
# A shorter document is cut only if it is a twentieth of the corpus. Nor is one cut that is under
# a tenth of a held-out split: it trains whole, and all such hold at most 5% of the text.
SHORT = 1000
BLANK = 0  # the digest of a document that holds only whitespace


class Role(IntEnum):
    """What becomes of a document."""

    TRAIN = 0
    VALID = 1
    TEST = 2
    CUT = 3  # its end is held out, and the rest trains
    COPY_OF_CUT = 4  # the same part trains, and its end is left out
    LEFT_OUT = 5


class Plan(NamedTuple):
    """Each document's `Role`. Those that are cut give `share` of their tokens to each of `ends`."""

    roles: np.ndarray
    ends: tuple[Role, ...]
    share: float

    @property
    def is_cut(self) -> np.ndarray:
        """For each document, whether only its start trains."""
        return np.isin(self.roles, (Role.CUT, Role.COPY_OF_CUT))


def held_out_size(total: int) -> int:
    return max(min(round(total * HELD_OUT_SHARE), HELD_OUT_AT_MOST), 2)


def plan_splits(
    digests: np.ndarray,
    lengths: np.ndarray,
    given: np.ndarray,
    has_valid: np.ndarray,
    stay_whole: np.ndarray | None = None,
) -> Plan:
    """`given` has the role that the user or the data set gives each document.

    `has_valid` marks the documents for which some given validation text already stands.
    `stay_whole` marks those that must not be cut, since an answer needs its prompt.
    Documents with the same digest are copies. No copy of held-out text trains.
    """
    roles = given.copy()
    has_text = digests != BLANK
    is_held_out = np.isin(roles, (Role.VALID, Role.TEST))
    is_copy = has_text & np.isin(digests, digests[is_held_out])
    roles[(roles == Role.TRAIN) & is_copy] = Role.LEFT_OUT
    trains = (roles == Role.TRAIN) & has_text
    candidates = np.flatnonzero(trains & ~np.isin(digests, digests[has_valid]))
    # So little text, such as a data set's README, is no reason to add to the set's own splits.
    if lengths[candidates].sum() <= HELD_OUT_SHARE * lengths[trains].sum():
        return Plan(roles, (), 0.0)

    # The order of the digests is a random one, which is the same however the documents come.
    order = candidates[np.lexsort((lengths[candidates], digests[candidates]))]
    is_first = np.append(True, digests[order][1:] != digests[order][:-1])
    original = is_first.cumsum() - 1  # for each document, its number among the distinct ones
    sizes = lengths[order][is_first]
    ends = (Role.VALID,) if is_held_out.any() else (Role.VALID, Role.TEST)
    share = min(HELD_OUT_SHARE, HELD_OUT_AT_MOST / sizes.sum())
    shortest_to_cut = max(min(SHORT, lengths[candidates].sum() / 20), share * sizes.sum() / 10)

    is_whole = sizes <= _longest_held_out_whole(sizes, share)
    is_whole |= False if stay_whole is None else stay_whole[order][is_first]
    chosen = _choose(sizes, is_whole, ends, share, shortest_to_cut)[original]
    is_exact_copy = ~is_first & (lengths[order] == sizes[original])
    chosen[is_exact_copy & (chosen == Role.CUT)] = Role.COPY_OF_CUT
    chosen[~is_first & ~np.isin(chosen, (Role.TRAIN, Role.COPY_OF_CUT))] = Role.LEFT_OUT
    roles[order] = chosen
    return Plan(roles, ends, share)


def _choose(
    sizes: np.ndarray,
    is_whole: np.ndarray,
    ends: tuple[Role, ...],
    share: float,
    shortest_to_cut: float,
) -> np.ndarray:
    """The roles of distinct documents, which come in a random order."""
    roles = np.full(len(sizes), Role.TRAIN, np.int8)
    roles[~is_whole & (sizes >= shortest_to_cut)] = Role.CUT
    pool = np.flatnonzero(is_whole)
    wanted = max(share * sizes[pool].sum(), 2)  # one token is only context
    for role in ends:
        count = sizes[pool].cumsum().searchsorted(wanted) + 1
        roles[pool[:count]] = role
        pool = pool[count:]
    return roles


def _longest_held_out_whole(sizes: np.ndarray, share: float) -> int:
    """The greatest length of which there are enough documents, counting the shorter ones too.

    A longer document would fill a held-out split twice over by itself.
    """
    ascending = np.sort(sizes)
    up_to_each = ascending.cumsum()[ascending.searchsorted(ascending, side="right") - 1]
    return int(ascending[ascending <= 2 * share * up_to_each].max(initial=0))
