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
from torch.utils.checkpoint import checkpoint

from txl_dist.config import ModelConfig
from txl_dist.model.ops import Linear, send

LOGITS_AT_ONCE = 1 << 26  # 256 MiB in fp32: about a thousand rows of a 60,000-word head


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


class _Table(Linear):
    """A cluster's output vectors."""

    def forward(  # type: ignore[override]
        self, h: Tensor, more: Tensor | None = None, targets: Tensor | None = None
    ) -> Tensor:
        """Its logits in fp32, followed by `more`; or, given `targets`, their losses."""
        if targets is None:
            logits = super().forward(h)
            return (logits if more is None else torch.cat([logits, more], dim=-1)).float()
        rows = max(LOGITS_AT_ONCE // self.weight.size(0), 1)
        if len(h) <= rows:
            return self._losses(h, more, targets)
        # Each part's logits are dropped once used, and computed again for the backward pass.
        parts = [slice(start, start + rows) for start in range(0, len(h), rows)]
        # Sliced one by one: backward goes in reverse order of creation, and until a slice of
        # `more` has had its turn, its gradient holds on to that of the part's logits.
        inputs = ((h[at], None if more is None else more[at], targets[at]) for at in parts)
        return torch.cat(
            [
                checkpoint(self._losses, *part, use_reentrant=False, preserve_rng_state=False)
                for part in inputs
            ]
        )

    def _losses(self, h: Tensor, more: Tensor | None, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.forward(h, more), targets, reduction="none")


class AdaptiveSoftmax(nn.Module):
    def __init__(self, config: ModelConfig, embedding: AdaptiveEmbedding) -> None:
        super().__init__()
        self.clusters = config.cluster_ranges
        widths, tails = config.cluster_widths, len(config.cutoffs)
        self.tables = nn.ModuleList(
            _Table(width, len(cluster), bias=True)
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
        nll = self._cluster(0, h, send(entries, h.device))
        for i, (rows, own) in enumerate(_by_cluster(ids, tails, h.device), start=1):
            nll = nll.index_add(0, rows, self._cluster(i, h.index_select(0, rows), own))
        return nll.view(targets.shape)

    def log_probabilities(self, h: Tensor) -> Tensor:
        """[..., d_model] to [..., vocab_size], in fp32."""
        head, head_size = self._cluster(0, h).log_softmax(-1), len(self.clusters[0])
        tails = [
            head[..., head_size + i - 1, None] + self._cluster(i, h).log_softmax(-1)
            for i in range(1, len(self.clusters))
        ]
        return torch.cat([head[..., :head_size], *tails], dim=-1)

    def _cluster(self, i: int, h: Tensor, targets: Tensor | None = None) -> Tensor:
        h = self.projections[i](h, backwards=True)
        entries = self.tail_entries(h) if i == 0 and self.tail_entries is not None else None
        return self.tables[i](h, entries, targets)
