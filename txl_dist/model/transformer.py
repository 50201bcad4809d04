"""The language model: the layers between an embedding and a softmax."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.plain import probabilities
from txl_dist.config import CompressConfig, ModelConfig
from txl_dist.model.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from txl_dist.model.backbone import Backbone
from txl_dist.model.cache import KeyValueCache
from txl_dist.model.compression import compress_evicted
from txl_dist.model.layer import Context, Layer
from txl_dist.model.memory import Memory
from txl_dist.model.ops import Dropout, to_device
from txl_dist.model.regularisers import DropoutSeeds, activation_penalties, drop_words


class Output(NamedTuple):
    """What the model returns for a segment."""

    nll: Tensor  # [B, T]: each target's negative log-likelihood
    memory: Memory  # for the next segment
    auxiliary: dict[str, Tensor]  # in training, further losses by name, to add to the mean nll


class TransformerXL(Backbone):
    """The Transformer-XL language model; with `compress`, the Compressive Transformer.

    A `Memory` goes into each call, and the next one comes out.

    Args:
        config: The model's shape and dropout. It must have a `vocab_size`.
        compress: Adds compressive memory.
        weights: The parameters by name. By default they are drawn from torch's generator.
        token_ranks: Each id's place in order of frequency, which `config.cutoffs` refer to, if the
            ids themselves are in another order.

    Attributes:
        trained_lengths: The `tgt_len` and `mem_len` of the latest backward passes, or None.
            Only `LanguageModel` reads it, as its default lengths.

    Example:
        >>> model = TransformerXL(ModelConfig(vocab_size=256, n_layer=2))
        >>> memory = model.empty_memory(lanes=4, mem_len=64)
        >>> ids = torch.randint(256, (4, 33))
        >>> nll, memory, auxiliary = model(ids[:, :-1], ids[:, 1:], memory)
        >>> (nll.mean() + sum(auxiliary.values())).backward()
    """

    def __init__(
        self,
        config: ModelConfig,
        compress: CompressConfig | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
        token_ranks: Tensor | None = None,
    ) -> None:
        super().__init__(config, compress)
        # The order decides which weights a seed gives.
        self.embedding = AdaptiveEmbedding(config)
        self._add_layers()
        self.softmax = AdaptiveSoftmax(config, self.embedding)
        self._add_compressors()
        self._set_weights(weights)
        self.embedding.order.set(token_ranks, self.device)
        self.position_dropout = Dropout(config.dropout)
        self.input_dropout, self.output_dropout = (
            Dropout(config.dropout if rate is None else rate, config.variational_dropout)
            for rate in (config.dropout_in, config.dropout_out)
        )
        self.trained_lengths: tuple[int, int] | None = None

    @property
    def token_ranks(self) -> Tensor | None:
        return self.embedding.order.ranks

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
        """Reads a segment of each lane, and scores its targets.

        Args:
            tokens: [B, T]. Leave these and `targets` in host memory, which spares a GPU a stall.
            targets: [B, T], usually the tokens that follow.
            memory: From `empty_memory`, or from the call before.
            starts: [B, T], true where a document begins. Attention does not go back past it.
            same_length: Every token sees as many rows as the memory has, itself included.
            clamp_len: Greater distances use this one's position encoding.
            seeds: Decide the dropout masks. By default they come from torch's generator.
            tail_rows: Fixes the shapes in the adaptive softmax, for `targets` on the device.

        Returns:
            Each target's negative log-likelihood [B, T], the next memory, and a dict of auxiliary
            losses. Add those to your loss, or a learnt compressor is never trained.
        """
        seeds = seeds or DropoutSeeds()
        h, memory, auxiliary = self.encode(tokens, memory, starts, same_length, clamp_len, seeds)
        if self.training:
            auxiliary |= activation_penalties(h, self.config)
        nll = self.softmax(self.output_dropout(h, seeds.output), targets, tail_rows)
        return Output(nll, memory, auxiliary)

    def logits(self, ids: Tensor, memory: Memory, **options: Any) -> tuple[Tensor, Memory]:
        """Each next token's log-probabilities [B, T, vocab_size], and the next memory.

        It takes the options of `forward`.
        """
        h, memory = self.forward_hidden(ids, memory, **options)
        seeds = options.get("seeds") or DropoutSeeds()
        return self.softmax.log_probabilities(self.output_dropout(h, seeds.output)), memory

    def forward_hidden(self, ids: Tensor, memory: Memory, **options: Any) -> tuple[Tensor, Memory]:
        """The last layer's output [B, T, d_model], and the next memory.

        It takes the options of `forward`.
        """
        return self.encode(torch.as_tensor(ids), memory, **options)[:2]

    def encode(
        self,
        tokens: Tensor,
        memory: Memory,
        starts: Tensor | None = None,
        same_length: bool = False,
        clamp_len: int | None = None,
        seeds: DropoutSeeds | None = None,
        tail_rows: Sequence[int] | None = None,
    ) -> tuple[Tensor, Memory, dict[str, Tensor]]:
        """Runs the layers on a segment, without the softmax.

        It takes all the options of `forward`, so that a task can pass them on. `tail_rows` has no
        effect here.

        Returns:
            The last layer's output [B, T, d_model], the next memory, and a dict that in training
            holds the loss of a learnt compression. Add that to your loss.
        """
        config = self.config
        length = tokens.size(1)
        device = memory.filled.device
        seeds = seeds or DropoutSeeds()
        h = self.embedding(tokens, device)
        if self.training:
            h = self.input_dropout(drop_words(h, tokens, config, seeds.words), seeds.input)
        view = memory.with_sinks(self.sink_rows(memory, seeds)) if memory.sinks else memory
        table = self.position_table(view.capacity + length, clamp_len)
        positions = self.position_dropout(table.to(h.dtype)[None], seeds.positions)[0]
        starts = None if starts is None else to_device(starts, device)
        first_key = view.first_keys(length, same_length, starts)

        contexts = self._contexts(first_key, view.rows, positions, seeds)
        outputs = self.layers(h, contexts)
        layer_inputs = [h, *outputs[:-1]]
        if outputs[-1].requires_grad and not torch.compiler.is_compiling():
            lengths = (length, memory.mem_len)
            outputs[-1].register_hook(lambda _: self._record_lengths(*lengths))
        usage = []
        if memory.cmem_len and self.compress.function == "most_used":
            usage = list(map(attention_received, self.layers, layer_inputs, contexts))
        memory, losses = self.remember(tokens, layer_inputs, memory, starts, usage)
        return self.final_norm(outputs[-1]), memory, losses

    @torch.no_grad()
    def sink_rows(self, memory: Memory, seeds: DropoutSeeds | None = None) -> list[Tensor]:
        """Each layer's inputs [B, sink_len, d_model] for the first tokens that `memory` keeps."""
        assert memory.sinks is not None
        tokens = memory.sinks.tokens
        h = self.embedding(tokens, tokens.device)
        nothing = [h[:, :0]] * len(memory.rows)
        contexts = self._contexts(torch.zeros_like(tokens), nothing, None, seeds or DropoutSeeds())
        outputs = self.layers(h, contexts)
        torch.clear_autocast_cache()  # its copies of the weights would pass no gradient
        return [h, *outputs[:-1]]

    def forward_cached(
        self,
        tokens: Tensor,
        first_key: Tensor,
        caches: Sequence[KeyValueCache],
        distances: Tensor | None = None,
    ) -> list[Tensor]:
        """For inference with caches in place of a memory: each layer's input, then the output."""
        h = self.embedding(tokens, first_key.device)
        contexts = [Context(first_key, self.u_and_v, cache=c, distances=distances) for c in caches]
        *inner, last = self.layers(h, contexts)
        return [h, *inner, self.final_norm(last)]

    def remember(
        self,
        tokens: Tensor,
        layer_inputs: Sequence[Tensor],
        memory: Memory,
        starts: Tensor | None,
        usage: Sequence[Tensor],
    ) -> tuple[Memory, dict[str, Tensor]]:
        """The memory after a segment, and the loss of compressing what left it."""
        if memory.sinks:
            sinks = memory.sinks.after(to_device(tokens, memory.filled.device), starts)
            memory = memory._replace(sinks=sinks)
        if not memory.cmem_len:
            return memory.after(layer_inputs, starts), {}
        usage = [own[:, -memory.capacity - tokens.size(1) :] for own in usage]  # without sinks
        compressed, loss = compress_evicted(
            self.compressors, self.layers, layer_inputs, memory, starts, usage
        )
        return memory.after(layer_inputs, starts, compressed), loss

    def _contexts(
        self,
        first_key: Tensor,
        memories: Sequence[Tensor],
        positions: Tensor | None,
        seeds: DropoutSeeds,
    ) -> list[Context]:
        by_layer = [None] * len(memories) if seeds.layers is None else seeds.layers.unbind()
        return [
            Context(first_key, self.u_and_v, rows, positions, own_seeds)
            for rows, own_seeds in zip(memories, by_layer, strict=True)
        ]

    def _record_lengths(self, tgt_len: int, mem_len: int) -> None:
        """Called in the backward pass. A last segment may be short, so the longest counts."""
        longest, before = self.trained_lengths or (0, mem_len)
        self.trained_lengths = (max(tgt_len, longest) if before == mem_len else tgt_len, mem_len)


@torch.no_grad()
def attention_received(layer: Layer, h: Tensor, context: Context) -> Tensor:
    """[B, K]: the attention that each of a layer's keys gets, from all heads and queries."""
    return probabilities(*layer.operands(h, context)).float().sum((1, 2))
