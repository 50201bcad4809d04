"""The adaptive embedding and softmax: frequent words get wide vectors, rare ones narrow.

`cutoffs` split the vocabulary into clusters. The softmax's head scores cluster 0's words and one
entry for each other cluster; such a tail word's probability is its entry's times its own.

Two rules hold throughout. Every cluster runs on every call, even on no rows, because ZeRO hangs
or aborts when a parameter is idle on one rank. And rows are sorted into clusters wherever the ids
are: given ids in host memory, a GPU never has to report back.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.config import ModelConfig
from txl_dist.model.ops import Linear, send


class Projection(nn.Module):
    """Between a cluster's width and the model's. The softmax uses it backwards."""

    def __init__(self, width: int, d_model: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_model, width))

    def forward(self, x: Tensor, backwards: bool = False) -> Tensor:
        return x @ self.weight if backwards else F.linear(x, self.weight)


class _NoProjection(nn.Module):
    def forward(self, x: Tensor, backwards: bool = False) -> Tensor:
        return x


def _projections(config: ModelConfig) -> nn.ModuleList:
    return nn.ModuleList(
        Projection(width, config.d_model) if config.has_projections else _NoProjection()
        for width in config.cluster_widths
    )


def _by_cluster(
    ids: Tensor, clusters: list[range], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each cluster, which of the flat `ids` are its own, and their numbers within it."""
    for cluster in clusters:
        rows = ((ids >= cluster.start) & (ids < cluster.stop)).nonzero()[:, 0]
        yield send(rows, device), send(ids[rows] - cluster.start, device)


class AdaptiveEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.clusters, self.d_model = config.cluster_ranges, config.d_model
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.empty(len(cluster), width), freeze=False)
            for cluster, width in zip(self.clusters, config.cluster_widths, strict=True)
        )
        self.projections = _projections(config)
        if config.has_projections and config.div_val == 1:  # in effect one table
            for projection in self.projections[1:]:
                projection.weight = self.projections[0].weight

    def forward(self, tokens: Tensor, device: torch.device) -> Tensor:
        """[B, T] to [B, T, d_model]."""
        if len(self.clusters) == 1:
            return self._embed(0, send(tokens, device))
        rows, ids = zip(*_by_cluster(tokens.flatten(), self.clusters, device), strict=True)
        vectors = torch.cat([self._embed(i, own) for i, own in enumerate(ids)])
        in_order = vectors.new_empty(tokens.numel(), self.d_model)
        return in_order.index_copy(0, torch.cat(rows), vectors).unflatten(0, tokens.shape)

    def _embed(self, cluster: int, ids: Tensor) -> Tensor:
        return self.projections[cluster](self.tables[cluster](ids)) * self.d_model**0.5


class AdaptiveSoftmax(nn.Module):
    def __init__(self, config: ModelConfig, embedding: AdaptiveEmbedding) -> None:
        super().__init__()
        self.clusters = config.cluster_ranges
        widths, tails = config.cluster_widths, len(config.cutoffs)
        self.tables = nn.ModuleList(
            Linear(width, len(cluster), bias=True)
            for cluster, width in zip(self.clusters, widths, strict=True)
        )
        self.projections = _projections(config)
        self.tail_entries = Linear(widths[0], tails, bias=True) if tails else None
        for i in range(len(self.clusters)):
            if config.tie_weight:
                self.tables[i].weight = embedding.tables[i].weight
            if config.tie_projs and config.has_projections and i > 0:
                self.projections[i].weight = embedding.projections[i].weight

    def forward(self, h: Tensor, targets: Tensor) -> Tensor:
        """Each target's negative log-likelihood, in fp32: [B, T, d_model] and [B, T] to [B, T]."""
        h, ids = h.flatten(0, -2), targets.flatten()
        head_size, tails = len(self.clusters[0]), self.clusters[1:]
        entries = ids
        for i, tail in enumerate(tails):
            entries = entries.masked_fill(ids >= tail.start, head_size + i)
        nll = F.cross_entropy(self._head(h), send(entries, h.device), reduction="none")
        for i, (rows, own) in enumerate(_by_cluster(ids, tails, h.device), start=1):
            within = F.cross_entropy(self._tail(i, h[rows]), own, reduction="none")
            nll = nll.index_add(0, rows, within)
        return nll.view(targets.shape)

    def log_probabilities(self, h: Tensor) -> Tensor:
        """[..., d_model] to [..., vocab_size], in fp32."""
        head, head_size = self._head(h).log_softmax(-1), len(self.clusters[0])
        tails = [
            head[..., head_size + i - 1, None] + self._tail(i, h).log_softmax(-1)
            for i in range(1, len(self.clusters))
        ]
        return torch.cat([head[..., :head_size], *tails], dim=-1)

    def _head(self, h: Tensor) -> Tensor:
        h = self.projections[0](h, backwards=True)
        logits = self.tables[0](h)
        if self.tail_entries is not None:
            logits = torch.cat([logits, self.tail_entries(h)], dim=-1)
        return logits.float()

    def _tail(self, cluster: int, h: Tensor) -> Tensor:
        return self.tables[cluster](self.projections[cluster](h, backwards=True)).float()
