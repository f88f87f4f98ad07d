"""COCO's average precision for masks and for keypoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from models.instances import Instances
from models.masks import Mask
from models.skeleton import AREA_OF_BOX
from utils.datasets.details import having
from utils.datasets.records import Task
from utils.evaluation.metrics import (
    COCO_MOST,
    Annotations,
    Scores,
    average_precisions,
    box_annotation,
    coco_precision,
    mean,
)

COCO_MOST_POSES = 20

Size = tuple[int, int]


def with_rider_scores(
    scores: Scores,
    task: Task,
    truths: Sequence[Instances],
    found: Sequence[Instances],
    sizes: Sequence[Size],
    most: int,
) -> Scores:
    """With the APs of each field that both the labels and the answers have. Objects are in their images' pixels."""
    by_class: dict[str, np.ndarray] = {}
    for field in task.details:
        labels = [objects.classes[having(objects, field)] for objects in truths]
        counts = np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(task.names))
        if not counts.any() or all(getattr(objects, field) is None for objects in found):
            continue
        if field == "masks":
            annotated = list(map(_true_masks, truths, sizes)), list(map(_found_masks, found, sizes))
            precision = coco_precision(*annotated, counts, "segm", most, sizes)
        else:
            assert task.skeleton
            sigmas = task.skeleton.filled().sigmas
            poses = [_true_poses(objects, size, len(sigmas)) for objects, size in zip(truths, sizes, strict=True)]
            most_poses = COCO_MOST_POSES if most == COCO_MOST else most
            precision = coco_precision(
                poses, list(map(_found_poses, found)), counts, "keypoints", most_poses, sigmas=sigmas
            )
        by_class |= {f"{field[:-1]}_{name}": values for name, values in average_precisions(precision).items()}
    overall = {name: mean(values) for name, values in by_class.items()}
    return replace(scores, overall=scores.overall | overall, by_class=scores.by_class | by_class)


def _annotations(objects: Instances) -> Annotations:
    annotations = list(map(box_annotation, objects.boxes.tolist(), objects.classes.tolist()))
    key, values = ("iscrowd", objects.ignored.astype(int)) if objects.scores is None else ("score", objects.scores)
    return [annotation | {key: value} for annotation, value in zip(annotations, values.tolist(), strict=True)]


def _true_masks(objects: Instances, size: Size) -> Annotations:
    """An object that has only a box is a region in which nothing counts, as a crowd is."""
    annotations = _annotations(objects)
    for row, annotation in enumerate(annotations):
        if objects.outlines is not None and objects.outlines[row]:
            annotation["segmentation"] = objects.outlines[row].to_rle(size)
        else:
            whole = Mask(np.full((1, 1), 255, np.uint8), tuple(objects.boxes[row].tolist()), size)
            annotation.update(segmentation=whole.to_rle(), iscrowd=1)
    return annotations


def _found_masks(objects: Instances, size: Size) -> Annotations:
    masks: Any = [None] * len(objects) if objects.masks is None else objects.masks
    return [
        annotation | {"segmentation": Mask(mask, tuple(box), size).to_rle()}
        for annotation, mask, box in zip(_annotations(objects), masks, objects.boxes.tolist(), strict=True)
        if mask is not None
    ]


def _true_poses(objects: Instances, size: Size, points: int) -> Annotations:
    annotations = _annotations(objects)
    for row, annotation in enumerate(annotations):
        pose = np.zeros((points, 3)) if objects.keypoints is None else objects.keypoints[row, :points]
        stated = np.nan if objects.areas is None else objects.areas[row] * size[0] * size[1]
        area = float(stated) if stated > 0 else AREA_OF_BOX * annotation["area"]
        annotation.update(keypoints=pose.ravel().tolist(), num_keypoints=int((pose[:, 2] > 0).sum()), area=area)
    return annotations


def _found_poses(objects: Instances) -> Annotations:
    if objects.keypoints is None:
        return []
    poses = zip(_annotations(objects), objects.keypoints, strict=True)
    return [annotation | {"keypoints": pose.ravel().tolist()} for annotation, pose in poses if pose.any()]
