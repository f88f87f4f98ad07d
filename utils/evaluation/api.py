"""`multiyolo.validate` and `multiyolo.compare`, which val.py calls."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.files import write_text
from utils.console import shown_log
from utils.datasets.arguments import DataArgument, as_arguments
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data
from utils.datasets.summary import summarise
from utils.evaluation.class_matching import score_detector
from utils.evaluation.comparison import COLUMNS, Difference, compare_evaluations, format_comparison
from utils.evaluation.contact_sheets import draw_predictions
from utils.evaluation.plots import plot_scores, score_plot_names
from utils.evaluation.report.page import SUSPECTS_FILE, write_comparison, write_report
from utils.evaluation.score_files import coco_results_name, write_coco_results, write_scores
from utils.evaluation.task_evaluation import TaskEvaluation, thresholds_by_head
from utils.evaluation.validation import VALIDATION, format_scores, warn_of_crowds
from utils.folders import make_output_folder
from utils.inference.class_filter import format_thresholds
from utils.inference.detector import Detector
from utils.metrics.scores import Scores
from utils.short_paths import short_paths
from utils.tables import format_csv

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("multiyolo")


@shown_log()
def validate(
    weights: "str | Path | nn.Module",
    data: DataArgument,
    *,
    split: str = "val",
    out: str | Path | None = None,
    save: bool = False,
    save_json: bool = False,
    conf_thres: float = VALIDATION.score,
    iou_thres: float = VALIDATION.iou,
    **options: Any,
) -> dict[str, Scores]:
    """Score a model on each dataset's validation split. Returns the scores by task.

    Args:
        weights: what `Detector` takes.
        data: a dataset or a yaml of tasks, a list of those, or a map from each task to its dataset.
        split: `val`, `test` or `train`.
        out, save, save_json: any of them writes val.py's files, to `out` or to a new folder in runs/.
        options: val.py's other flags, which are `Detector`'s keywords.
    """
    if isinstance(weights, list | tuple):
        raise UserError("`validate` scores one model. `compare` takes several.")
    detector = _open(weights, conf_thres=conf_thres, iou_thres=iou_thres, **options)
    dataset = _read(data, detector, split, [detector])
    files = _file_names([task.name for task in dataset.tasks])
    folder = make_output_folder(Path(out) if out else None, "val", files) if out or save or save_json else None
    evaluations = _evaluate(detector, dataset)
    if folder:
        _write(evaluations, folder, _shared_names([_name(weights)])[0], _conditions(detector, split), save_json)
        log.info("\nResults are in %s. Open report.html to see what goes wrong.", folder)
    return {evaluation.task.name: evaluation.scores for evaluation in evaluations}


@shown_log()
def compare(
    models: "Sequence[str | Path | nn.Module]",
    data: DataArgument,
    *,
    split: str = "val",
    out: str | Path | None = None,
    save: bool = False,
    save_json: bool = False,
    **options: Any,
) -> list[Difference]:
    """Score several models on the same images. Returns a row for each task, metric and model.

    The keywords are those of `validate`. Each model's own files go to `model-N` in the folder.
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise UserError("`compare` takes a list of two models or more.")
    given = list(map(_name, models))
    names = _numbered(given)
    titles = dict(zip(names, _numbered(_shared_names(given)), strict=True))
    folders = {title: f"model-{number}" for number, title in enumerate(titles.values(), start=1)}
    # All are opened first, so that a mistyped name does not cost the others' scoring.
    detectors = [_open(model, **options) for model in models]
    datasets = [_read(data, detector, split, detectors) for detector in detectors]
    if len({tuple((task.name, *task.names) for task in dataset.tasks) for dataset in datasets}) > 1:
        raise UserError("These models tell the datasets' classes apart differently, so they cannot be compared.")
    files = ["comparison.csv", "report.html", *folders.values()]
    folder = make_output_folder(Path(out) if out else None, "val", files) if out or save or save_json else None

    evaluations = {}
    for name, detector, dataset in zip(names, detectors, datasets, strict=True):
        log.info("Model %s\n", name)
        evaluations[name] = _evaluate(detector, dataset)
        log.info("")
        if folder:
            title = titles[name]
            _write(evaluations[name], folder / folders[title], title, _conditions(detector, split), save_json)
    rows = compare_evaluations(evaluations)
    log.info(format_comparison(rows))
    if folder:
        shared = [row._replace(model=titles[row.model]) for row in rows]
        cells = [[*row[:3], *("" if math.isnan(x) else round(x, 4) for x in row[3:]), row.verdict] for row in shared]
        write_text(folder / "comparison.csv", format_csv([COLUMNS, *cells]))
        write_comparison(shared, folders, f"On the {split} split.", folder / "report.html")
        log.info("\nResults are in %s", folder)
    return rows


def _open(
    weights: "str | Path | nn.Module",
    conf_thres: float = VALIDATION.score,
    iou_thres: float = VALIDATION.iou,
    **options: Any,
) -> Detector:
    if unused := options.keys() & {"classes", "thresholds", "frame_stride", "track"}:
        raise UserError(f"`{min(unused)}` is for `Detector`. Scores are over every class and threshold.")
    return Detector(weights, conf_thres=conf_thres, iou_thres=iou_thres, **options)


def _read(data: DataArgument, detector: Detector, split: str, compared: Sequence[Detector]) -> Data:
    """Read the datasets for one model, without the images that any of the `compared` ones was trained on."""
    records = [other.backend.description.trained_on for other in compared]
    datasets = Datasets.for_model(
        as_arguments(data),
        detector.backend.description,
        training=False,
        split=split,
        for_scores=True,
        trained_on=frozenset().union(*records),
        scores_whole=all(records),
    )
    dataset = datasets.checked()
    if detector is compared[0]:
        log.info(summarise(datasets))
        warn_of_crowds(dataset, detector.thresholds)
    return dataset


def _evaluate(detector: Detector, data: Data) -> list[TaskEvaluation]:
    scores, predictions, sources = score_detector(detector, data, detector.thresholds)
    log.info(format_scores(scores))
    description, thresholds = detector.backend.description, detector.thresholds
    evaluations = [
        TaskEvaluation(data, index, predictions, scores[task.name], sources[task.name], description, thresholds)
        for index, task in enumerate(data.tasks)
    ]
    for evaluation in evaluations:
        evaluation.scores = evaluation.scores_at_best()
    return evaluations


def _write(evaluations: list[TaskEvaluation], folder: Path, name: str, about: str, save_json: bool) -> None:
    scores = {evaluation.task.name: evaluation.scores for evaluation in evaluations}
    data, predictions = evaluations[0].data, evaluations[0].all_predictions
    write_scores(scores, folder / "metrics.csv")
    write_text(folder / "thresholds.yaml", format_thresholds(thresholds_by_head(evaluations)))
    plot_scores(scores, folder)
    draw_predictions(data, predictions, folder / "predictions.jpg")
    if save_json:
        write_coco_results(data, predictions, folder)
    write_report(evaluations, name, about, folder / "report.html")


def _file_names(tasks: Sequence[str]) -> list[str]:
    files = ["metrics.csv", "predictions.jpg", "thresholds.yaml", "report.html", SUSPECTS_FILE]
    return [*files, *score_plot_names(tasks), *map(coco_results_name, tasks)]


def _name(weights: object) -> str:
    return str(weights) if isinstance(weights, str | os.PathLike) else "a model in memory"


def _shared_names(names: list[str]) -> list[str]:
    """Name models for the files that are written, which must not tell where they lie."""
    short = short_paths(names, [Path.cwd()])
    return [short[name] for name in names]


def _numbered(names: list[str]) -> list[str]:
    return [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, start=1)]


def _conditions(detector: Detector, split: str) -> str:
    preprocessing, thresholds = detector.preprocessing, detector.thresholds
    tiles = "".join(f", {task} in tiles of {tiling.tile} pixels" for task, tiling in preprocessing.tilings.items())
    return (
        f"On the {split} split, at an input of {preprocessing.size[0]} x {preprocessing.size[1]}{tiles}. "
        f"Detections above {thresholds.score:g}, after NMS at {thresholds.iou:g}."
    )
