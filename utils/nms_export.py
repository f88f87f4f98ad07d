"""From the flags of `export.py --nms` to the step that finishes the file."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from models.graph.description import Description
from models.heads.predictions import Thresholds
from models.weights.onnx_nms import add_nms, decoding_graphs
from utils.inference.class_filter import ClassFilter, ClassThresholds

log = logging.getLogger("multiyolo")


def prepare_nms(
    description: Description,
    tasks: list[str],
    conf_thres: float = Thresholds.score,
    iou_thres: float = Thresholds.iou,
    max_detections: int = Thresholds.detections,
    classes: Sequence[str] | None = None,
    thresholds: ClassThresholds | None = None,
) -> Callable[[Path, Path], None]:
    """Checks everything before the export starts. The step takes the plain export's path, and the one to write."""
    limits, detected = Thresholds(conf_thres, iou_thres, max_detections), description.detection_classes
    running = [task for task in tasks if task in detected]
    class_filter = ClassFilter(detected, running, classes, thresholds)
    graphs = decoding_graphs(
        description, tasks, limits, {task: class_filter.floors(task, conf_thres) for task in running}
    )
    for task in (task for task in tasks if task in description.branches):
        log.warning(
            "--nms gives boxes, so task %s is written without its %s.", task, " and ".join(description.branches[task])
        )
    if tile := description.preprocessing.tile:
        log.warning("The graph cuts no tiles, so a caller of your own must pass it tiles of %d pixels.", tile)
    lowest = Thresholds(class_filter.lowest(conf_thres) if running else conf_thres, iou_thres, max_detections)
    return partial(add_nms, graphs=graphs, thresholds=lowest)
