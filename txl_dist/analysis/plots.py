"""Draws the analyses as PNG images."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from txl_dist.analysis.attention import TERMS, Observation, head_map, score_terms
from txl_dist.analysis.recl import LEAST_GAIN

LABELLED_QUERIES = 64  # as many labels as an axis has room for
LABELLED_KEYS = 128
AS_TEXT: Any = {"text.parse_math": False}  # a token or a path may hold dollar signs


def as_png(figure: Figure) -> bytes:
    with warnings.catch_warnings(), io.BytesIO() as image:
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format="png", dpi=110)
        return image.getvalue()


@matplotlib.rc_context(AS_TEXT)
def gain_plot(
    names: Sequence[str], contexts: Sequence[int], gains: Mapping[float, np.ndarray]
) -> bytes:
    figure = Figure((4 * len(gains), 4), layout="constrained")
    for axes, (fraction, rows) in zip(figure.subplots(1, len(gains)), gains.items(), strict=True):
        lines = [axes.plot(contexts[:-1], 100 * row, marker=".")[0] for row in rows]
        axes.axhline(100 * LEAST_GAIN, color="grey", linestyle=":")
        axes.set(
            title=f"r = {fraction}", xlabel="context length", ylabel="gain from one step more (%)"
        )
    threshold = figure.axes[0].lines[-1]
    entries = ([*lines, threshold], [*names, f"{LEAST_GAIN:.0%}"])
    figure.legend(*entries, loc="outside lower center", ncols=min(len(names) + 1, 4))
    return as_png(figure)


@matplotlib.rc_context(AS_TEXT)
def perplexity_plot(
    names: Sequence[str], contexts: Sequence[int], perplexities: np.ndarray
) -> bytes:
    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.legend([axes.plot(contexts, row, marker=".")[0] for row in perplexities], names)
    axes.set(xlabel="context length", ylabel="perplexity")
    return as_png(figure)


def distance_plot(seen: Observation) -> bytes:
    layers, heads, keys = seen.by_distance.shape
    figure = Figure((9, min(2.2 + 0.07 * layers * heads, 12)), layout="constrained")
    axes = figure.subplots()
    floor = 0.01 / keys
    rows = seen.by_distance.reshape(-1, keys).clip(min=floor)
    image = _show(axes, rows, LogNorm(floor, 1))
    axes.set_yticks(np.arange(layers) * heads + (heads - 1) / 2, [str(n) for n in range(layers)])
    for layer in range(1, layers):
        axes.axhline(layer * heads - 0.5, color="white", linewidth=0.8)
    axes.set(
        title="Mean attention (grey: masked)",
        xlabel="distance, in rows",
        ylabel="layer (a row for each head)",
    )
    figure.colorbar(image)
    return as_png(figure)


@matplotlib.rc_context(AS_TEXT)
def head_plot(seen: Observation, layer: int, head: int, labels: list[str]) -> bytes:
    """One head's attention map. `labels` are those of `seen.last_tokens`.

    If they do not all fit, a second panel enlarges the newest tokens.
    """
    weights = head_map(seen.last[layer], head)
    queries, keys = weights.shape
    fits = queries <= LABELLED_QUERIES and keys <= LABELLED_KEYS
    figure = Figure((13, 7 if fits else 12), layout="constrained")
    heights = [1] if fits else [1, 2]
    whole, *others = figure.subplots(len(heights), height_ratios=heights, squeeze=False).flat
    norm = PowerNorm(0.5, 0, np.nanmax(weights))
    for axes in (whole, *others):
        image = _show(axes, weights, norm)
        axes.set(xlabel="key", ylabel="query")
    _name_the_parts(whole, seen, weights)

    labelled = others[0] if others else whole
    shown = [
        label if label.isprintable() else label.encode("unicode_escape").decode()
        for label in labels[-LABELLED_KEYS:]
    ]
    rows = min(queries, LABELLED_QUERIES)
    turn = 90 if max(map(len, shown)) > 2 else 0
    labelled.set_xticks(range(keys - len(shown), keys), shown, rotation=turn, fontsize=7)
    labelled.set_yticks(range(queries - rows, queries), shown[-rows:], fontsize=7)
    if not fits:
        labelled.set_xlim(keys - len(shown) - 0.5, keys - 0.5)
        labelled.set_ylim(queries - 0.5, queries - rows - 0.5)
        labelled.set_title("The newest tokens")
    figure.colorbar(image, ax=[whole, *others])
    figure.suptitle(f"Attention of layer {layer}, head {head} (grey: masked)")
    return as_png(figure)


def terms_plot(seen: Observation, layer: int, head: int) -> bytes:
    # A softmax ignores what a row's scores have in common.
    terms = [
        term - np.nanmean(term, 1, keepdims=True) for term in score_terms(seen.last[layer], head)
    ]
    limit = np.nanpercentile(np.abs(terms), 99.5) or 1
    figure = Figure((12, 7), layout="constrained")
    for axes, title, term in zip(figure.subplots(2, 2).flat, TERMS, terms, strict=True):
        image = _show(axes, term, Normalize(-limit, limit), "RdBu_r")
        _name_the_parts(axes, seen, term)
        axes.set(title=title, xlabel="key", ylabel="query")
    figure.colorbar(image, ax=figure.axes)
    figure.suptitle(f"The score's terms in layer {layer}, head {head}, less each query's mean")
    return as_png(figure)


def _show(axes: Axes, values: np.ndarray, norm: Normalize, colours: str = "viridis") -> AxesImage:
    """Draws a matrix, with its NaNs in grey."""
    greyed = matplotlib.colormaps[colours].with_extremes(bad="lightgrey")
    return axes.imshow(values, greyed, norm, aspect="auto", interpolation="nearest")


def _name_the_parts(axes: Axes, seen: Observation, shown: np.ndarray) -> None:
    """Labels the parts of the key axis, and hides the keys that no query sees."""
    first = int(np.isfinite(shown).any(axis=0).argmax())
    memory = shown.shape[1] - shown.shape[0] - seen.mem_len
    starts = [0, memory - seen.cmem_len, memory, memory + seen.mem_len][-len(seen.shares) :]
    edges = np.maximum([*starts, shown.shape[1]], first) - 0.5
    parts = [
        (name, a, b) for name, a, b in zip(seen.shares, edges, edges[1:], strict=False) if b > a
    ]
    for _, start, _ in parts[1:]:
        axes.axvline(start, color="darkorange", linewidth=1)
    axes.set_xlim(edges[0], edges[-1])
    top = axes.secondary_xaxis("top")
    top.set_xticks([(a + b) / 2 for _, a, b in parts], [name for name, _, _ in parts])
    top.tick_params(length=0)


def scaling_plot(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """From the rows of `txl bench scaling`."""
    figure = Figure((6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    labels = {"replicas": "2 replicas", "exact": "exact steps", "ddp": "DistributedDataParallel"}
    for mode, label in labels.items():
        free, *limited = (row for row in rows if row["mode"] == mode)
        rates = [row["mbit_per_s"] for row in limited]
        shares = [100 * row["efficiency"] for row in limited]
        (line,) = axes.plot(rates, shares, marker="o", label=label)
        if free["planned_ms"]:
            planned = [100 * free["planned_ms"] / row["planned_ms"] for row in limited]
            axes.plot(rates, planned, "x:", color=line.get_color(), label=f"{label}, planned")
    axes.set(xscale="log", ylim=(0, 110), title="Two hosts on a limited link")
    axes.set(xlabel="bandwidth (Mbit/s)", ylabel="speed, as % of that on the free link")
    axes.set_xticks(rates, list(map(str, rates)))
    axes.minorticks_off()
    axes.legend()
    return as_png(figure)
