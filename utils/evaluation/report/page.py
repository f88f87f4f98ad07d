"""Writing the report's pages, and its list of likely labelling mistakes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.files import atomic_write, write_text
from models.heads.predictions import Thresholds
from models.heads.targets import Labels
from utils.evaluation.comparison import DRAWS, Difference, comparison_cells
from utils.evaluation.error_analysis import Cause, error_costs
from utils.evaluation.report.drawn import worst_drawn
from utils.evaluation.report.filters import ANY, exact_filters
from utils.evaluation.report.gallery import Gallery, suspect_gallery, worst_gallery
from utils.evaluation.report.mistakes import SUSPECT_SCORE, BoxMistakes, Case, class_cases
from utils.evaluation.report.tables import cell, class_table, confusion_table, score_table
from utils.evaluation.task_evaluation import TaskEvaluation, thresholds_by_head
from utils.metrics.scores import mean
from utils.tables import format_csv

SUSPECTS_FILE = "likely_mistakes.csv"
# Past this many over all tasks, the classes with the fewest labels are left to metrics.csv.
MAX_CLASSES = 3000


def write_report(evaluations: Sequence[TaskEvaluation], title: str, about: str, path: Path) -> None:
    """Write the page of one model's scores and errors, and SUSPECTS_FILE beside it."""
    sections: list[dict[str, Any]] = []
    cases: list[Case] = []
    suspects: list[Case] = []
    written = thresholds_by_head(evaluations)
    for evaluation in evaluations:
        classes = _listed_classes(evaluation, MAX_CLASSES // len(evaluations))
        section = {"evaluation": evaluation, "classes": classes, "table": score_table(evaluation, classes)}
        if evaluation.task.is_detection:
            mistakes = BoxMistakes(evaluation)
            other_images = list(mistakes.on_other_tasks_images())
            cases += [*mistakes.cases(), *(case for case in other_images if case.errors)]
            suspects += mistakes.suspects()
            section |= _describe_errors(mistakes, other_images, classes)
            section["overruled"] = _overruled_thresholds(evaluation, written)
        elif evaluation.task.labels == Labels.CLASS:
            cases += class_cases(evaluation)
        section["drawn"] = list(worst_drawn(evaluation))
        section["confusions"] = {name: confusion_table(part) for name, part in evaluation.scores.parts.items()}
        sections.append(section)
    worst, likely = worst_gallery(cases), suspect_gallery(suspects)
    tasks = [evaluation.task for evaluation in evaluations]
    _write_suspects(likely.cases, [task.name for task in tasks], path.with_name(SUSPECTS_FILE))
    galleries = {"worst": worst, "suspects": likely, "filter_classes": _filter_classes([worst, likely])}
    _render("report.html", path, title=title, about=about, sections=sections, tasks=tasks, **galleries)


def write_comparison(rows: Sequence[Difference], folders: Mapping[str, str], about: str, path: Path) -> None:
    """Write the page that compares models. `folders` says, by model, where its own report is."""
    content = {"rows": comparison_cells(rows), "folders": folders, "draws": DRAWS}
    _render("comparison.html", path, title="Models side by side", about=about, **content)


def _write_suspects(suspects: Iterable[Case], tasks: Sequence[str], path: Path) -> None:
    rows: list[Sequence[object]] = [("task", "image", "class", "score", "x1", "y1", "x2", "y2")]
    for case in suspects:
        (mark,) = case.predictions
        corners = (round(edge, 1) for edge in mark.box)
        rows.append((tasks[case.task], case.name, mark.name, round(mark.score or 0, 4), *corners))
    write_text(path, format_csv(rows))


def _describe_errors(mistakes: BoxMistakes, other_images: list[Case], classes: list[int]) -> dict[str, Any]:
    evaluation = mistakes.evaluation
    costs = error_costs(evaluation.ranking, mistakes.errors, len(evaluation.task.names))
    return {
        "causes": list(zip(Cause, mistakes.counts().tolist(), map(mean, costs), strict=True)),
        "costs": class_table(evaluation, {cause.words: costs[cause] for cause in Cause}, classes, {}),
        "other_images": len(other_images),
        "fired": sum(bool(case.predictions) for case in other_images),
        "on_objects": sum(len(case.errors) for case in other_images),
    }


def _overruled_thresholds(evaluation: TaskEvaluation, written: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return the `written` thresholds of this task's classes that another dataset decided, by class name."""
    return {
        name: written[head][name]
        for head, name, label in evaluation.head_classes()
        if name in written.get(head, {}) and written[head][name] != evaluation.operating_points.thresholds[label]
    }


def _listed_classes(evaluation: TaskEvaluation, limit: int) -> list[int]:
    counts = evaluation.scores.counts
    return sorted(label for label in np.argsort(-counts, kind="stable")[:limit].tolist() if counts[label])


def _filter_classes(galleries: Iterable[Gallery]) -> set[tuple[int, int]]:
    """Return the (task, class) pairs that the page can be filtered by: the MAX_CLASSES with the most errors."""
    totals = sorted(
        (pair for gallery in galleries for pair in gallery.totals.items()), key=lambda pair: -pair[1].errors
    )
    classes = dict.fromkeys((key.task, key.label) for key, _ in totals if key.label != ANY)
    return set(list(classes)[:MAX_CLASSES])


def _render(template: str, path: Path, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(DEFAULT_SCORE=Thresholds.score, Cause=Cause, cell=cell, exact_filters=exact_filters)
    environment.globals.update(DEFAULT_TASK=DEFAULT_TASK, SUSPECT_SCORE=SUSPECT_SCORE, SUSPECTS_FILE=SUSPECTS_FILE)
    page = environment.get_template(template).render(**content)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
