"""The adaptive embedding and softmax: frequent words get wide vectors, rare ones narrow.

`cutoffs` split the vocabulary into clusters. The softmax's head scores cluster 0's words and one
entry for each other cluster; such a tail word's probability is its entry's times its own.

Every cluster runs on every call, even on no rows, because ZeRO hangs or aborts when a parameter is
idle on one rank. A GPU never has to report how many targets a tail has: either the ids are in
host memory, or the caller gives each tail a fixed number of rows, and the spare ones are padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from txl_dist.config import ModelConfig
from txl_dist.model.aligned import AlignedLinear, aligned_product, needs_alignment, padded
from txl_dist.model.ops import linear, to_device

LOGITS_AT_ONCE = 1 << 26  # 256 MiB in fp32: about a thousand rows of a 60,000-word head
COMPILED_LOGITS_AT_ONCE = 1 << 28  # compiled, the loss needs no fp32 copies of the logits
PADDING = -100  # the target that cross_entropy ignores


class TransposedLinear(nn.Module):
    """`x @ weight`, so that the softmax can share a projection's weight with the embedding."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_features, out_features))

    def forward(self, x: Tensor) -> Tensor:
        return aligned_product(x, self.weight.T) if needs_alignment(x) else x @ self.weight


def _rows_of(
    cluster: range, ids: Tensor, count: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Which of the flat `ids` are in the cluster, and their numbers within it.

    With a `count`, other rows pad them to that many.
    """
    inside = (ids >= cluster.start) & (ids < cluster.stop)
    if count is None:
        rows = inside.nonzero()[:, 0]
    else:
        torch._assert_async(inside.sum() <= count, "a tail has more targets than tail_rows")
        rows = inside.byte().argsort(descending=True, stable=True)[:count]
    numbers = (ids[rows] - cluster.start).where(inside[rows], PADDING)
    return to_device(rows, device), to_device(numbers, device)


class TokenOrder(nn.Module):
    """Maps a tokenizer's ids to their ranks by frequency, by which the clusters go.

    Without `ranks`, the ids are taken to be in that order already.
    """

    ranks: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ranks", None)
        self._on_host: Tensor | None = None

    def set(self, ranks: Tensor | None, device: torch.device) -> None:
        self.ranks = None if ranks is None else ranks.to(device)
        self._on_host = None if ranks is None else ranks.cpu()

    def rank(self, ids: Tensor) -> Tensor:
        if self.ranks is None:
            return ids
        if ids.is_cpu and not self.ranks.is_cpu:  # a copy, so as not to wait for the device
            self._on_host = self.ranks.cpu() if self._on_host is None else self._on_host
            return self._on_host[ids]
        return self.ranks[ids]


class AdaptiveEmbedding(nn.Module):
    """The input embedding: a table and a projection for each cluster."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.clusters = config.cluster_ranges
        self.scale = 1.0 if config.family else config.d_model**0.5
        self.order = TokenOrder()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.empty(len(cluster), width), freeze=False)
            for cluster, width in zip(self.clusters, config.cluster_widths, strict=True)
        )
        self.projections = nn.ModuleList(
            AlignedLinear(width, config.d_model, bias=False)
            if config.has_projections
            else nn.Identity()
            for width in config.cluster_widths
        )
        if config.has_projections and config.div_val == 1:  # in effect one table
            for projection in self.projections[1:]:
                projection.weight = self.projections[0].weight

    def forward(self, tokens: Tensor, device: torch.device) -> Tensor:
        """[B, T] to [B, T, d_model]."""
        tokens = self.order.rank(to_device(tokens, device))
        if len(self.clusters) == 1:
            return self._embed(0, tokens) * self.scale
        # Every cluster embeds every token, which costs little and keeps all shapes fixed.
        vectors = self._embed(0, tokens.clamp(max=len(self.clusters[0]) - 1))
        for i, tail in enumerate(self.clusters[1:], start=1):
            numbers = (tokens - tail.start).clamp(min=0)
            if i < len(self.clusters) - 1:  # in the last, an id beyond the vocabulary must fail
                numbers = numbers.clamp(max=len(tail) - 1)
            vectors = self._embed(i, numbers).where(tokens[..., None] >= tail.start, vectors)
        return vectors * self.scale

    def _embed(self, cluster: int, ids: Tensor) -> Tensor:
        return self.projections[cluster](self.tables[cluster](ids))


def _joined(logits: Tensor, more: Tensor | None) -> Tensor:
    return (logits if more is None else torch.cat([logits, more], dim=-1)).float()


def cross_entropy(logits: Tensor, more: Tensor | None, targets: Tensor) -> Tensor:
    """Each row's loss in fp32, over `logits` followed by `more`."""
    return F.cross_entropy(_joined(logits, more), targets, reduction="none")


class _Table(nn.Module):
    """A cluster's output embeddings. It returns losses, so that ZeRO 3 gathers it once a pass."""

    def __init__(self, width: int, size: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size, width))
        self.bias = nn.Parameter(torch.empty(size)) if has_bias else None
        self.cross_entropy = cross_entropy  # an attribute, so that it can be compiled

    def forward(
        self, h: Tensor, more: Tensor | None = None, targets: Tensor | None = None
    ) -> Tensor:
        """Its logits in fp32, followed by `more`; or, given `targets`, their losses."""
        if targets is None:
            return _joined(linear(h, self.weight, self.bias), more)
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        size = len(weight)
        if needs_alignment(h):  # a logit of minus infinity changes no loss, and has no gradient
            h, weight = padded(h), padded(weight, rows=True)
            bias = padded(weight.new_zeros(size) if bias is None else bias, value=-torch.inf)
            if more is not None:
                more = padded(more, value=-torch.inf)
                if added := len(bias) - size:  # `more` now begins that much later
                    targets = targets + added * (targets >= size)

        def losses(h: Tensor, more: Tensor | None, targets: Tensor) -> Tensor:
            return self.cross_entropy(linear(h, weight, bias), more, targets)

        is_compiled = self.cross_entropy is not cross_entropy
        at_once = COMPILED_LOGITS_AT_ONCE if is_compiled else LOGITS_AT_ONCE
        rows = max(at_once // len(weight), 1)
        if len(h) <= rows:
            return losses(h, more, targets)
        # Each part's logits are dropped once used, and computed again for the backward pass.
        parts = [slice(start, start + rows) for start in range(0, len(h), rows)]
        # Sliced one by one: backward goes in reverse order of creation, and until a slice of
        # `more` has had its turn, its gradient holds on to that of the part's logits.
        inputs = ((h[at], None if more is None else more[at], targets[at]) for at in parts)
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(losses, *part, **options) for part in inputs])


class AdaptiveSoftmax(nn.Module):
    """The output layer: a head over frequent words and clusters, and a softmax in each tail."""

    def __init__(self, config: ModelConfig, embedding: AdaptiveEmbedding) -> None:
        super().__init__()
        self.clusters = config.cluster_ranges
        self._order = (embedding.order,)  # in a tuple, so that it is saved only once
        widths = config.cluster_widths
        tails = len(config.cutoffs)
        self.tables = nn.ModuleList(
            _Table(width, len(cluster), has_bias=not config.family)
            for cluster, width in zip(self.clusters, widths, strict=True)
        )
        self.projections = nn.ModuleList(
            TransposedLinear(config.d_model, width) if config.has_projections else nn.Identity()
            for width in widths
        )
        self.tail_entries = AlignedLinear(widths[0], tails) if tails else None
        for i in range(len(self.clusters)):
            if config.tie_weight:
                self.tables[i].weight = embedding.tables[i].weight
            if config.tie_projs and config.has_projections and i > 0:
                self.projections[i].weight = embedding.projections[i].weight

    def forward(self, h: Tensor, targets: Tensor, tail_rows: Sequence[int] | None = None) -> Tensor:
        """Each target's negative log-likelihood, in fp32: [B, T, d_model] and [B, T] to [B, T].

        `tail_rows` fixes how many rows each tail computes: at least as many as it has targets.
        """
        h = h.flatten(0, -2)
        ids = self._order[0].rank(targets.flatten())
        head_size = len(self.clusters[0])
        tails = self.clusters[1:]
        entries = ids
        for i, tail in enumerate(tails):
            entries = entries.masked_fill(ids >= tail.start, head_size + i)
        nll = self._cluster(0, h, to_device(entries, h.device))
        for i, tail in enumerate(tails):
            rows, numbers = _rows_of(tail, ids, tail_rows[i] if tail_rows else None, h.device)
            nll = nll.index_add(0, rows, self._cluster(i + 1, h.index_select(0, rows), numbers))
        return nll.view(targets.shape)

    def log_probabilities(self, h: Tensor) -> Tensor:
        """[..., d_model] to [..., vocab_size], in fp32."""
        head = self._cluster(0, h).log_softmax(-1)
        head_size = len(self.clusters[0])
        tails = [
            head[..., head_size + i - 1, None] + self._cluster(i, h).log_softmax(-1)
            for i in range(1, len(self.clusters))
        ]
        by_rank = torch.cat([head[..., :head_size], *tails], dim=-1)
        ranks = self._order[0].ranks
        return by_rank if ranks is None else by_rank.index_select(-1, ranks)

    def _cluster(self, i: int, h: Tensor, targets: Tensor | None = None) -> Tensor:
        h = self.projections[i](h)
        entries = self.tail_entries(h) if i == 0 and self.tail_entries is not None else None
        return self.tables[i](h, entries, targets)
