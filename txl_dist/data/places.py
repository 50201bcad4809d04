"""Where each token of a text lies: in which document, and how far into it."""

import numpy as np

from txl_dist.data.corpus import Tokens

BLOCK = 1 << 20


class Places:
    """Counts a text's documents from 0, and each document's tokens from 0."""

    def __init__(self, text: Tokens) -> None:
        found = (
            at + np.flatnonzero(text.starts(at, min(BLOCK, len(text) - at)))
            for at in range(0, len(text), BLOCK)
        )
        self._starts = np.unique(np.concatenate([[0], *found]))
        self.longest = int(np.diff(self._starts, append=len(text)).max())  # document

    def of(self, offset: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The documents and the positions of consecutive tokens."""
        offsets = np.arange(offset, offset + count)
        documents = self._starts.searchsorted(offsets, side="right") - 1
        return documents, offsets - self._starts[documents]
