"""Building the report's tables from evaluations, and rendering its pages."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from models.files import atomic_write
from models.heads.targets import Labels
from utils.evaluation.comparison import DRAWS, Difference, comparison_cells
from utils.evaluation.error_analysis import NO_ERROR, Cause, error_costs
from utils.evaluation.report.gallery import suspect_cards, worst_cards
from utils.evaluation.report.mistakes import SUSPECT_SCORE, BoxMistakes, Case, class_cases
from utils.evaluation.task_evaluation import TaskEvaluation
from utils.metrics.average_precision import box_overlaps, precision_by_class, precision_by_size
from utils.metrics.scores import mean

# Past this many over all tasks, the classes with the fewest labels are left to metrics.csv.
MAX_CLASSES = 3000


class Table(NamedTuple):
    """A table of the report. Each row is a name and its cells."""

    columns: list[str]
    rows: list[tuple[str, list[str]]]


def write_report(evaluations: Sequence[TaskEvaluation], title: str, about: str, path: Path) -> None:
    sections, cases, suspects = [], [], []
    for evaluation in evaluations:
        classes = _listed_classes(evaluation, MAX_CLASSES // len(evaluations))
        section: dict[str, Any] = {"evaluation": evaluation, "classes": classes}
        if evaluation.task.is_detection:
            mistakes = BoxMistakes(evaluation)
            other_images = list(mistakes.on_other_tasks_images())
            cases += mistakes.cases + [case for case in other_images if case.errors]
            suspects += mistakes.suspects()
            section |= _describe_errors(mistakes, other_images, classes)
        elif evaluation.task.labels == Labels.CLASS:
            cases += class_cases(evaluation)
        columns = _box_columns(evaluation) if evaluation.task.is_detection else evaluation.scores.by_class
        sections.append(section | {"table": _table(evaluation, columns, classes, evaluation.scores.overall)})
    worst, likely = worst_cards(cases), suspect_cards(suspects)
    filed = sorted({(card.case.task, label) for card in worst + likely for label, _ in card.case.kinds})
    galleries = {"cards": worst, "wrong": len(cases), "suspects": likely, "suspected": len(suspects)}
    _render("report.html", path, title=title, about=about, sections=sections, filed=filed, **galleries)


def write_comparison(rows: Sequence[Difference], folders: Mapping[str, str], about: str, path: Path) -> None:
    """Write the page that compares models. `folders` says, by model, where its own report is."""
    content = {"rows": comparison_cells(rows), "folders": folders, "draws": DRAWS}
    _render("comparison.html", path, title="Models side by side", about=about, **content)


def _box_columns(evaluation: TaskEvaluation) -> dict[str, np.ndarray]:
    ranking, scores, points = evaluation.ranking, evaluation.scores, evaluation.operating_points
    columns = {"AP": scores.by_class["AP"], "AP50": scores.by_class["AP50"]}
    columns["AP75"] = precision_by_class(ranking.detections.classes, ranking.outcomes[:, 5:6], scores.counts)[:, 0]
    overlaps = list(map(box_overlaps, evaluation.labels, evaluation.predictions))
    by_size = precision_by_size(overlaps, evaluation.limit, len(scores.names))
    columns |= {f"AP {size}": values for size, values in by_size.items()}
    columns |= {"threshold": points.thresholds, "precision": points.precision, "recall": points.recall, "F1": points.f1}
    return columns | scores.by_class


def _describe_errors(mistakes: BoxMistakes, other_images: list[Case], classes: list[int]) -> dict[str, Any]:
    evaluation = mistakes.evaluation
    costs = error_costs(evaluation.ranking, mistakes.errors, len(evaluation.task.names))
    return {
        "causes": list(zip(Cause, mistakes.counts().tolist(), map(mean, costs), strict=True)),
        "costs": _table(evaluation, {cause.words: costs[cause] for cause in Cause}, classes, {}),
        "other_images": len(other_images),
        "fired": sum(bool(case.predictions) for case in other_images),
        "on_objects": sum(len(case.errors) for case in other_images),
    }


def _listed_classes(evaluation: TaskEvaluation, limit: int) -> list[int]:
    counts = evaluation.scores.counts
    return sorted(label for label in np.argsort(-counts, kind="stable")[:limit].tolist() if counts[label])


def _table(
    evaluation: TaskEvaluation, columns: Mapping[str, np.ndarray], classes: list[int], overall: Mapping[str, float]
) -> Table:
    """Build a table with a row for each class, below one with their means and the head's own scores."""
    counts, overall_only = evaluation.scores.counts, [name for name in overall if name not in columns]
    means = ["" if name == "threshold" else _cell(overall.get(name, mean(values))) for name, values in columns.items()]
    rows = [("all", [str(counts.sum()), *means, *(f"{overall[name]:.4g}" for name in overall_only)])]
    for label in classes if columns else ():
        cells = [_cell(values[label], ".3g" if name == "threshold" else ".1f") for name, values in columns.items()]
        rows.append((evaluation.task.names[label], [str(counts[label]), *cells, *[""] * len(overall_only)]))
    return Table(["labels", *columns, *overall_only], rows)


def _cell(value: float, spec: str = ".1f") -> str:
    return "-" if math.isnan(value) else f"{value:z{spec}}"


def _tally(case: Case) -> list[tuple[Cause, int]]:
    return sorted(Counter(Cause(mark.cause) for mark in case.errors).items())


def _render(template: str, path: Path, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"Cause": Cause, "NO_ERROR": NO_ERROR, "SUSPECT_SCORE": SUSPECT_SCORE, "tally": _tally, "cell": _cell}
    page = environment.get_template(template).render(basename=os.path.basename, **helpers, **content)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
