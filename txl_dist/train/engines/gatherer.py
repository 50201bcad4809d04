"""All-gather of the new weights during the next forward pass.

DeepSpeed gathers them all at the end of its step, while the device has nothing else to do.
"""

from collections.abc import Sequence
from typing import Any

from deepspeed import comm
from torch import Tensor

from txl_dist.cluster.peers import Peers


class WeightGatherer:
    """Completes flat tensors of which this rank has updated only its own part."""

    def __init__(self, flats: Sequence[Tensor], peers: Peers) -> None:
        self._flats = flats
        self._peers = peers
        self._in_flight: dict[Tensor, Any] = {}
        self.is_stale = False  # whether the other ranks' parts are from before an update

    def start(self) -> None:
        """Starts a gather for each tensor, in the order in which the forward pass needs them."""
        if self.is_stale and self._peers.size > 1:
            for flat in self._flats:
                own = flat.data.chunk(self._peers.size)[self._peers.rank]
                self._in_flight[flat] = comm.all_gather_into_tensor(
                    flat.data, own, self._peers.process_group, async_op=True
                )
        self.is_stale = False

    def wait_for(self, flats: Sequence[Tensor]) -> None:
        """On a GPU it is the stream that waits, not the host."""
        self.start()
        for flat in flats:
            if (work := self._in_flight.pop(flat, None)) is not None:
                work.wait()

    def discard(self) -> None:
        """After an error in a step. To gather again does no harm."""
        works, self._in_flight, self.is_stale = self._in_flight, {}, True
        for work in works.values():
            work.wait()
