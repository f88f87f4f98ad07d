"""What a model found in one image.

Each type unpacks into the fields of its base. What it adds to those is reached by name alone.
"""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from models.extended import Extended
from models.heads.answers import Answer
from models.heads.labels import Labels
from models.instances import Instances
from models.masks import Mask
from models.skeleton import Skeleton
from utils.inference.backend import as_answers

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
    has them, it has a `mask`, and `keypoints` as (points, 3) x, y and score.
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
        return fields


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
    RGB `image`. `skeletons` name and join the points of each task that has keypoints.
    """

    source: str | None = None
    frame: int = 0
    time: float = 0.0
    image: np.ndarray | None = None
    skeletons: Mapping[str, Skeleton] = MappingProxyType({})

    @classmethod
    def of(
        cls,
        prediction: Mapping[str, Answer],
        class_names: Mapping[str, Sequence[str]],
        size: tuple[int, int],
        labels: Mapping[str, Labels] | None = None,
    ) -> "Result":
        """`labels` tell, by task, an image's numbers from the probabilities of its classes."""
        result = cls(*size, [], {})
        for task, answer in as_answers(prediction).items():
            names = class_names[task]
            if isinstance(answer, Instances):
                result.detections.extend(to_detections(answer, task, names, size))
            elif labels and labels[task] is Labels.NUMBERS:
                result.attributes[task] = Attribute.of_numbers(answer)
            else:
                result.attributes[task] = Attribute(names[int(answer.argmax())], float(answer.max()))
        return result

    def objects(self, task: str | None = None) -> Instances:
        """The detections of one task, or of all, as arrays."""
        found = [one for one in self.detections if task in (None, one.task)]
        objects = Instances.from_rows(np.array([(*one.box, one.score, one.class_id) for one in found]).reshape(-1, 6))
        if not any(map(vars, found)):
            return objects
        return Instances.join([objects[row].replace(**_details(one)) for row, one in enumerate(found)])

    def to_json(self) -> dict[str, Any]:
        detections = [found.to_json() for found in self.detections]
        attributes = {task: attribute.to_json() for task, attribute in self.attributes.items()}
        return {"width": self.width, "height": self.height, "detections": detections, "attributes": attributes}


def to_detections(objects: Instances, task: str, names: Sequence[str], size: tuple[int, int]) -> list[Detection]:
    """In an image of (width, height)."""
    if not len(objects):
        return []
    details: dict[str, Any] = {_DETAILS[name]: own for name, own in objects.fields().items() if name in _DETAILS}
    if "keypoints" in details:
        details["keypoints"] = [points if points[:, 2].any() else None for points in details["keypoints"]]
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
