"""Charts of a run and of its scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from models.charts import add_legend, name_ticks, save, show_names
from utils.folders import safe_filename
from utils.metrics.scores import Scores

MAX_MATRIX = 100
PANELS_PER_ROW = 4


def plot_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plot a run by epoch, with a panel for each loss term and score, and a line for each task."""
    columns = [column for column in dict.fromkeys(column for row in history for column in row) if "/" in column]
    metrics = list(dict.fromkeys(column.rpartition("/")[2] for column in columns))
    metrics.sort(key=lambda metric: not metric.endswith("loss"))
    across, down = min(len(metrics), PANELS_PER_ROW), math.ceil(len(metrics) / PANELS_PER_ROW)
    figure = Figure((4.5 * across, 3.6 * down))
    tasks = list(dict.fromkeys(column.rpartition("/")[0] for column in columns))
    for index, metric in enumerate(metrics):
        axes = _add_panel(figure, down, across, index)
        metric_columns = [column for column in columns if column.endswith(f"/{metric}")]
        for column in metric_columns:
            points = zip(*((row["epoch"], row[column]) for row in history if column in row), strict=True)
            axes.plot(*points, marker=".", color=f"C{tasks.index(column.rpartition('/')[0])}")
        axes.set(xlabel="epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        show_names([axes.title], [metric])
        add_legend(axes, [column.rpartition("/")[0] for column in metric_columns])
    save(figure, path)


def score_plot_names(tasks: Sequence[str]) -> list[str]:
    return [f"{kind}_{safe_filename(task)}.png" for task in tasks for kind in ("confusion", "precision_recall")]


def plot_scores(scores: Mapping[str, Scores], folder: Path) -> None:
    """Plot each task's confusion matrix and precision-recall curves, where it has them."""
    for task, result in scores.items():
        confusion, precision_recall = score_plot_names([task])
        if not result.counts.any():
            continue
        if result.confusion.size:
            _plot_confusion(result, folder / confusion)
        if result.precision is not None:
            figure = Figure((6.5, 4.5))
            axes, present = _add_panel(figure, 1, 1, 0), np.flatnonzero(result.counts)
            for index in present:
                axes.plot(np.linspace(0, 100, 101), result.precision[index])
            axes.set(xlabel="recall", ylabel="precision", title=f"AP50 {result.overall['AP50']:.1f}", ylim=(0, 101))
            add_legend(axes, [result.names[index] for index in present])
            save(figure, folder / precision_recall)


def _add_panel(figure: Figure, down: int, across: int, index: int) -> Axes:
    """Add one panel of a grid. Its margins are fixed, since a layout engine would draw the figure twice."""
    row, column = divmod(index, across)
    return figure.add_axes(((column + 0.13) / across, (down - row - 0.86) / down, 0.84 / across, 0.77 / down))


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
