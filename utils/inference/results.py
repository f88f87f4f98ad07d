"""What a model found in one image."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from utils.inference.backend import Prediction


class Detection(NamedTuple):
    """`box` is x1, y1, x2, y2 in the upright source's pixels. `class_id` counts within the task."""

    task: str
    label: str
    score: float
    box: tuple[float, ...]
    class_id: int


class Attribute(NamedTuple):
    label: str
    score: float


class Result(NamedTuple):
    """`detections` are by task, best first. `attributes` are by classification task."""

    width: int
    height: int
    detections: list[Detection]
    attributes: dict[str, Attribute]

    @classmethod
    def of(cls, prediction: Prediction, class_names: Mapping[str, Sequence[str]], size: tuple[int, int]) -> "Result":
        result = cls(*size, [], {})
        for task, rows in prediction.items():
            names = class_names[task]
            if rows.ndim == 1:
                result.attributes[task] = Attribute(names[int(rows.argmax())], float(rows.max()))
                continue
            for x1, y1, x2, y2, score, label in rows.tolist():
                if x2 > x1 and y2 > y1:  # A box in the letterbox's margin is clipped to nothing.
                    result.detections.append(Detection(task, names[int(label)], score, (x1, y1, x2, y2), int(label)))
        return result

    def to_json(self) -> dict[str, Any]:
        detections = [
            {"task": task, "label": label, "score": round(score, 5), "box": [round(edge, 2) for edge in box]}
            for task, label, score, box, _ in self.detections
        ]
        attributes = {
            task: {"label": label, "score": round(score, 5)} for task, (label, score) in self.attributes.items()
        }
        return {"width": self.width, "height": self.height, "detections": detections, "attributes": attributes}
