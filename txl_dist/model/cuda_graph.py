"""A function's GPU work, captured once and replayed with a single launch."""

import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class CudaGraph(Generic[T]):
    """A CUDA graph of `function`. Call `warm_up`, then `capture`, then `replay` many times.

    A replay runs no Python. So the function must keep its inputs and state in tensors that stay
    in place, and never read from the device.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream()
        self._result: T

    def warm_up(self) -> T:
        """Runs the function. Libraries set themselves up on first use, which a capture forbids."""
        gc.collect()  # a dead autograd graph would tie the gradients to the stream that it ran on
        torch.cuda.empty_cache()  # one stream cannot use the memory that another has cached
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function()
        torch.cuda.synchronize()
        return result

    def capture(self) -> None:
        """Records the function's kernels, without running them."""
        # Freeing an older graph in the middle of a capture would invalidate it.
        gc.collect()
        gc.disable()
        try:
            # The outer block restores the current stream, which a failed capture does not.
            # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(
                    self._graph, stream=self._stream, capture_error_mode="thread_local"
                ),
            ):
                self._result = self._function()
        finally:
            gc.enable()
            del self._function  # often a method of the graph's owner, which makes a cycle

    def replay(self) -> T:
        """Runs the recorded kernels. The next replay overwrites the result."""
        self._graph.replay()
        return self._result

    def release(self) -> None:
        """Frees the graph and its memory."""
        torch.cuda.synchronize()
        self._graph.reset()
