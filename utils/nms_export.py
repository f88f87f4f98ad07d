"""`export.py --nms`: checking its flags, and building the step that adds NMS to an exported file."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from models.graph.description import Description
from models.heads.predictions import Thresholds
from models.weights.export_limits import require_boxes_of_whole_images
from models.weights.onnx_nms import add_nms, decoding_graphs
from utils.inference.class_filter import ClassFilter, ClassThresholds


def prepare_nms(
    description: Description,
    tasks: list[str],
    conf_thres: float = Thresholds.score,
    iou_thres: float = Thresholds.iou,
    max_detections: int = Thresholds.detections,
    classes: Sequence[str] | None = None,
    thresholds: ClassThresholds | None = None,
    batch: bool = False,
) -> Callable[[Path, Path], None]:
    """Check the flags, and return a function that takes the paths of a plain export and of the file to write."""
    require_boxes_of_whole_images(description, tasks, "--nms")
    limits = Thresholds(conf_thres, iou_thres, max_detections)
    detection_tasks = [task for task in tasks if task in description.detection_classes]
    class_filter = ClassFilter(description.detection_classes, detection_tasks, classes, thresholds)
    floors = {task: class_filter.floors(task, conf_thres) for task in detection_tasks}
    graphs = decoding_graphs(description, tasks, limits, floors)
    lowest = Thresholds(class_filter.lowest(conf_thres) if detection_tasks else conf_thres, iou_thres, max_detections)
    return partial(add_nms, graphs=graphs, thresholds=lowest, batch=batch)
