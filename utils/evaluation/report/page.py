"""From studies to the page's tables, and the page itself."""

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
    """Each row is a name and its cells."""

    columns: list[str]
    rows: list[tuple[str, list[str]]]


def write_report(studies: Sequence[TaskEvaluation], title: str, about: str, path: Path) -> None:
    sections, cases, suspects = [], [], []
    for study in studies:
        section: dict[str, Any] = {"study": study, "classes": _listed_classes(study, MAX_CLASSES // len(studies))}
        if not study.task.is_detection:
            cases += class_cases(study) if study.task.labels == Labels.CLASS else []
            columns = study.scores.by_class
        else:
            mistakes = BoxMistakes(study)
            abroad, columns = list(mistakes.abroad()), _box_columns(study)
            cases += mistakes.cases + [case for case in abroad if case.errors]
            suspects += mistakes.suspects()
            section |= _describe_errors(mistakes, abroad, section["classes"])
        sections.append(section | {"table": _table(study, columns, section["classes"], study.scores.overall)})
    worst, likely = worst_cards(cases), suspect_cards(suspects)
    filed = sorted({(card.case.task, label) for card in worst + likely for label, _ in card.case.kinds})
    galleries = {"cards": worst, "wrong": len(cases), "suspects": likely, "suspected": len(suspects)}
    _render("report.html", path, title=title, about=about, sections=sections, filed=filed, **galleries)


def write_comparison(rows: Sequence[Difference], folders: Mapping[str, str], about: str, path: Path) -> None:
    """`folders` hold each model's own report."""
    content = {"rows": comparison_cells(rows), "folders": folders, "draws": DRAWS}
    _render("comparison.html", path, title="Models side by side", about=about, **content)


def _box_columns(study: TaskEvaluation) -> dict[str, np.ndarray]:
    ranking, scores, points = study.ranking, study.scores, study.points
    columns = {"AP": scores.by_class["AP"], "AP50": scores.by_class["AP50"]}
    columns["AP75"] = precision_by_class(ranking.found.classes, ranking.outcomes[:, 5:6], scores.counts)[:, 0]
    by_size = precision_by_size(list(map(box_overlaps, study.truths, study.found)), study.most, len(scores.names))
    columns |= {f"AP {size}": own for size, own in by_size.items()}
    columns |= {"threshold": points.thresholds, "precision": points.precision, "recall": points.recall, "F1": points.f1}
    return columns | scores.by_class


def _describe_errors(mistakes: BoxMistakes, abroad: list[Case], classes: list[int]) -> dict[str, Any]:
    study = mistakes.study
    costs = error_costs(study.ranking, mistakes.errors, len(study.task.names))
    return {
        "causes": [
            (cause, int(count), mean(own)) for cause, count, own in zip(Cause, mistakes.counts(), costs, strict=True)
        ],
        "costs": _table(study, {cause.words: costs[cause] for cause in Cause}, classes, {}),
        "abroad": len(abroad),
        "fired": sum(bool(case.found) for case in abroad),
        "on_objects": sum(len(case.errors) for case in abroad),
    }


def _listed_classes(study: TaskEvaluation, most: int) -> list[int]:
    counts = study.scores.counts
    return sorted(label for label in np.argsort(-counts, kind="stable")[:most].tolist() if counts[label])


def _table(
    study: TaskEvaluation, columns: Mapping[str, np.ndarray], classes: list[int], overall: Mapping[str, float]
) -> Table:
    """The first row has the means over classes, and the head's own scores."""
    counts, own = study.scores.counts, [name for name in overall if name not in columns]
    means = ["" if name == "threshold" else _cell(overall.get(name, mean(values))) for name, values in columns.items()]
    rows = [("all", [str(counts.sum()), *means, *(f"{overall[name]:.4g}" for name in own)])]
    for label in classes if columns else ():
        cells = [_cell(values[label], ".3g" if name == "threshold" else ".1f") for name, values in columns.items()]
        rows.append((study.task.names[label], [str(counts[label]), *cells, *[""] * len(own)]))
    return Table(["labels", *columns, *own], rows)


def _cell(value: float, form: str = ".1f") -> str:
    return "-" if math.isnan(value) else f"{value:z{form}}"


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
