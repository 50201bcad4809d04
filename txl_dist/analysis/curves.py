"""Draws loss against position, memory and training, and recall against distance, as PNG images."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, StrMethodFormatter

from txl_dist.analysis.plots import AS_TEXT, as_png
from txl_dist.analysis.recall import Reach

Rows = Sequence[Mapping[str, Any]]
LOSS = "loss (nats per token)"


def _one_plot(**labels: str) -> tuple[Figure, Axes]:
    figure = Figure((7, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.set(**labels)
    axes.grid(alpha=0.25)
    return figure, axes


def _doubling(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())


@matplotlib.rc_context(AS_TEXT)
def position_plot(curves: Mapping[str, Rows]) -> bytes:
    """A step for each range of positions. Positions count from 1 here, for the logarithm."""
    title = "Loss by position in the document"
    figure, axes = _one_plot(title=title, xlabel="tokens into the document", ylabel=LOSS)
    for label, rows in curves.items():
        ends = [
            own for row in rows for own in (row["first_position"] + 1, row["last_position"] + 2)
        ]
        axes.plot(ends, np.repeat([row["loss"] for row in rows], 2), label=label)
    _doubling(axes)
    axes.legend()
    return as_png(figure)


def sweep_plot(key: str, rows: Rows) -> bytes:
    names = {"mem_len": "memory", "cmem_len": "compressed memory", "tgt_len": "segment"}
    length = f"{names.get(key, key)} length"
    figure, axes = _one_plot(title=f"Loss against {length}", xlabel=f"{length} (eval.{key})")
    lengths, losses = zip(*sorted((row[key], row["loss"]) for row in rows), strict=True)
    axes.plot(lengths, losses, marker="o")
    axes.set_xscale("symlog", base=2, linthresh=min(filter(None, lengths), default=1))
    axes.set_xticks(lengths, [f"{own:,}" for own in lengths])
    axes.set(ylabel=LOSS)
    return as_png(figure)


def recall_plot(rows: Rows, reach: Reach, guessing_loss: float) -> bytes:
    figure = Figure((7, 6.4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    distances = [row["distance"] for row in rows]
    top.plot(distances, [100 * row["recalled"] for row in rows], marker="o")
    top.set(title="Recall of a passkey", ylabel="keys recalled (%)", ylim=(-4, 104))
    bottom.plot(distances, [row["key_loss"] for row in rows], marker="o")
    bottom.axhline(guessing_loss, color="grey", linestyle=":", label="guessing")
    bottom.set(xlabel="distance (tokens)", ylabel="loss on the key (nats)")
    left, right = 0.8 * min(distances), 1.25 * max(distances)
    for axes in (top, bottom):
        axes.grid(alpha=0.25)
        if reach.memory:
            label = f"always in memory (up to {reach.memory:,})"
            axes.axvspan(left, max(reach.memory, left), color="green", alpha=0.12, label=label)
        label = f"reach of all layers together ({reach.all_layers:,})"
        label += ", off the plot" * (reach.all_layers > right)
        axes.axvline(reach.all_layers, color="firebrick", linestyle="--", label=label)
    _doubling(bottom)
    bottom.set_xlim(left, right)
    figure.legend(*bottom.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return as_png(figure)


@matplotlib.rc_context(AS_TEXT)
def training_plot(groups: Mapping[str, tuple[np.ndarray, np.ndarray]], xlabel: str) -> bytes:
    """Each group has its validations' places [n], and their losses [runs, n]."""
    title = "Mean over seeds, with their lowest and highest"
    figure, axes = _one_plot(title=title, xlabel=xlabel, ylabel=f"validation {LOSS}")
    lines = []
    for places, losses in groups.values():
        lines += axes.plot(places, losses.mean(0), marker=".")
        color = lines[-1].get_color()
        axes.fill_between(places, losses.min(0), losses.max(0), color=color, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines, list(groups), loc="outside lower center")
    figure.set_figheight(4.2 + 0.22 * len(groups))
    return as_png(figure)
