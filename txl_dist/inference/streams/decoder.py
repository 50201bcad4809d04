"""Decoding at one fixed shape, so that a GPU can replay each step as a CUDA graph.

A step for one token is hundreds of tiny kernels, and launching them takes longer than they run.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.console import log
from txl_dist.errors import one_line
from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.cuda_graph import CudaGraph


class Decoder:
    """Continues a `CachedStream`, which it then replaces, one token at a time."""

    @torch.inference_mode()
    def __init__(self, stream: CachedStream) -> None:
        self._stream = stream
        self._model = stream.model
        self._position = stream.position
        self._token = torch.zeros(stream.lanes, 1, dtype=torch.long, device=stream.device)
        self._first_key = torch.zeros_like(self._token)
        self._slot = self._token.new_zeros(1)  # of the next token
        self._caches = []
        for cache in stream.caches:
            rows = cache.rows[:, :, :, -stream.window :]
            padded = F.pad(rows, (0, 0, stream.window - rows.size(3), 0))  # where no query looks
            self._caches.append(KeyValueCache(cache.r, padded, free=0))
            self._caches[-1].ring_slot = self._slot
        self._run = self._captured() if self._token.is_cuda else self._step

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

    def _captured(self) -> Callable[[], Tensor]:
        """A graph's replay, or else the plain step: a user's layer may read from the device."""
        with torch.cuda.device_of(self._token):
            graph = CudaGraph(self._step)
            graph.warm_up()  # writes only to the slot that the next token fills
            try:
                graph.capture()
            except RuntimeError as error:
                log.warning(f"Generation runs slower without a CUDA graph ({one_line(error)}).")
                graph.release()
                return self._step
        return graph.replay

    def _step(self) -> Tensor:
        window = self._stream.window
        back = (self._slot - torch.arange(window, device=self._slot.device)) % window
        distances = back.where(window - 1 - back >= self._first_key, -1)[:, None]
        h = self._model.forward_cached(self._token, self._first_key, self._caches, distances)[-1]
        return self._model.softmax.log_probabilities(h[:, 0])


def decoder_for(stream: Stream) -> Stream | Decoder:
    """A `Decoder` on a GPU, unless the model has forward hooks, which a replay would skip."""
    hooked = any(m._forward_hooks or m._forward_pre_hooks for m in stream.model.modules())
    on_gpu = stream.device.type == "cuda"
    return Decoder(stream) if isinstance(stream, CachedStream) and on_gpu and not hooked else stream
