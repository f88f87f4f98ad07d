"""The `keypoints` field of `Instances`: how keypoints are read, warped, collated, scored, drawn and written."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import cv2
import numpy as np

from models.class_names import opposites
from models.errors import UserError
from models.heads.keypoints.skeleton import AREA_OF_BOX, MIN_POINT_SCORE, Skeleton
from models.parsing import parse_number
from models.structures.boxes import box_areas, yolo_rows
from models.structures.fields import Field, Overlaps, built_in_field
from models.structures.instances import Detection, Instances
from models.structures.shapes import MAX_OVERHANG, turn_upright

# COCO counts 100 boxes of a class in an image, but only 20 poses.
COCO_BOX_LIMIT, COCO_POSE_LIMIT = 100, 20
# JSON has x and y to a hundredth of a pixel, and the score to three places.
JSON_PRECISION = np.array([100.0, 100.0, 1000.0])


def _listed(written: Any) -> list[Any]:
    if not isinstance(written, list):
        raise ValueError("it must be a list")
    return written


def _names(written: Any) -> tuple[str, ...]:
    names = next(iter(written.values())) if isinstance(written, dict) else written  # Ultralytics lists them by class.
    return tuple(name.strip() for name in _listed(names))


def _links(written: Any) -> tuple[tuple[int, int], ...]:
    return tuple((int(first), int(second)) for first, second in map(_listed, _listed(written)))


# Each key of a data yaml, with the attribute of `Skeleton` that it gives and its parser.
YAML_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "kpt_names": ("names", _names),
    "flip_idx": ("mirrored", lambda written: tuple(map(int, _listed(written)))),
    "kpt_oks_sigmas": ("sigmas", lambda written: tuple(map(parse_number, _listed(written)))),
    "skeleton": ("links", _links),
}


@built_in_field("keypoints")
class Keypoints(Field):
    """(n, points, 3) x, y, and a visibility or score. That third value is 0 for a point that is not there."""

    metric = "keypoint"
    blank = 0
    yaml_keys = ("kpt_shape", *YAML_KEYS)
    needs_metadata = True
    stored_types = ("Skeleton",)
    source_hint = (
        "YOLO's need `kpt_shape` in the data yaml. For COCO's, name the person_keypoints files in one. "
        "LabelMe's points need the `group_id` of their object."
    )

    # ---- Reading ----

    def describe(self, task: str, stated: Sequence[Skeleton], yamls: Sequence[Any]) -> Skeleton | None:
        """Return the label files' skeleton, with whatever the yamls state in its place."""
        named = [skeleton for skeleton in stated if skeleton.names]
        if len({skeleton.points for skeleton in stated}) > 1 or len({skeleton.names for skeleton in named}) > 1:
            lists = "; ".join(", ".join(skeleton.names) or f"{skeleton.points} without names" for skeleton in stated)
            raise UserError(f"The splits of task '{task}' name different keypoints: {lists}. Give each the same list.")
        skeleton = next(iter(named or stated), None)
        for key in YAML_KEYS:
            if skeleton and (entries := next((entries for entries in yamls if entries.get(key)), None)):
                skeleton = _with_key(skeleton, entries, key)
        return skeleton

    def from_options(self, options: Mapping[str, Any]) -> Skeleton:
        return Skeleton.from_json(options["skeleton"])

    def read(self, written: Any, frame: tuple[float, float], orientation: int, metadata: Skeleton) -> np.ndarray:
        """Read x, y and a visibility for each point, or a function that returns them."""
        values = np.array(written() if callable(written) else written, float).ravel()
        if len(values) != 3 * metadata.points:
            raise ValueError(f"{metadata.points} points need {3 * metadata.points} numbers, not {len(values)}")
        positions, visibility = values.reshape(-1, 3)[:, :2] / frame, values[2::3]
        if not np.isfinite(visibility).all() or visibility.max() > 2:
            raise ValueError(
                f"a point's third number is 0 (not labelled), 1 (hidden) or 2 (seen), not {visibility.max():g}"
            )
        is_labelled = visibility > 0
        if not (abs(positions[is_labelled] - 0.5) <= MAX_OVERHANG + 0.5).all():
            hint = ". YOLO's are fractions of its width and height" if frame == (1, 1) else ""
            raise ValueError(f"a point lies far outside the image{hint}")
        points = np.column_stack([turn_upright(positions, orientation), visibility])
        return np.where(is_labelled[:, None], points, 0).astype(np.float32)

    def unlabelled_row(self, metadata: Skeleton) -> np.ndarray:
        return np.zeros((metadata.points, 3), np.float32)

    def suspicion(self, row: np.ndarray, box: np.ndarray) -> str | None:
        """Notice points and boxes that are written in different units."""
        labelled = row[row[:, 2] > 0, :2]
        is_far = (abs(labelled - (box[:2] + box[2:]) / 2) > abs(box[2:] - box[:2])).any(1)
        return "object whose keypoints all lie far from its box" if len(labelled) and is_far.all() else None

    def present(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values[..., 2] > 0).any(1))

    def to_bytes(self, values: np.ndarray) -> bytes:
        return values[values[..., 2] > 0].tobytes()

    # ---- Warping ----

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        moved = np.concatenate([values[..., :2] @ matrix[:, :2].T + matrix[:, 2], values[..., 2:]], axis=-1)
        moved[~values.any((1, 2))] = self.blank  # An object without points has no place to move.
        return moved

    def clip(self, values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        points = values.copy()
        points[((points[..., :2] < 0) | (points[..., :2] > size)).any(-1), 2] = 0
        return points

    def flip_order(self, metadata: Skeleton) -> list[int]:
        return list(metadata.mirrored) or opposites(metadata.names, initials=True)

    def merge(self, pieces: Instances, box: np.ndarray) -> np.ndarray:
        """Take each point from the piece in which it scores best."""
        points = pieces.keypoints
        return points[points[..., 2].argmax(0), np.arange(points.shape[1])]

    # ---- Collating ----

    def collate(self, values: np.ndarray, metadata: Skeleton | None) -> np.ndarray:
        """Return (n, points, 3) float32, without the columns that only another task's objects use."""
        return values[:, : metadata.points if metadata else None].astype(np.float32)

    def from_torchvision(self, given: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        if given.ndim != 3 or len(given) != len(boxes) or given.shape[2] not in (2, 3):
            raise ValueError(f"({len(boxes)}, points, 3)")
        return given if given.shape[2] == 3 else np.dstack([given, (given > 0).any(2)])

    # ---- Scoring ----

    def overlaps(self, labels: Instances, detections: Instances, size: tuple[int, int], metadata: Skeleton) -> Overlaps:
        """Compare by COCO's object keypoint similarity (OKS). A label without points is ignored."""
        sigmas, count = np.array(metadata.filled().sigmas), metadata.points
        poses = np.zeros((len(labels), count, 3)) if labels.keypoints is None else labels.keypoints[:, :count]
        areas = label_areas(labels, size)
        detections = detections[:0] if detections.keypoints is None else detections[detections.keypoints.any((1, 2))]

        def oks(rows: np.ndarray) -> np.ndarray:
            positions = detections.keypoints[rows, :count, :2]
            by_label = zip(poses, labels.boxes, areas, strict=True)
            return np.column_stack([_similarity(positions, pose, box, area, sigmas) for pose, box, area in by_label])

        return Overlaps(labels.replace(ignore=~labels.has("keypoints")), detections, oks, labels.ignored)

    def detection_limit(self, box_limit: int) -> int:
        return COCO_POSE_LIMIT if box_limit == COCO_BOX_LIMIT else box_limit

    # ---- Drawing and writing ----

    def to_label(self, values: np.ndarray) -> np.ndarray:
        """Keep the points that score high enough, as visible ones."""
        return (values[..., 2:] >= MIN_POINT_SCORE) * (values * (1, 1, 0) + (0, 0, 2))

    def draw(
        self, image: np.ndarray, detection: Detection, colour: tuple[int, ...], line: int, metadata: Skeleton | None
    ) -> None:
        pixels = {
            index: (math.floor(x), math.floor(y))
            for index, (x, y, score) in enumerate(detection.keypoints.tolist())
            if score >= MIN_POINT_SCORE and math.isfinite(x + y)
        }
        for first, second in _drawn_links(metadata) if metadata else ():
            if first in pixels and second in pixels:
                cv2.line(image, pixels[first], pixels[second], colour, line + 1, cv2.LINE_AA)
        for pixel in pixels.values():
            cv2.circle(image, pixel, line + 1, (255, 255, 255), cv2.FILLED, cv2.LINE_AA)

    def to_json(self, value: np.ndarray) -> list[list[float]]:
        return (np.rint(value * JSON_PRECISION) / JSON_PRECISION).tolist()

    def to_coco(self, row: np.ndarray, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        return {"keypoints": [round(value, 3) for value in row.ravel().tolist()]} if row.any() else {}

    def to_yolo(self, objects: Instances, size: tuple[int, int]) -> list[str]:
        """Return pose rows: the box, then x, y and visibility of each point."""
        boxes = yolo_rows(objects.classes, objects.boxes)
        return [
            box + "".join(f" {x:.6f} {y:.6f} {visibility:.6g}" for x, y, visibility in points)
            for box, points in zip(boxes, objects.keypoints.tolist(), strict=True)
        ]


@built_in_field("areas")
class Areas(Field):
    """(n,) the share of its image that a label says its object covers, or NaN. OKS is scaled by it."""

    read_with = "keypoints"

    def read(self, written: float, frame: tuple[float, float], orientation: int, metadata: Any) -> float:
        return written / (frame[0] * frame[1])

    def to_bytes(self, values: np.ndarray) -> bytes:
        return b""


def label_areas(labels: Instances, size: tuple[int, int]) -> np.ndarray:
    """Return the (n,) area in pixels of labels in an image of (width, height): as stated, or a share of the box."""
    stated = np.full(len(labels), np.nan) if labels.areas is None else labels.areas * size[0] * size[1]
    return np.where(stated > 0, stated, AREA_OF_BOX * box_areas(labels.boxes))


def _similarity(
    positions: np.ndarray, pose: np.ndarray, box: np.ndarray, area: float, sigmas: np.ndarray
) -> np.ndarray:
    """Return the (n,) OKS of (n, points, 2) positions with one labelled (points, 3) pose.

    As in COCO, a label without points matches anything within three times its box.
    """
    is_labelled, sides = pose[:, 2] > 0, box[2:] - box[:2]
    nearest = pose[:, :2] if is_labelled.any() else positions.clip(box[:2] - sides, box[2:] + sides)
    errors = np.square(positions - nearest).sum(2) / (8 * sigmas**2 * (area + np.spacing(1)))
    return np.exp(-errors)[:, is_labelled | ~is_labelled.any()].mean(1)


@cache
def _drawn_links(skeleton: Skeleton) -> tuple[tuple[int, int], ...]:
    return skeleton.filled().links  # Filling compares every name, which is too slow for each object of each frame.


def _with_key(skeleton: Skeleton, entries: Any, key: str) -> Skeleton:
    attribute, parse = YAML_KEYS[key]
    try:
        value = parse(entries[key])
        if attribute == "links" and max(map(max, value)) == skeleton.points:  # Copied from COCO, which counts from 1.
            value = tuple((first - 1, second - 1) for first, second in value)
        return replace(skeleton, **{attribute: value})
    except (TypeError, ValueError, AttributeError) as error:
        raise entries.error(key, f"`{key}` cannot be used: {error}.") from None
