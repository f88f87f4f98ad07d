"""A diagnosis as files: every measurement, a plot, and the findings."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from models.charts import add_legend, name_ticks, save
from models.files import write_text
from utils.tables import format_csv
from utils.training.diagnosis.findings import findings, mean_cosines
from utils.training.diagnosis.recording import Diagnosis

DIAGNOSIS_FILES = TABLE, PLOT, TEXT = "gradients.csv", "gradients.png", "gradients.txt"
# The plot has the pairs with the lowest mean cosines.
MAX_PLOTTED_PAIRS = 10


def write_diagnosis(diagnosis: Diagnosis, folder: Path) -> None:
    write_text(folder / TABLE, format_csv(_rows(diagnosis)))
    write_text(folder / TEXT, "".join(f"{line}\n" for line in findings(diagnosis)))
    save(_plot(diagnosis), folder / PLOT)


def _rows(diagnosis: Diagnosis) -> Iterator[Sequence[object]]:
    yield "step", "stage", "task", "other_task", "norm", "cosine"
    for step, norms, cosines in zip(diagnosis.steps, diagnosis.norms(), diagnosis.cosines(), strict=True):
        for index, stage in enumerate(diagnosis.stages):
            present = [(at, task) for at, task in enumerate(diagnosis.tasks) if not np.isnan(norms[index, at])]
            for at, task in present:
                yield step, stage, task, "", float(f"{norms[index, at]:.6g}"), ""
            for (at, task), (other_at, other) in combinations(present, 2):
                yield step, stage, task, other, "", float(f"{cosines[index, at, other_at]:.6g}")


def _plot(diagnosis: Diagnosis) -> Figure:
    figure = Figure((14, 4), layout="constrained")
    by_step, by_stage, by_pair = figure.subplots(1, 3)
    by_step.plot(diagnosis.steps, diagnosis.trunk_norms(), marker=".", linewidth=1)
    by_step.set(title="Gradient norm on the trunk", xlabel="step")
    by_stage.plot(np.ma.median(np.ma.masked_invalid(diagnosis.norms()), axis=0), marker="o")
    by_stage.set(title="Median gradient norm, by stage")
    for axes in (by_step, by_stage):
        axes.set_yscale("log")
        add_legend(axes, diagnosis.tasks)

    means = mean_cosines(diagnosis, min_steps=1)
    lowest = list(dict.fromkeys(cosine.pair for cosine in sorted(means)))[:MAX_PLOTTED_PAIRS]
    for index, pair in enumerate(lowest):
        mean, error, stages = np.transpose([cosine[:3] for cosine in means if cosine.pair == pair])
        by_pair.plot(stages, mean, marker="o", color=f"C{index}")
        by_pair.fill_between(stages, mean - error, mean + error, color=f"C{index}", alpha=0.2, linewidth=0)
    add_legend(by_pair, [" and ".join(pair) for pair in lowest])
    by_pair.axhline(0, color="black", linewidth=0.8)
    by_pair.set(title="Mean cosine and its standard error, by stage")
    for axes in (by_stage, by_pair):
        name_ticks(axes.xaxis, diagnosis.stages)
        axes.tick_params(axis="x", rotation=30)
    return figure
