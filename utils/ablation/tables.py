"""An ablation's table in Markdown and CSV, and its plot of accuracy against time."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from models.charts import save, show_names
from models.files import write_text
from utils.ablation.measuring import ArmResult
from utils.ablation.planning import differences
from utils.tables import format_csv

RESULT_FILES = MARKDOWN, TABLE, PLOT = "results.md", "results.csv", "results.png"


def write_results(arms: Sequence[ArmResult], backend: str, folder: Path) -> str:
    """Write the three files, and return the Markdown."""
    text = _markdown(arms, backend)
    write_text(folder / MARKDOWN, text)
    write_text(folder / TABLE, format_csv(_csv_rows(arms)))
    save(_plot(arms, backend), folder / PLOT)
    return text


def _mean_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the sample standard deviation. Either is NaN if there are too few values."""
    mean = float(np.mean(values)) if values else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def _markdown(arms: Sequence[ArmResult], backend: str) -> str:
    def cell(values: Sequence[float]) -> str:
        return " ± ".join(f"{value:.1f}" for value in _mean_and_spread(values) if not math.isnan(value)) or "-"

    columns = list(dict.fromkeys(key for arm in arms for key in arm.main_scores))
    rows = [["Arm", "Seeds", *columns, "Mean", "MFLOPs", "ms a frame", "Time", "Training, minutes"]]
    for arm in arms:
        scores = [cell(arm.scores.get(key, ())) for key in columns]
        time = arm.milliseconds / arms[0].milliseconds
        costs = f"{arm.flops / 1e6:.0f}", f"{arm.milliseconds:.1f}", f"{time:.2f} x", f"{arm.minutes:.1f}"
        rows.append([arm.name, str(len(arm.seeds)), *scores, cell(arm.mean), *costs])
    notes = [
        "Scores are those of the last epoch, as the mean over seeds ± their standard deviation.",
        f"Frames are timed in the {backend} back end. Time is against the first arm.",
    ]
    if any(set(arm.main_scores) != set(columns) for arm in arms):
        notes.append("The arms have different scores, so their means do not average the same columns.")
    differing = [[key, *values] for key, values in differences({arm.name: arm.recipe for arm in arms}).items()]
    parts = [_table(rows), "\n".join(notes)]
    if differing:
        parts += [
            "The arms differ in these settings, and in no others:",
            _table([["", *(arm.name for arm in arms)], *differing]),
        ]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([_escaped(cell) for cell in row] for row in rows)
    return tabulate(body, header, tablefmt="github", disable_numparse=True)


def _escaped(text: str) -> str:
    """Keep a user's text from being read as Markdown or HTML. An underscore within a word is safe as it is."""
    return re.sub(r"[\\`*|<>\[\]~$&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _csv_rows(arms: Sequence[ArmResult]) -> Iterator[Sequence[object]]:
    """Yield a row for each arm, with every score and with the settings that differ."""
    columns = list(dict.fromkeys(key for arm in arms for key in arm.scores))
    differing = differences({arm.name: arm.recipe for arm in arms})
    scores = (name for key in (*columns, "mean") for name in (key, f"{key} std"))
    yield "arm", "seeds", *scores, "MFLOPs", "parameters", "ms a frame", "training minutes", *differing
    for index, arm in enumerate(arms):
        by_seed = [*(arm.scores.get(key, []) for key in columns), arm.mean]
        values = [value for each in by_seed for value in _mean_and_spread(each)]
        values += [arm.flops / 1e6, arm.parameters, arm.milliseconds, arm.minutes]
        numbers = ("" if math.isnan(value) else round(value, 3) for value in values)
        yield arm.name, len(arm.seeds), *numbers, *(by_arm[index] for by_arm in differing.values())


def _plot(arms: Sequence[ArmResult], backend: str) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    points = []
    for arm in arms:
        mean, spread = _mean_and_spread(arm.mean)
        points.append(axes.errorbar(arm.milliseconds, mean, np.nan_to_num(spread), fmt="o", capsize=4).lines[0])
    legend = figure.legend(points, ["name"] * len(arms), loc="outside right upper")
    show_names(legend.get_texts(), [arm.name for arm in arms])
    axes.set(xlabel=f"ms a frame, in {backend}", ylabel="mean score ± standard deviation")
    axes.set_xlim(0, 1.1 * max(arm.milliseconds for arm in arms))
    axes.margins(y=0.25)
    axes.grid(alpha=0.3)
    return figure
