"""The masks and keypoints of a record's boxes. They are read only for a run that has a use for them."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from models.errors import UserError
from models.heads.keypoints.skeleton import Skeleton
from models.heads.masks.outlines import MAX_OVERHANG, read_outline
from models.structures.instances import Instances
from models.structures.shapes import turn_upright
from utils.datasets.records import RawBox, Sample
from utils.datasets.report import Report

FIELDS = ("masks", "keypoints")
WHERE_FOUND = {
    "masks": "They come as polygons or RLE in COCO json, YOLO txt, LabelMe or CVAT files.",
    "keypoints": "YOLO's need `kpt_shape` in the data yaml. For COCO's, name the person_keypoints files in one. "
    "LabelMe's and CVAT's points are not read.",
}


@dataclass
class DetailReader:
    """For one task.

    Attributes:
        used: the fields that the run needs. A malformed label of these is an error.
        shown: those that are read for their picture alone.
        points: how many keypoints the task's objects have.
        unused: by field, how many objects have a label that the run does not need.
    """

    report: Report
    used: Collection[str] = ()
    shown: Collection[str] = ()
    points: int = 0
    unused: Counter[str] = field(default_factory=Counter)

    def adopt(self, find_skeleton: Callable[[], Skeleton | None]) -> Skeleton | None:
        """The task's skeleton, if its keypoints are to be read."""
        try:
            skeleton = find_skeleton() if self.wants("keypoints") else None
        except UserError as error:
            self._complain("keypoints", str(error))
            return None
        self.points = skeleton.points if skeleton else 0
        return skeleton

    def read(self, boxes: Sequence[RawBox], frame: tuple[float, float], orientation: int) -> dict[str, np.ndarray]:
        """Fields of `Instances`, as fractions of the upright image."""
        found, details = {}, [box for box in boxes if box.fields.get("masks") or box.fields.get("keypoints")]
        if details and "masks" not in self.used:
            self.unused["masks"] += len([box for box in details if box.fields.get("masks") and not box.ignore])
        if details and "keypoints" not in self.used:
            self.unused["keypoints"] += len([box for box in details if box.fields.get("keypoints") and not box.ignore])
        if self.wants("masks") and any(box.fields.get("masks") for box in details):
            found["outlines"] = np.empty(len(boxes), object)
            for row, box in enumerate(boxes):
                found["outlines"][row] = self._tried(box, "masks", read_outline, frame, orientation)
        if self.wants("keypoints") and self.points and boxes:
            found["keypoints"] = np.zeros((len(boxes), self.points, 3), np.float32)
            for row, box in enumerate(boxes):
                if (points := self._tried(box, "keypoints", self._read_points, frame, orientation)) is not None:
                    found["keypoints"][row] = points
                    if _lie_apart(points, np.reshape(box.corners, (2, 2)) / frame, orientation):
                        self.report.note("object whose keypoints all lie far from its box", box.where)
            found["areas"] = np.array([box.fields.get("areas", np.nan) for box in boxes]) / (frame[0] * frame[1])
        return found

    def wants(self, name: str) -> bool:
        return name in self.used or name in self.shown

    def _tried(self, box: RawBox, name: str, read: Callable[..., Any], *placing: Any) -> Any:
        try:
            return read(written, *placing) if (written := _written(box, name)) else None
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            what = "mask" if name == "masks" else name
            problem = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            self._complain(name, f"{box.where or f'A box of {box.label}'}: the {what} cannot be read: {problem}.")
            return None

    def _complain(self, name: str, message: str) -> None:
        if name in self.used:
            self.report.errors.append(message)
        else:
            self.report.note(f"malformed label that --{name} would refuse", message)

    def _read_points(self, written: Any, frame: tuple[float, float], orientation: int) -> np.ndarray:
        values = np.array(written() if callable(written) else written, float).ravel()
        if len(values) != 3 * self.points:
            raise ValueError(f"{self.points} points need {3 * self.points} numbers, not {len(values)}")
        places, visibility = values.reshape(-1, 3)[:, :2] / frame, values[2::3]
        if not np.isfinite(visibility).all() or visibility.max() > 2:
            raise ValueError(
                f"a point's third number is 0 (not labelled), 1 (hidden) or 2 (seen), not {visibility.max():g}"
            )
        is_labelled = visibility > 0
        if not (abs(places[is_labelled] - 0.5) <= MAX_OVERHANG + 0.5).all():
            hint = ". YOLO's are fractions of its width and height" if frame == (1, 1) else ""
            raise ValueError(f"a point lies far outside the image{hint}")
        return np.where(is_labelled[:, None], np.column_stack([turn_upright(places, orientation), visibility]), 0)


def having(objects: Instances, name: str) -> np.ndarray:
    """(n,) bool: which labels can teach [masks] or [keypoints]."""
    if name == "keypoints" and objects.keypoints is not None:
        return (objects.keypoints[..., 2] > 0).any(1) & ~objects.ignored
    found = np.zeros(len(objects), bool)
    for masks in (objects.masks, objects.outlines) if name == "masks" else ():
        if masks is not None:
            found |= np.array([mask is not None for mask in masks], bool)
    return found & ~objects.ignored


def count_having(samples: Sequence[Sample], task: int, name: str) -> int:
    return sum(int(having(sample.objects_of(task), name).sum()) for sample in samples if sample.details)


def any_having(samples: Sequence[Sample], task: int, name: str) -> bool:
    stored = "outlines" if name == "masks" else name
    return any(having(sample.objects_of(task), name).any() for sample in samples if stored in (sample.details or ()))


def forget(samples: Sequence[Sample], task: int, name: str) -> None:
    """Drop a task's masks or keypoints."""
    stored, blank = ("outlines", None) if name == "masks" else ("keypoints", 0)
    for sample in samples:
        if sample.details and stored in sample.details:
            sample.details[stored][sample.objects.tasks == task] = blank
            if set(sample.labelled) == {task}:
                del sample.details[stored]


def _lie_apart(points: np.ndarray, corners: np.ndarray, orientation: int) -> bool:
    """As they do when points and boxes are written in different units."""
    (first, second), labelled = turn_upright(corners, orientation), points[points[:, 2] > 0, :2]
    return bool(len(labelled) and (abs(labelled - (first + second) / 2) > abs(second - first)).any(1).all())


def _written(box: RawBox, name: str) -> Any:
    return box.fields.get(name)
