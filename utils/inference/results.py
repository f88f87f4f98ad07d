"""What a model found in one image.

Each type unpacks into the fields of its base. What it adds to those is reached by name alone.
"""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from models.errors import UserError, require
from models.extended import Extended
from models.heads.keypoints.skeleton import Skeleton
from models.heads.masks.mask import Mask
from models.heads.predictions import Answer
from models.heads.targets import Labels
from models.structures.instances import Instances
from utils.inference.backends.backend import as_answers
from utils.inference.pictures import Origin, Picture, as_rgb

NOTEBOOK_SIDE = 1600

# A detection's own fields, by the fields of `Instances` that they are a row of.
_DETAILS = {"masks": "mask", "keypoints": "keypoints", "track_ids": "track"}
# A point's x and y are written to a hundredth of a pixel, and its score to three places.
_PRECISION = np.array([100.0, 100.0, 1000.0])


class _Detection(NamedTuple):
    task: str
    label: str
    score: float
    box: tuple[float, ...]
    class_id: int


class Detection(Extended, _Detection):
    """One row of `Instances`, with its names.

    `box` is x1, y1, x2, y2 in the upright source's pixels. `class_id` counts within the task. From a task that
    has them, it has a `mask`, and `keypoints` as (points, 3) x, y and score. A tracked one has a `track`.
    """

    mask: Mask | None = None
    keypoints: np.ndarray | None = None
    track: int | None = None

    def to_json(self) -> dict[str, Any]:
        task, label, score, box, class_id = self
        fields = {"task": task, "label": label, "score": round(score, 5), "box": [round(edge, 2) for edge in box]}
        fields["class_id"] = class_id
        if self.mask is not None:
            fields["mask"] = self.mask.to_rle()
        if self.keypoints is not None:
            fields["keypoints"] = (np.rint(self.keypoints * _PRECISION) / _PRECISION).tolist()
        return fields if self.track is None else fields | {"track": self.track}


class _Attribute(NamedTuple):
    label: str
    score: float


class Attribute(Extended, _Attribute):
    """A whole image's class. From a head that gives numbers: those as `value`, their text as `label`, and no score."""

    value: float | list[float] | None = None

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Attribute":
        values = np.ravel(numbers).tolist()
        label = " ".join(f"{value:.4g}" for value in values)
        return cls(label, math.nan).having(value=values[0] if len(values) == 1 else values)

    def to_json(self) -> dict[str, Any]:
        return {"label": self.label} | (
            {"score": round(self.score, 5)} if self.value is None else {"value": self.value}
        )


class _Result(NamedTuple):
    width: int
    height: int
    detections: list[Detection]
    attributes: dict[str, Attribute]


class Result(Extended, _Result):
    """`detections` are by task, best first. `attributes` are by whole-image task.

    `Detector.stream` adds the `source`'s name, the `frame`'s number from 0, its `time` in seconds, and on request its
    RGB `image`. `skeletons` name and join the points of each task that has keypoints. `class_names` are by task
    with boxes. In a tracked result, `trails` has the latest centres of each track.
    """

    source: str | None = None
    frame: int = 0
    time: float = 0.0
    image: np.ndarray | None = None
    skeletons: Mapping[str, Skeleton] = MappingProxyType({})
    class_names: Mapping[str, Sequence[str]] = MappingProxyType({})
    trails: Mapping[int, Sequence[tuple[int, int]]] | None = None
    _origin = Origin()

    @classmethod
    def of(
        cls,
        prediction: Mapping[str, Answer],
        class_names: Mapping[str, Sequence[str]],
        size: tuple[int, int],
        labels: Mapping[str, Labels] | None = None,
    ) -> "Result":
        """`labels` tell, by task, an image's numbers from the probabilities of its classes."""
        result, detected = cls(*size, [], {}), {}
        for task, answer in as_answers(prediction).items():
            names = class_names[task]
            if isinstance(answer, Instances):
                result.detections.extend(to_detections(answer, task, names, size))
                detected[task] = names
            elif labels and labels[task] is Labels.NUMBERS:
                result.attributes[task] = Attribute.of_numbers(answer)
            else:
                result.attributes[task] = Attribute(names[int(answer.argmax())], float(answer.max()))
        return result.having(class_names={task: detected[task] for task in class_names if task in detected})

    def made_from(self, picture: object, bgr: bool = False) -> "Result":
        """Note the image to draw on. One in memory is not kept alive."""
        return self.having(_origin=Origin(picture, bgr, self.width * self.height))

    def objects(self, task: str | None = None) -> Instances:
        """The detections of one task, or of all, as arrays."""
        if task is not None and self.class_names and task not in self.class_names:
            raise UserError(f"The tasks with boxes are {', '.join(self.class_names)}, not '{task}'.")
        found = [one for one in self.detections if task in (None, one.task)]
        objects = Instances.from_rows(np.array([(*one.box, one.score, one.class_id) for one in found]).reshape(-1, 6))
        if not any(map(vars, found)):
            return objects
        return Instances.join([objects[row].replace(**_details(one)) for row, one in enumerate(found)])

    def first_class_numbers(self) -> dict[str, int]:
        """Where each task's classes start, when those of all tasks are numbered in turn."""
        counts = {task: len(names) for task, names in self.class_names.items()}
        for found in self.detections:
            counts[found.task] = max(counts.get(found.task, 0), found.class_id + 1)
        return dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))

    def draw(self, image: Picture | None = None, bgr: bool = False) -> np.ndarray:
        """A (height, width, 3) uint8 copy of the result's own image, or of this one, with the result on it.

        With `bgr`, it is in OpenCV's order, as any array that is given.
        """
        from utils.drawing.objects import draw_result

        drawn = draw_result(self._pixels(image, bgr), self)
        return np.ascontiguousarray(drawn[..., ::-1]) if bgr else drawn

    def crops(self, image: Picture | None = None, bgr: bool = False) -> list[np.ndarray]:
        """The pixels in each detection's box. The arguments are those of `draw`."""
        pixels = self._pixels(image, bgr)
        return [crop(pixels, found.box)[..., :: -1 if bgr else 1].copy() for found in self.detections]

    def to_supervision(self, task: str | None = None) -> Any:
        """As `supervision.Detections`. Without a task, `class_id` counts over all tasks' classes in turn."""
        return to_supervision(self, task)

    def _repr_jpeg_(self) -> bytes | None:
        """What a notebook shows. Without the image, it shows the text."""
        try:
            picture = Image.fromarray(self.draw())
        except UserError:
            return None
        picture.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    def _pixels(self, image: Picture | None, bgr: bool) -> np.ndarray:
        pixels = self.image if image is None else as_rgb(image, bgr)
        if pixels is None:
            pixels = self._origin.pixels()
        if pixels is None:
            raise UserError("This result no longer has its image. Pass that in, or use `stream(..., images=True)`.")
        if pixels.shape[:2] != (self.height, self.width):
            raise UserError(
                f"The result is of a {self.width} x {self.height} image, not {pixels.shape[1]} x {len(pixels)}."
            )
        return pixels

    def to_json(self) -> dict[str, Any]:
        detections = [found.to_json() for found in self.detections]
        attributes = {task: attribute.to_json() for task, attribute in self.attributes.items()}
        return {"width": self.width, "height": self.height, "detections": detections, "attributes": attributes}


def crop(image: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """A view of every pixel that these corners touch."""
    x1, y1, x2, y2 = (max(edge, 0) for edge in box)
    return image[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)]


def to_detections(objects: Instances, task: str, names: Sequence[str], size: tuple[int, int]) -> list[Detection]:
    """In an image of (width, height)."""
    if not len(objects):
        return []
    details: dict[str, Any] = {_DETAILS[name]: own for name, own in objects.fields().items() if name in _DETAILS}
    if "keypoints" in details:
        details["keypoints"] = [points if points[:, 2].any() else None for points in details["keypoints"]]
    if "track" in details:
        details["track"] = [number or None for number in details["track"].tolist()]
    if "mask" in details:
        masks = zip(details["mask"], objects.boxes.tolist(), strict=True)
        details["mask"] = [None if values is None else Mask(values, tuple(box), size) for values, box in masks]
    scores = [math.nan] * len(objects) if objects.scores is None else objects.scores.tolist()
    rows = enumerate(zip(objects.boxes.tolist(), scores, objects.classes.tolist(), strict=True))
    return [
        Detection(task, names[label], score, tuple(box), label).having(
            **{key: own[row] for key, own in details.items()}
        )
        for row, (box, score, label) in rows
        if box[2] > box[0] and box[3] > box[1]  # A box in the letterbox's margin is clipped to nothing.
    ]


def _details(found: Detection) -> dict[str, np.ndarray]:
    """As fields of one row."""
    plain = {"keypoints": found.keypoints, "track_ids": found.track}
    details = {name: np.array([value]) for name, value in plain.items() if value is not None}
    if found.mask is not None:
        details["masks"] = np.empty(1, object)
        details["masks"][0] = found.mask.values
    return details


def to_supervision(result: "Result", task: str | None) -> Any:
    supervision = require("supervision", "Result.to_supervision")
    objects, found = result.objects(task), [one for one in result.detections if task in (None, one.task)]
    masks = None
    if any(one.mask is not None for one in found):
        masks = np.zeros((len(found), result.height, result.width), bool)
        for row, one in enumerate(found):
            masks[row] = False if one.mask is None else np.asarray(one.mask)
    data = {
        "class_name": np.array([one.label for one in found], str),
        "task": np.array([one.task for one in found], str),
    }
    starts = result.first_class_numbers()
    return supervision.Detections(
        xyxy=objects.boxes.astype(np.float32),
        mask=masks,
        confidence=np.asarray(objects.scores, np.float32),
        class_id=np.array([one.class_id + (starts[one.task] if task is None else 0) for one in found], int),
        tracker_id=None if result.trails is None else np.array([one.track or -1 for one in found], int),
        data=data if objects.keypoints is None else data | {"keypoints": objects.keypoints},
    )
