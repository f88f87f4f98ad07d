"""The report's tables of scores by class."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from utils.evaluation.task_evaluation import TaskEvaluation
from utils.metrics.average_precision import box_overlaps, precision_by_class, precision_by_size
from utils.metrics.scores import Scores, mean

MAX_VALUES = 30


class Table(NamedTuple):
    """A table's column names, its cells for all classes together, and by class the cells of each."""

    columns: list[str]
    overall: list[str]
    rows: dict[int, list[str]]


def score_table(evaluation: TaskEvaluation, classes: list[int]) -> Table:
    """Build the table of a task's scores, with a row for each of these classes."""
    columns = _box_columns(evaluation) if evaluation.task.is_detection else evaluation.scores.by_class
    return class_table(evaluation, columns, classes, evaluation.scores.overall)


def class_table(
    evaluation: TaskEvaluation, columns: Mapping[str, np.ndarray], classes: list[int], overall: Mapping[str, float]
) -> Table:
    """Build a table from (classes,) columns. Its row for all classes has the `overall` scores, or else the means."""
    counts, overall_only = evaluation.scores.counts, [name for name in overall if name not in columns]
    means = ["" if name == "threshold" else cell(overall.get(name, mean(values))) for name, values in columns.items()]
    rows = {}
    for label in classes if columns else ():
        # A threshold keeps every digit that thresholds.yaml has.
        cells = [cell(float(values[label]), "" if name == "threshold" else ".1f") for name, values in columns.items()]
        rows[label] = [str(counts[label]), *cells, *[""] * len(overall_only)]
    first_row = [str(counts.sum()), *means, *(f"{overall[name]:.4g}" for name in overall_only)]
    return Table(["labels", *columns, *overall_only], first_row, rows)


def confusion_table(scores: Scores) -> tuple[Scores, list[int]]:
    """Return an attribute's scores, and the values that its confusion table shows: the MAX_VALUES commonest."""
    totals = scores.confusion.sum(0) + scores.confusion.sum(1)
    return scores, sorted(np.argsort(-totals, kind="stable")[:MAX_VALUES].tolist())


def cell(value: float, spec: str = ".1f") -> str:
    """Format a number for a table, with a dash for NaN."""
    return "-" if math.isnan(value) else f"{value:z{spec}}"


def _box_columns(evaluation: TaskEvaluation) -> dict[str, np.ndarray]:
    ranking, scores, points = evaluation.ranking, evaluation.scores, evaluation.operating_points
    columns = {"AP": scores.by_class["AP"], "AP50": scores.by_class["AP50"]}
    columns["AP75"] = precision_by_class(ranking.detections.classes, ranking.outcomes[:, 5:6], scores.counts)[:, 0]
    overlaps = list(map(box_overlaps, evaluation.labels, evaluation.predictions))
    by_size = precision_by_size(overlaps, evaluation.limit, len(scores.names))
    columns |= {f"AP {size}": values for size, values in by_size.items()}
    columns |= {"threshold": points.thresholds, "precision": points.precision, "recall": points.recall, "F1": points.f1}
    return columns | scores.by_class
