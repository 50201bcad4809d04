"""Decoding at one fixed shape, so that a GPU can replay each step as a CUDA graph.

A step for one token is hundreds of tiny kernels, and launching them takes longer than they run.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from txl_dist.inference.streams.base import Stream
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.model.layer import Keys


class Decoder:
    """Goes on from a stream, which it then replaces, one token at a time."""

    @torch.inference_mode()
    def __init__(self, stream: CachedStream) -> None:
        self._stream, self._model = stream, stream.model
        self._position, rows = stream.position, stream.window - 1
        # Padded at the old end, where no query looks.
        self._kept = [F.pad(kv, (0, 0, rows - kv.size(3), 0)) for kv in stream.kept(rows)]
        lanes, like = self._kept[0].size(1), self._kept[0]
        self._h = like.new_zeros(lanes, 1, self._model.config.d_model)
        self._first_key = like.new_zeros(lanes, 1, dtype=torch.long)
        self._run: Callable[[], Tensor] = self._step
        if like.is_cuda:
            with torch.cuda.device_of(like):
                self._run = self._captured()

    @torch.inference_mode()
    def predict(self, tokens: Tensor) -> Tensor:
        """As `CachedStream.predict`, for [B, 1]. The next call may overwrite the result."""
        first = self._stream.first_visible(torch.tensor([self._position]))
        self._first_key.copy_(first - (self._position - self._kept[0].size(3)))
        self._h.copy_(self._model.embedding(tokens, self._h.device))
        self._position += 1
        return self._run()

    def _step(self) -> Tensor:
        h, model = self._h, self._model
        for layer, kept, r in zip(model.layers, self._kept, self._stream.positions, strict=True):
            k, v = both = torch.cat([kept, layer.project_rows(h)], dim=3)
            kept.copy_(both[:, :, :, 1:])
            h = layer.read(h, Keys(k, v, r, self._first_key), model.u_and_v)
        return model.softmax.log_probabilities(h[:, 0])

    def _captured(self) -> Callable[[], Tensor]:
        before, graph, side = (
            [kv.clone() for kv in self._kept],
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._step()  # libraries set themselves up on first use, which a capture forbids
        torch.cuda.current_stream().wait_stream(side)
        # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            result = self._step()
        torch._foreach_copy_(self._kept, before)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def decoder_for(stream: Stream) -> Stream | Decoder:
    """A CPU gains nothing from fixed shapes, and would pay for the copies."""
    return (
        Decoder(stream)
        if isinstance(stream, CachedStream) and stream.device.type == "cuda"
        else stream
    )
