"""Transformer-XL's layers and memory, without a vocabulary."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from txl_dist.config import CompressConfig, ModelConfig
from txl_dist.errors import UserError
from txl_dist.model.backbone import Backbone
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.layer import Context, Layer
from txl_dist.model.memory import Memory
from txl_dist.model.window import Window

Projected = Sequence[tuple[Tensor, Tensor]]  # each layer's positions, and its keys and values


class _ProjectedMemory(Memory):
    """A memory that also has its keys and values. A copy made without them is only slower."""

    projected: Projected
    made_with: object  # see `_weights_summary`


class MemoryTransformer(Backbone):
    """Transformer-XL's layers and memory, from vectors to vectors, for agents and other models.

    A sequence gives the same result whole, in any pieces, or one step at a time.

    Args:
        config: The layers' shape. Its keys about the vocabulary have no effect.
        compress: Adds compressive memory, which the caller's own loss trains.
        weights: The parameters by name. By default they are drawn from torch's generator.

    Example:
        >>> model = MemoryTransformer(ModelConfig(n_layer=2, d_model=32))
        >>> memory = model.empty_memory(lanes=3, mem_len=8)
        >>> output, memory = model(torch.randn(3, 20, 32), memory)
    """

    def __init__(
        self,
        config: ModelConfig,
        compress: CompressConfig | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(config, compress)
        self._add_layers()
        self._add_compressors()
        self._refuse_unsupported()
        self._set_weights(weights)

    def forward(
        self, vectors: Tensor, memory: Memory, reset: Tensor | None = None
    ) -> tuple[Tensor, Memory]:
        """Reads the next steps of each lane.

        Gradients pass through all T steps and their compression, but not into `memory`.
        Without gradients, the memory's keys and values are computed only once.

        Args:
            vectors: [B, T, d_model].
            memory: From `empty_memory`, or from the call before.
            reset: [B, T], true at an episode's first step, which sees nothing before it.

        Returns:
            The output [B, T, d_model], and the next memory.
        """
        window = Window(memory, self._checked_reset(vectors, memory, reset), self.compress.rate)
        weights = None if torch.is_grad_enabled() else self._weights_summary()
        if isinstance(memory, _ProjectedMemory) and memory.made_with == weights:
            projected = memory.projected
        else:
            projected = self._project(memory)

        h = vectors
        next_rows = []
        next_projected = []
        for layer, old, (r, old_keys) in zip(self.layers, memory.rows, projected, strict=True):
            compressed = new_keys = None
            if memory.cmem_len:
                compressed = self._compress(layer.index, window.leaving(old, h))
                new_keys = layer.project_rows(compressed)
            next_rows.append(window.kept(window.keys(old, compressed, h)).to(old.dtype))
            h, keys = self.layers.run(
                partial(self._step, layer, window, r), h, window.keys(old_keys, new_keys)
            )
            next_projected.append((r, window.kept(keys)))

        if weights is None:
            return self.final_norm(h), Memory(tuple(next_rows), window.filled, memory.cmem_len)
        after = _ProjectedMemory(tuple(next_rows), window.filled, memory.cmem_len)
        after.projected, after.made_with = next_projected, weights
        return self.final_norm(h), after

    def _step(
        self, layer: Layer, window: Window, r: Tensor, h: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A layer's output, and `keys` with those of `h`. Checkpointing may run it again."""
        cache = KeyValueCache(r, keys, free=h.size(1))
        context = Context(window.first_key, self.u_and_v, cache=cache, distances=window.distances)
        return layer(h, context), cache.rows

    def _project(self, memory: Memory) -> Projected:
        table = self.position_table(memory.capacity + 1)
        # Cloned, since autograd cannot keep rows that were made in inference mode.
        return [
            (layer.project_positions(table.to(rows.dtype)), layer.project_rows(rows.clone()))
            for layer, rows in zip(self.layers, memory.rows, strict=True)
        ]

    def _compress(self, layer: int, groups: Tensor) -> Tensor:
        """[B, n, rate, d_model] to [B, n, d_model]. Each group goes alone, as it would by steps."""
        rows = groups.flatten(0, 1)
        real = rows.new_ones(rows.shape[:2], dtype=torch.bool)
        return self.compressors[layer].compress(rows, real, None).view_as(groups[:, :, 0])

    def _weights_summary(self) -> object:
        """A value that changes whenever the weights do, however they are written to."""
        norms = torch._foreach_norm(list(self.parameters()), 2, torch.float64)
        return torch.is_autocast_enabled(self.device.type), torch.stack(norms).tolist()

    def _checked_reset(self, vectors: Tensor, memory: Memory, reset: Tensor | None) -> Tensor:
        lanes = len(memory.filled)
        d_model = self.config.d_model
        if vectors.ndim != 3 or vectors.shape[::2] != (lanes, d_model) or not vectors.size(1):
            raise UserError(
                f"The vectors must be [{lanes} rows, length, {d_model}] to suit this memory and "
                f"d_model, but they are {list(vectors.shape)}."
            )
        if memory.cmem_len and not self.compress.cmem_len:
            raise UserError("The memory has compressed rows, but the model has no compression.")
        if memory.cmem_len and memory.mem_len < self.compress.rate - 1:
            raise UserError(f"mem_len={memory.mem_len} is too short for rate={self.compress.rate}.")
        if reset is None:
            return vectors.new_zeros(vectors.shape[:2], dtype=torch.bool)
        reset = torch.as_tensor(reset, device=vectors.device).bool()
        if reset.shape != vectors.shape[:2]:
            raise UserError(f"reset must be {list(vectors.shape[:2])}, not {list(reset.shape)}.")
        return reset

    def _refuse_unsupported(self) -> None:
        config, compress = self.config, self.compress
        if config.has_absolute_positions:
            raise UserError(f"positions={config.positions} needs fixed segments. Use relative.")
        if config.sink_len:
            raise UserError("sink_len keeps tokens, so it is only for the language model.")
        if compress.cmem_len and not self.layers[0].has_relative_positions:
            raise UserError(
                "Compressive memory needs positions=relative, in a layer that has them."
            )
        if compress.cmem_len and (compress.function == "most_used" or compress.loss != "attention"):
            raise UserError(
                "function=most_used and loss=autoencoder are only for the language model. "
                "Here the task's own loss trains the compression."
            )
