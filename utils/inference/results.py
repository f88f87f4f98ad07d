"""What a model found in one image.

Each type unpacks into the fields of its base. What it adds to those is reached by name alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from models.heads.answers import Answer
from models.heads.labels import Labels
from models.instances import Instances
from utils.inference.backend import as_answers

# A detection's own fields, by the fields of `Instances` that they are a row of.
_DETAILS = {"masks": "mask", "keypoints": "keypoints", "track_ids": "track"}


class _Extended:
    """Keeps the added fields through `_replace`."""

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).having(**vars(self))  # type: ignore[misc]

    def having(self, **added: Any) -> Self:
        vars(self).update(added)
        return self


class _Detection(NamedTuple):
    task: str
    label: str
    score: float
    box: tuple[float, ...]
    class_id: int


class Detection(_Extended, _Detection):
    """One row of `Instances`, with its names.

    `box` is x1, y1, x2, y2 in the upright source's pixels. `class_id` counts within the task.
    """

    mask: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    track: int | None = None


class _Attribute(NamedTuple):
    label: str
    score: float


class Attribute(_Extended, _Attribute):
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


class Result(_Extended, _Result):
    """`detections` are by task, best first. `attributes` are by whole-image task.

    `Detector.stream` adds the `source`'s name, the `frame`'s number from 0, its `time` in seconds, and on request its
    RGB `image`.
    """

    source: str | None = None
    frame: int = 0
    time: float = 0.0
    image: np.ndarray | None = None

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
                result.detections.extend(to_detections(answer, task, names))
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
        detections = [
            {"task": task, "label": label, "score": round(score, 5), "box": [round(edge, 2) for edge in box]}
            for task, label, score, box, _ in self.detections
        ]
        attributes = {task: attribute.to_json() for task, attribute in self.attributes.items()}
        return {"width": self.width, "height": self.height, "detections": detections, "attributes": attributes}


def to_detections(objects: Instances, task: str, names: Sequence[str]) -> list[Detection]:
    if not len(objects):
        return []
    details = {_DETAILS[name]: values for name, values in objects.fields().items() if name in _DETAILS}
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
    details = {name: np.array([value]) for name, key in _DETAILS.items() if (value := getattr(found, key)) is not None}
    if found.mask is not None:
        details["masks"] = np.empty(1, object)
        details["masks"][0] = found.mask
    return details
