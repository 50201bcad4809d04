"""The whole model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from txl_dist.attention import Operands
from txl_dist.attention.plain import probabilities
from txl_dist.config import CompressConfig, ModelConfig
from txl_dist.model.ablations import make_layer
from txl_dist.model.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_dist.model.compression import Compressor, compress_evicted
from txl_dist.model.layer import Layers, attention_biases
from txl_dist.model.memory import Memory
from txl_dist.model.ops import Dropout, send
from txl_dist.model.positions import relative_positions
from txl_dist.model.regularisers import activation_penalties, drop_words
from txl_dist.model.seeds import DropoutSeeds


def usage_of(operands: Operands) -> Tensor:
    """[B, K]: the attention that each key gets, from all heads and queries together."""
    return probabilities(*operands).float().sum((1, 2))


class Output(NamedTuple):
    nll: Tensor  # [B, T]: each target's negative log-likelihood
    memory: Memory  # for the next segment
    auxiliary: dict[str, Tensor]  # in training, further losses by name, to add to the mean nll


class TransformerXL(nn.Module):
    """Built from `weights` by parameter name, or else at random from torch's generator."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Tensor] | None = None,
        compress: CompressConfig | None = None,
    ) -> None:
        super().__init__()
        self.config, self.compress = config, compress or CompressConfig()
        shares_biases = config.positions == "relative" and not config.untie_r
        self.u_and_v = attention_biases(config) if shares_biases else None
        self.embedding = AdaptiveEmbedding(config)
        self.layers: Any = Layers(make_layer(config, i) for i in range(config.n_layer))
        self.softmax = AdaptiveSoftmax(config, self.embedding)
        compressed_layers = range(config.n_layer if self.compress.cmem_len else 0)
        self.compressors: Any = nn.ModuleList(
            Compressor(self.compress, config.d_model) for _ in compressed_layers
        )
        self.position_dropout = Dropout(config.dropout)
        self.input_dropout, self.output_dropout = (
            Dropout(config.dropout if rate is None else rate, config.variational_dropout)
            for rate in (config.dropout_in, config.dropout_out)
        )
        if weights is not None:
            self._load(weights)
        elif not next(self.parameters()).is_meta:
            self._initialise()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        memory: Memory,
        *,
        starts: Tensor | None = None,
        same_length: bool = False,
        clamp_len: int | None = None,
        seeds: DropoutSeeds | None = None,
        tail_rows: Sequence[int] | None = None,
    ) -> Output:
        """`tokens`, `targets` and `starts` (true where a document begins) are [B, T].

        Leave them in host memory, which spares a GPU a stall, or else give the softmax its
        `tail_rows`. Without `seeds`, dropout draws from torch's generator.
        """
        seeds = seeds or DropoutSeeds()
        h, memory, auxiliary = self.encode(tokens, memory, starts, same_length, clamp_len, seeds)
        if self.training:
            auxiliary |= activation_penalties(h, self.config)
        nll = self.softmax(self.output_dropout(h, seeds.output), targets, tail_rows)
        return Output(nll, memory, auxiliary)

    def encode(
        self,
        tokens: Tensor,
        memory: Memory,
        starts: Tensor | None = None,
        same_length: bool = False,
        clamp_len: int | None = None,
        seeds: DropoutSeeds | None = None,
    ) -> tuple[Tensor, Memory, dict[str, Tensor]]:
        """As `forward`, but up to the last layer's output [B, T, d_model]."""
        config, length, device = self.config, tokens.size(1), memory.filled.device
        seeds = seeds or DropoutSeeds()
        h = self.embedding(tokens, device)
        if self.training:
            h = self.input_dropout(drop_words(h, tokens, config, seeds.words), seeds.input)
        table = relative_positions(memory.capacity + length, config.d_model, clamp_len, device)
        positions = self.position_dropout(table.to(h.dtype)[None], seeds.positions)[0]
        starts = None if starts is None else send(starts, device)
        first_key = memory.first_keys(length, same_length, starts)

        outputs = self.layers(h, memory.rows, positions, first_key, self.u_and_v, seeds.layers)
        layer_inputs = [h, *outputs[:-1]]
        usage = []
        if memory.cmem_len and self.compress.function == "most_used":
            with torch.no_grad():
                for layer, own, rows in zip(self.layers, layer_inputs, memory.rows, strict=True):
                    inputs = layer.gather(own, rows, positions, first_key)
                    usage.append(usage_of(layer.operands(*inputs, self.u_and_v)))
        return outputs[-1], *self.remember(layer_inputs, memory, starts, usage)

    def remember(
        self,
        layer_inputs: Sequence[Tensor],
        memory: Memory,
        starts: Tensor | None,
        usage: Sequence[Tensor],
    ) -> tuple[Memory, dict[str, Tensor]]:
        """The memory after a segment, and the loss of compressing what left it."""
        if not memory.cmem_len:
            return memory.after(layer_inputs, starts), {}
        compressed, loss = compress_evicted(
            self.compressors, self.layers, layer_inputs, memory, starts, usage
        )
        return memory.after(layer_inputs, starts, compressed), loss

    def empty_memory(self, lanes: int, mem_len: int, cmem_len: int | None = None) -> Memory:
        """`cmem_len` is the model's own unless given."""
        cmem_len = self.compress.cmem_len if cmem_len is None else cmem_len
        like, shape = next(self.parameters()), (lanes, cmem_len + mem_len, self.config.d_model)
        rows = tuple(like.new_zeros(shape) for _ in self.layers)
        return Memory(rows, like.new_zeros(lanes, dtype=torch.long), cmem_len)

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                parameter.zero_()
            elif "_norm." in name:
                parameter.normal_(1.0, self.config.init_std)
            elif ".projections." in name:
                parameter.normal_(0.0, self.config.proj_init_std)
            else:
                parameter.normal_(0.0, self.config.init_std)

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.named_parameters():
            weight = weights[name]
            if weight.shape != parameter.shape:
                raise ValueError(f"{name} is {list(weight.shape)}, not {list(parameter.shape)}")
            parameter.copy_(weight)
