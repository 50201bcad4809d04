"""The key-value cache, which takes the place of a layer's memory when the weights are frozen."""

from torch import Tensor


class KeyValueCache:
    """One layer's keys and values in a buffer of fixed size, and its projected positions `r`.

        [ dropped | in view: start to end | free ]

    New rows go at the end. When they would not fit, those in view first move to the front.
    """

    def __init__(self, r: Tensor, rows: Tensor, free: int, is_rotated: bool = False) -> None:
        """It starts with `rows` [2, B, H, n, D] in view, and has room for `free` more.

        If `is_rotated`, its keys have their rotary positions, and `r` has each place's rotation.
        """
        self.is_rotated = is_rotated
        _, lanes, heads, self.end, width = rows.shape
        self.start = 0
        self.r = r  # [H, P, D]
        # Stored heads first, as the CPU's attention reads them.
        self._buffer = rows.new_empty(2, heads, lanes, self.end + free, width).transpose(1, 2)
        if self.end:  # after an empty write with gradients on, autograd would refuse the next
            self._buffer[:, :, :, : self.end] = rows
        # If set, the buffer is a ring: one new row replaces the row at this index, on the device.
        self.ring_slot: Tensor | None = None

    @property
    def rows(self) -> Tensor:
        """[2, B, H, n, D]: the keys and values in view."""
        return self._buffer[:, :, :, self.start : self.end]

    def update(self, new: Tensor) -> Tensor:
        """Adds keys and values [2, B, H, T, D], and returns all that are in view."""
        if self.ring_slot is not None:
            return self._buffer.index_copy_(3, self.ring_slot, new)
        if self.end + new.size(3) > self._buffer.size(3):
            kept = self.rows.clone()
            self.start, self.end = 0, kept.size(3)
            self._buffer[:, :, :, : self.end] = kept
        self._buffer[:, :, :, self.end : self.end + new.size(3)] = new
        self.end += new.size(3)
        return self.rows

    def keep_newest(self, count: int) -> None:
        self.start = self.end - count

    def select(self, lanes: Tensor) -> None:
        """Goes on with these lanes, as beam search does."""
        self._buffer = self._buffer.transpose(1, 2)[:, :, lanes].transpose(1, 2)
