"""An image's objects: the one type that carries them from the readers, through augmentation, to the writers."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

# What an object gets for a field that it lacks, when it is joined to objects that have it.
_BLANKS = {"scores": np.nan, "masks": None, "outlines": None, "areas": np.nan}
_IDENTITY = np.eye(2, 3)


@dataclass(frozen=True, slots=True, eq=False)
class Instances:
    """Every field has a row for each object. Indexing, joining and transforming move all fields together.

    Attributes:
        boxes: (n, 4) corners, measured from pixel edges.
        classes: (n,) integers that count within the object's task.
        scores: (n,) from 0 to 1, for what a model found.
        tasks: (n,) indices into a run's tasks, for labels.
        ignore: (n,) bool, for labels. A crowd or difficult box, which is neither an object nor background.
        masks: (n,) objects, each None or a (rows, columns) uint8 array that is stretched over its own box. Values
            of 128 and more are the object's. `models.heads.masks.mask.Mask` gives its pixels in the image.
        keypoints: (n, points, 3) x, y, and a visibility or score that is 0 for a point that is not there.
        track_ids: (n,) integers from 1; 0 for none.
        predictions: (n,) for what a model found, the row of its head's output that each came from.
        outlines, areas: (n,) for labels as a dataset holds them, which no transform moves: each None or an `Outline`
            to draw its mask from, and the share of the image that the label says it covers, or NaN.
    """

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray | None = None
    tasks: np.ndarray | None = None
    ignore: np.ndarray | None = None
    masks: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    track_ids: np.ndarray | None = None
    predictions: np.ndarray | None = None
    outlines: np.ndarray | None = None
    areas: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.boxes.shape[1:] != (4,) or len({len(values) for values in _VALUES(self) if values is not None}) > 1:
            shapes = ", ".join(f"{name} {values.shape}" for name, values in self.fields().items())
            raise ValueError(f"Instances needs (n, 4) boxes, and n rows in each other field, not {shapes}.")

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> "Instances":
        """By a number, a slice, numbers or a mask."""
        index = [index] if isinstance(index, int | np.integer) else index
        return Instances(**{name: values[index] for name, values in self.fields().items()})

    @property
    def ignored(self) -> np.ndarray:
        """`ignore`, or all False where that is not set."""
        return np.zeros(len(self), bool) if self.ignore is None else self.ignore

    def fields(self) -> dict[str, np.ndarray]:
        """Those that are set."""
        return {name: values for name, values in zip(self.__slots__, _VALUES(self), strict=True) if values is not None}

    def replace(self, **fields: Any) -> "Instances":
        return Instances(**self.fields() | fields)

    @classmethod
    def join(cls, parts: Sequence["Instances"]) -> "Instances":
        """The objects of one or more parts, in order. Those with fewer keypoints get more that are not there."""
        by_part = [part.fields() for part in parts]
        posed = [fields for fields in by_part if "keypoints" in fields]
        most = max((fields["keypoints"].shape[1] for fields in posed), default=0)
        for fields in posed:
            if lacking := most - fields["keypoints"].shape[1]:
                fields["keypoints"] = np.pad(fields["keypoints"], ((0, 0), (0, lacking), (0, 0)))
        joined = {}
        for name, like in {name: values for fields in by_part for name, values in fields.items()}.items():
            pieces = [
                own[name] if name in own else np.full((len(part), *like.shape[1:]), _BLANKS.get(name, 0), like.dtype)
                for part, own in zip(parts, by_part, strict=True)
            ]
            joined[name] = np.concatenate(pieces)
        return cls(**joined)

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Instances":
        """From (n, 6) corners, score and class."""
        return cls(rows[:, :4], rows[:, 5].astype(int), rows[:, 4])

    def to_rows(self) -> np.ndarray:
        """(n, 6) corners, score and class."""
        scores = np.full(len(self), np.nan) if self.scores is None else self.scores
        return np.column_stack([self.boxes, scores, self.classes]).astype(np.result_type(self.boxes, np.float32))

    def scaled(self, gain: ArrayLike, shift: ArrayLike = (0, 0)) -> "Instances":
        """Times a positive (x, y) gain, plus an (x, y) shift."""
        boxes = (self.boxes.reshape(-1, 2, 2) * np.asarray(gain) + np.asarray(shift)).reshape(-1, 4)
        if self.keypoints is None:
            return self.replace(boxes=boxes)
        return self.replace(boxes=boxes, keypoints=self._with_places(self.keypoints[..., :2] * gain + shift))

    def warped(self, matrix: ArrayLike) -> "Instances":
        """Through a (2, 3) affine map. Each box becomes the upright one around its image."""
        matrix = np.asarray(matrix)
        linear, shift = matrix[:, :2], matrix[:, 2]
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2 @ linear.T + shift
        halves = (self.boxes[:, 2:] - self.boxes[:, :2]) / 2 @ abs(linear).T
        boxes = np.hstack([centres - halves, centres + halves])
        points = None if self.keypoints is None else self._with_places(self.keypoints[..., :2] @ linear.T + shift)
        return self.replace(boxes=boxes, masks=self._masks_over(boxes, matrix), keypoints=points)

    def clipped(self, size: tuple[int, int]) -> "Instances":
        """To an image of (width, height). No object is dropped; a keypoint outside is no longer there."""
        boxes, points = self.boxes.clip(0, size * 2), self.keypoints
        if points is not None:
            points = points.copy()
            points[((points[..., :2] < 0) | (points[..., :2] > size)).any(-1), 2] = 0
        return self.over(boxes).replace(keypoints=points)

    def over(self, boxes: np.ndarray) -> "Instances":
        """With other boxes. The masks stay where they are in the image, and are cut to these."""
        return self.replace(boxes=boxes, masks=self._masks_over(boxes, _IDENTITY))

    def _with_places(self, places: np.ndarray) -> np.ndarray:
        assert self.keypoints is not None
        return np.concatenate([places, self.keypoints[..., 2:]], axis=-1)

    def _masks_over(self, boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray | None:
        """The masks as they cover these new boxes, once the image has gone through `matrix`."""
        if self.masks is None:
            return None
        masks, is_moved = self.masks.copy(), (boxes != self.boxes).any(1) | (matrix is not _IDENTITY)
        # Only a turn brings in anything from outside the old box.
        border = cv2.BORDER_CONSTANT if matrix[0, 1] or matrix[1, 0] else cv2.BORDER_REPLICATE
        for row in np.flatnonzero(is_moved & (boxes[:, 2:] > boxes[:, :2]).all(1)):
            if (mask := masks[row]) is not None:
                steps = np.linalg.inv(_spread(mask, boxes[row])) @ np.vstack([matrix, (0, 0, 1)])
                steps = steps @ _spread(mask, self.boxes[row])
                masks[row] = cv2.warpAffine(mask, steps[:2], mask.shape[::-1], borderMode=border)
        return masks


_VALUES = attrgetter(*Instances.__slots__)


def _spread(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The (3, 3) map from a mask's columns and rows to the image."""
    width, height = (box[2:] - box[:2]) / mask.shape[::-1]
    return np.array([[width, 0, box[0] + width / 2], [0, height, box[1] + height / 2], [0, 0, 1]])
