"""Charts of a run and of its scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from models.files import atomic_write
from utils.cli import safe_filename
from utils.evaluation.metrics import Scores
from utils.fonts import legible

COLOURS = 10  # In matplotlib's cycle. Dashes tell the second round from the first.
MAX_LEGEND = 2 * COLOURS
MAX_MATRIX = 100


def plot_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """A panel for each metric, with a line for each task."""
    columns = [column for column in dict.fromkeys(column for row in history for column in row) if "/" in column]
    metrics = list(dict.fromkeys(column.rpartition("/")[2] for column in columns))
    figure = Figure((4.5 * len(metrics), 3.6), layout="constrained")
    for metric, axes in zip(metrics, figure.subplots(1, len(metrics), squeeze=False)[0], strict=True):
        own = [column for column in columns if column.endswith(f"/{metric}")]
        for column in own:
            axes.plot(*zip(*((row["epoch"], row[column]) for row in history if column in row), strict=True), marker=".")
        axes.set(title=metric, xlabel="epoch")
        add_legend(axes, [column.rpartition("/")[0] for column in own])
    save(figure, path)


def score_plot_names(tasks: Sequence[str]) -> list[str]:
    return [f"{kind}_{safe_filename(task)}.png" for task in tasks for kind in ("confusion", "precision_recall")]


def plot_scores(scores: Mapping[str, Scores], folder: Path) -> None:
    for task, result in scores.items():
        confusion, precision_recall = score_plot_names([task])
        _plot_confusion(result, folder / confusion)
        if result.precision is not None:
            figure = Figure((6.5, 4.5), layout="constrained")
            axes, present = figure.subplots(), np.flatnonzero(result.counts)
            for index in present:
                axes.plot(np.linspace(0, 100, 101), result.precision[index])
            axes.set(xlabel="recall", ylabel="precision", title=f"AP50 {result.overall['AP50']:.1f}", ylim=(0, 101))
            add_legend(axes, [result.names[index] for index in present])
            save(figure, folder / precision_recall)


def add_legend(axes: Axes, names: Sequence[str]) -> None:
    for line in axes.lines[COLOURS:]:
        line.set_linestyle("dashed")
    if 0 < len(names) <= MAX_LEGEND:
        show_names(axes.legend(axes.lines, ["name"] * len(names), fontsize="small").get_texts(), names)


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    axis.set_ticks(range(len(names)), [legible(name, f"#{index}").text for index, name in enumerate(names)])
    show_names(axis.get_ticklabels(), names)


def show_names(texts: Sequence[Text], names: Sequence[str]) -> None:
    """As plain text, never as mathematics, in a font that has the characters."""
    for index, (text, name) in enumerate(zip(texts, names, strict=True)):
        label = legible(name, f"#{index}")
        text.set(text=label.text, parse_math=False)
        if label.font:
            text.set_fontproperties(FontProperties(fname=label.font, size=text.get_fontsize()))


def save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _plot_confusion(scores: Scores, path: Path) -> None:
    names = [*scores.names, "(nothing)"][: len(scores.confusion)]
    shown = np.sort(np.argsort(-scores.confusion.sum(axis=1), kind="stable")[:MAX_MATRIX])
    counts, side = scores.confusion[np.ix_(shown, shown)], 3.5 + math.sqrt(len(shown)) * 0.9
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts) if len(shown) <= 25 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size="x-small")
    axes.set(xlabel="predicted", ylabel="labelled")
    axes.tick_params(labelsize="small" if len(shown) <= 40 else "xx-small")
    axes.tick_params(axis="x", rotation=90)
    for axis in (axes.xaxis, axes.yaxis):
        name_ticks(axis, [names[index] for index in shown])
    save(figure, path)
