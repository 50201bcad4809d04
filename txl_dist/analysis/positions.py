"""The mean loss by a token's position in its document."""

from typing import Any

import numpy as np

from txl_dist.cluster.group import Group
from txl_dist.data.corpus import Tokens
from txl_dist.data.places import Places


class LossByPosition:
    """Sums the losses in ranges of positions that double: 0, 1, 2 to 3, 4 to 7, and so on."""

    def __init__(self, text: Tokens) -> None:
        self._text = text
        self._places = Places(text)
        self._firsts = np.append(0, 2 ** np.arange((self._places.longest - 1).bit_length()))
        self._sums = np.zeros((2, len(self._firsts)))  # of tokens, and of their losses

    def record(self, offset: int, losses: np.ndarray) -> None:
        counted = self._text.counts(offset, len(losses))
        positions = self._places.of(offset, len(losses))[1][counted]
        ranges = self._firsts.searchsorted(positions, side="right") - 1
        for sums, weights in zip(self._sums, (None, losses[counted]), strict=True):
            sums += np.bincount(ranges, weights, len(sums))

    def rows(self, group: Group) -> list[dict[str, Any]]:
        """A row for each range that has tokens. Call it on all ranks."""
        counts, nats = np.sum(group.gather(self._sums), axis=0).tolist()
        lasts = [*(self._firsts[1:] - 1).tolist(), self._places.longest - 1]
        return [
            {"first_position": first, "last_position": last, "tokens": int(n), "loss": total / n}
            for first, last, n, total in zip(
                self._firsts.tolist(), lasts, counts, nats, strict=True
            )
            if n
        ]
