"""How objects overlap, and NMS. Objects are compared by their polygons if both sides have them, and else by boxes."""

import cv2
import numpy as np

from models.structures.boxes import box_areas, shared_areas
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from models.structures.polygons import polygon_areas, shared_polygon_areas

# Polygons are compared so many pairs at a time, and NMS takes so many of them at a time.
PAIRS_AT_ONCE, NMS_BLOCK = 4096, 128


def object_areas(objects: Instances) -> np.ndarray:
    polygons = objects.polygons
    return box_areas(objects.boxes) if polygons is None else polygon_areas(polygons)


def shared_and_areas(first: Instances, second: Instances) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n, m) areas that n objects share with m others, and the (n, 1) and (m,) areas of those."""
    polygons, others = first.polygons, second.polygons
    if polygons is None or others is None:
        boxes, other_boxes = first.boxes.astype(float), second.boxes.astype(float)
        return shared_areas(boxes, other_boxes), box_areas(boxes)[:, None], box_areas(other_boxes)
    shared = _shared(polygons, others, shared_areas(first.boxes, second.boxes) > 0)
    return shared, polygon_areas(polygons.astype(float))[:, None], polygon_areas(others.astype(float))


def object_iou(first: Instances, second: Instances) -> np.ndarray:
    """Return the (n, m) intersection over union of n objects with m others."""
    shared, areas, other_areas = shared_and_areas(first, second)
    return shared / np.maximum(areas + other_areas - shared, 1e-12)


def cut_to(objects: Instances, window: np.ndarray) -> Instances:
    """Return the objects' boxes and polygons, cut to the (4,) corners of a window."""
    objects = objects.shapes_only()
    cut = objects.replace(boxes=objects.boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)))
    for name in cut.registered():
        cut = FIELDS[name].tighten(
            cut, np.flatnonzero((cut.boxes != objects.boxes).any(1) & (box_areas(cut.boxes) > 0))
        )
    return cut


def nms(objects: Instances, max_iou: float, limit: int) -> np.ndarray:
    """Run NMS within each class on objects that come best first. Returns the first `limit` rows that it keeps."""
    if (polygons := objects.polygons) is not None:
        return _polygon_nms(polygons, objects.boxes, objects.classes, max_iou, limit)
    shifted = objects.boxes.astype(np.float64)
    shifted[:, 2:] -= shifted[:, :2]
    # OpenCV's batched NMS offsets each class by the largest coordinate, so negative coordinates would overlap.
    shifted[:, :2] -= shifted[:, :2].min(initial=0)
    kept = cv2.dnn.NMSBoxesBatched(shifted, objects.scores, objects.classes, 0.0, max_iou)  # type: ignore[arg-type]
    return np.sort(np.asarray(kept, int))[:limit]


def _shared(first: np.ndarray, second: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Return the (n, m) areas that n polygons share with m others, and 0 for the pairs that are not wanted."""
    shared, (rows, columns) = np.zeros(is_wanted.shape), is_wanted.nonzero()
    for start in range(0, len(rows), PAIRS_AT_ONCE):
        row, column = rows[start : start + PAIRS_AT_ONCE], columns[start : start + PAIRS_AT_ONCE]
        shared[row, column] = shared_polygon_areas(first[row], second[column])
    return shared


def _polygon_nms(
    polygons: np.ndarray, boxes: np.ndarray, classes: np.ndarray, max_iou: float, limit: int
) -> np.ndarray:
    areas = polygon_areas(polygons)

    def clashes(better: np.ndarray, worse: np.ndarray) -> np.ndarray:
        """Return (better, worse) bools. Only pairs whose boxes and areas allow so high an IoU are computed."""
        needed = (areas[better, None] + areas[worse]) * (max_iou / (1 + max_iou))
        most = np.minimum(shared_areas(boxes[better], boxes[worse]), np.minimum(areas[better, None], areas[worse]))
        may_clash = (most > needed) & (classes[better, None] == classes[worse]) & (better[:, None] < worse)
        return _shared(polygons[better], polygons[worse], may_clash) > needed

    kept: list[int] = []
    for start in range(0, len(polygons), NMS_BLOCK):
        block = np.arange(start, min(start + NMS_BLOCK, len(polygons)))
        block = block[~clashes(np.array(kept), block).any(0)] if kept else block
        is_suppressed = np.zeros(len(block), bool)
        for position, row in enumerate(clashes(block, block)):
            if not is_suppressed[position]:
                is_suppressed |= row
        kept += block[~is_suppressed].tolist()
        if len(kept) >= limit:
            break
    return np.array(kept[:limit], int)
