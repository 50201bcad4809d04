"""Decoding at one fixed shape, so that a GPU can replay each step as a CUDA graph.

A step for one token is hundreds of tiny kernels, and launching them takes longer than they run.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.model.cuda_graph import CudaGraph
from txl_dist.model.layer import Keys


class Decoder:
    """Goes on from a stream, which it then replaces, one token at a time.

    Each layer's keys and values are a ring buffer: a new token's replace the oldest, in place.
    """

    @torch.inference_mode()
    def __init__(self, stream: CachedStream) -> None:
        self._stream = stream
        self._model = stream.model
        self._position = stream.position
        # Padded at the old end, where no query looks.
        window = stream.window
        self._rings = [F.pad(kv, (0, 0, window - kv.size(3), 0)) for kv in stream.kept(window)]
        self._token = torch.zeros(stream.lanes, 1, dtype=torch.long, device=stream.device)
        self._first_key = torch.zeros_like(self._token)
        self._slot = self._token.new_zeros(1)  # of the next token
        self._run: Callable[[], Tensor] = self._step
        if self._token.is_cuda:
            with torch.cuda.device_of(self._token):
                graph = CudaGraph(self._step)
                graph.warm_up()  # writes only to the slot that the next token fills
                graph.capture()
            self._run = graph.replay

    @torch.inference_mode()
    def predict(self, tokens: Tensor) -> Tensor:
        """As `CachedStream.predict`, for [B, 1]. The next call may overwrite the result."""
        stream = self._stream
        first = stream.first_visible(torch.tensor([self._position]))
        self._first_key.copy_(first - (self._position + 1 - stream.window))
        self._token.copy_(tokens)
        self._slot.fill_((self._position - stream.position) % stream.window)
        self._position += 1
        return self._run()

    def _step(self) -> Tensor:
        model = self._model
        window = self._stream.window
        order = (torch.arange(window, device=self._slot.device) - self._slot - 1) % window
        h = model.embedding(self._token, self._token.device)
        for layer, ring, r in zip(model.layers, self._rings, self._stream.positions, strict=True):
            k, v = ring.index_copy_(3, self._slot, layer.project_rows(h))
            h = layer.read(h, Keys(k, v, r, self._first_key, order=order), model.u_and_v)
        return model.softmax.log_probabilities(h[:, 0])


def decoder_for(stream: Stream) -> Stream | Decoder:
    """A CPU gains nothing from fixed shapes, and would pay for the rows not yet filled."""
    return (
        Decoder(stream)
        if isinstance(stream, CachedStream) and stream.device.type == "cuda"
        else stream
    )
