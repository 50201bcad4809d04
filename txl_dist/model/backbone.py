"""What the language model and `MemoryTransformer` share: layers, compressors, and their weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from txl_dist.config import CompressConfig, ModelConfig
from txl_dist.errors import UserError
from txl_dist.model.compression import Compressor
from txl_dist.model.gate import GruGate
from txl_dist.model.layer import Layers, attention_biases
from txl_dist.model.memory import Memory
from txl_dist.model.ops import LayerNorm, Linear, RMSNorm, make_norm
from txl_dist.model.positions import make_layer, relative_positions
from txl_dist.model.sinks import Sinks


class Backbone(nn.Module):
    """The base class of both models. It has no `forward`, since each defines what a step sees.

    It is a base and not a submodule, so that parameters have the names `layers.0.query.weight` and
    so on in both. A constructor calls `_add_layers`, `_add_compressors` and then `_set_weights`.
    """

    def __init__(self, config: ModelConfig, compress: CompressConfig | None) -> None:
        super().__init__()
        self.config = config
        self.compress = compress or CompressConfig()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def empty_memory(self, lanes: int, mem_len: int, cmem_len: int | None = None) -> Memory:
        """The memory to start from, on the model's device, with no row filled.

        Args:
            lanes: The rows of the batch.
            mem_len: How many of its latest inputs each layer keeps.
            cmem_len: How many compressed rows each layer keeps; by default, `compress.cmem_len`.
        """
        cmem_len = self.compress.cmem_len if cmem_len is None else cmem_len
        like = next(self.parameters())
        shape = (lanes, cmem_len + mem_len, self.config.d_model)
        rows = tuple(like.new_zeros(shape) for _ in self.layers)
        has_sinks = self.config.sink_len and cmem_len + mem_len
        sinks = Sinks.empty(lanes, self.config.sink_len, like.device) if has_sinks else None
        return Memory(rows, like.new_zeros(lanes, dtype=torch.long), cmem_len, sinks)

    def position_table(self, count: int, clamp_len: int | None = None) -> Tensor:
        """[count, d_model] in fp32: the sinusoids of the distances `count - 1` down to 0."""
        if clamp_len and not self.layers[0].has_relative_positions:
            raise UserError(
                "clamp_len needs a layer with the paper's relative positions. Unset it."
            )
        return relative_positions(count, self.config.d_model, clamp_len, self.device)

    def _add_layers(self) -> None:
        config = self.config
        layers = [make_layer(config, index) for index in range(config.n_layer)]
        shares_biases = layers[0].has_relative_positions and not config.untie_r
        self.u_and_v = attention_biases(config) if shares_biases else None
        self.layers: Any = Layers(layers, config.activation_checkpointing)
        self.final_norm = make_norm(config) if config.final_norm else nn.Identity()

    def _add_compressors(self) -> None:
        layers = range(self.config.n_layer if self.compress.cmem_len else 0)
        self.compressors: Any = nn.ModuleList(
            Compressor(self.compress, self.config.d_model) for _ in layers
        )

    def _set_weights(self, weights: Mapping[str, Tensor] | None) -> None:
        if weights is not None:
            self._load(weights)
        elif not next(self.parameters()).is_meta:
            self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if self._is_set_by_its_layer(name):
                continue
            if name.endswith(".bias"):
                parameter.zero_()
            elif "_norm." in name:
                parameter.normal_(1.0, self.config.init_std)
            elif ".projections." in name:
                parameter.normal_(0.0, self.config.proj_init_std)
            else:
                parameter.normal_(0.0, self.config.init_std)
        for layer in self.layers if self.config.zero_init else ():
            for projection in (layer.output, layer.contract):
                projection.weight.zero_()

    def _is_set_by_its_layer(self, name: str) -> bool:
        """Whether a user's layer has added the parameter, and so has given it a value."""
        if not (self.config.layer and name.startswith("layers.")) or name.endswith(".u_and_v"):
            return False
        return not isinstance(
            self.get_submodule(name.rpartition(".")[0]), Linear | LayerNorm | RMSNorm | GruGate
        )

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.named_parameters():
            weight = weights[name]
            if weight.shape != parameter.shape:
                raise ValueError(f"{name} is {list(weight.shape)}, not {list(parameter.shape)}")
            parameter.copy_(weight)
