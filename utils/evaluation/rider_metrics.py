"""COCO's average precision for masks and for keypoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco

from models.heads.keypoints.skeleton import AREA_OF_BOX
from models.heads.masks.mask import Mask
from models.structures.instances import Instances
from utils.datasets.fields import having
from utils.datasets.records import Task
from utils.metrics.average_precision import Pairing
from utils.metrics.scores import (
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
            precision = coco_precision(
                poses, list(map(_found_poses, found)), counts, "keypoints", most_poses(most), sigmas=sigmas
            )
        by_class |= {f"{field[:-1]}_{name}": values for name, values in average_precisions(precision).items()}
    overall = {name: mean(values) for name, values in by_class.items()}
    return replace(scores, overall=scores.overall | overall, by_class=scores.by_class | by_class)


def most_poses(most: int) -> int:
    return COCO_MOST_POSES if most == COCO_MOST else most


def pair_masks(truth: Instances, found: Instances, size: Size) -> Pairing:
    labels, masks = _true_masks(truth, size), [own["segmentation"] for own in _found_masks(found, size)]
    shapes, crowds = [own["segmentation"] for own in labels], [own["iscrowd"] for own in labels]
    found = found[having(found, "masks")]
    return Pairing(
        truth.replace(ignore=np.array(crowds, bool)),
        found,
        lambda rows: coco.iou([masks[row] for row in rows], shapes, crowds),
    )


def pair_poses(truth: Instances, found: Instances, size: Size, sigmas: Sequence[float]) -> Pairing:
    labels = _true_poses(truth, size, len(sigmas))
    found = found[:0] if found.keypoints is None else found[found.keypoints.any(axis=(1, 2))]

    def similarities(rows: np.ndarray) -> np.ndarray:
        places = np.asarray(found.keypoints)[rows, : len(sigmas), :2]
        return np.column_stack([_similarity(places, label, np.array(sigmas)) for label in labels])

    has_no_points = np.array([not label["num_keypoints"] for label in labels], bool)
    return Pairing(truth.replace(ignore=truth.ignored | has_no_points), found, similarities, truth.ignored)


def _similarity(places: np.ndarray, label: dict[str, Any], sigmas: np.ndarray) -> np.ndarray:
    """(n,) OKS of (n, points, 2) places. A label without points is anywhere within three times its box."""
    pose, (start, sides) = np.reshape(label["keypoints"], (-1, 3)), np.reshape(label["bbox"], (2, 2))
    nearest = pose[:, :2] if label["num_keypoints"] else places.clip(start - sides, start + 2 * sides)
    misses = np.square(places - nearest).sum(2) / (8 * sigmas**2 * (label["area"] + np.spacing(1)))
    return np.exp(-misses)[:, (pose[:, 2] > 0) | (not label["num_keypoints"])].mean(1)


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
