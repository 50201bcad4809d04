"""The whole model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from txl_dist.config import ModelConfig
from txl_dist.model.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_dist.model.layer import Layer, attention_biases
from txl_dist.model.memory import Memory
from txl_dist.model.ops import Dropout, send
from txl_dist.model.positions import relative_positions
from txl_dist.model.regularisers import activation_penalties, drop_words


class Output(NamedTuple):
    nll: Tensor  # [B, T]: each target's negative log-likelihood
    memory: Memory  # for the next segment
    auxiliary: dict[str, Tensor]  # in training, further losses by name, to add to the mean nll


class TransformerXL(nn.Module):
    """Built from `weights` by parameter name, or else at random from torch's generator."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.config = config
        self.u_and_v = None if config.untie_r else attention_biases(config)
        self.embedding = AdaptiveEmbedding(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.n_layer))
        self.softmax = AdaptiveSoftmax(config, self.embedding)
        self.position_dropout = Dropout(config.dropout)
        self.input_dropout, self.output_dropout = (
            Dropout(config.dropout if rate is None else rate, config.variational_dropout)
            for rate in (config.dropout_in, config.dropout_out)
        )
        if weights is not None:
            self._load(weights)
        elif not next(self.parameters()).is_meta:
            self._initialise()

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        memory: Memory,
        *,
        starts: Tensor | None = None,
        same_length: bool = False,
        clamp_len: int | None = None,
    ) -> Output:
        """`tokens`, `targets` and `starts` (true where a document begins) are [B, T].

        Leave them in host memory: that spares a GPU a stall.
        """
        config, length, device = self.config, tokens.size(1), memory.filled.device
        h = self.embedding(tokens, device)
        h = self.input_dropout(drop_words(h, tokens, config) if self.training else h)
        table = relative_positions(memory.mem_len + length, config.d_model, clamp_len, device)
        positions = self.position_dropout(table.to(h.dtype))
        starts = None if starts is None else send(starts, device)
        first_key = memory.first_keys(length, same_length, starts)
        recompute = config.activation_checkpointing and torch.is_grad_enabled()

        layer_inputs = []
        for layer, rows in zip(self.layers, memory.rows, strict=True):
            layer_inputs.append(h)
            # u and v go in as an argument: as a shared attribute, ZeRO loses track of them.
            inputs = (h, rows, positions, first_key, self.u_and_v)
            h = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)

        nll = self.softmax(self.output_dropout(h), targets)
        auxiliary = activation_penalties(h, config) if self.training else {}
        return Output(nll, memory.after(layer_inputs, starts), auxiliary)

    def empty_memory(self, lanes: int, mem_len: int) -> Memory:
        like = next(self.parameters())
        rows = tuple(like.new_zeros(lanes, mem_len, self.config.d_model) for _ in self.layers)
        return Memory(rows, like.new_zeros(lanes, dtype=torch.long))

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
