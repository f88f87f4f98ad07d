"""`multiyolo.validate`, which val.py calls."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.console import shown_log
from utils.datasets.arguments import DataArgument, as_arguments
from utils.datasets.catalogue import Catalogue
from utils.datasets.summary import summarise
from utils.evaluation.class_matching import score_detector
from utils.evaluation.contact_sheets import draw_predictions
from utils.evaluation.metrics import Scores
from utils.evaluation.plots import plot_scores, score_plot_names
from utils.evaluation.score_files import coco_results_name, write_coco_results, write_scores
from utils.evaluation.validation import VALIDATION, format_scores, warn_of_crowds
from utils.folders import make_output_folder
from utils.inference.detector import Detector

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
    detector = Detector(weights, conf_thres=conf_thres, iou_thres=iou_thres, **options)
    catalogue = Catalogue.for_model(as_arguments(data), detector.backend.description, training=False, split=split)
    found = catalogue.checked()
    log.info(summarise(catalogue))
    warn_of_crowds(found, detector.thresholds)
    tasks = [task.name for task in found.tasks]
    folder = make_output_folder(Path(out) if out else None, "val", _files(tasks)) if out or save or save_json else None

    scores, answers = score_detector(detector, found, detector.thresholds)
    log.info(format_scores(scores))
    if folder:
        write_scores(scores, folder / "metrics.csv")
        plot_scores(scores, folder)
        draw_predictions(found, answers, folder / "predictions.jpg")
        if save_json:
            write_coco_results(found, answers, folder)
        log.info("\nResults are in %s", folder)
    return scores


def _files(tasks: Sequence[str]) -> list[str]:
    return ["metrics.csv", "predictions.jpg", *score_plot_names(tasks), *map(coco_results_name, tasks)]
