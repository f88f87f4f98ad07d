"""What a model found in one image."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from models.errors import UserError, require
from models.heads.predictions import Prediction
from models.structures.fields import FIELDS
from models.structures.instances import Detection, Instances, to_detections, to_instances
from models.structures.regions import Regions
from utils.drawing.objects import draw_captions, draw_detections
from utils.inference.pictures import Origin, Picture, as_rgb
from utils.labels.label_type import LABEL_TYPES, Attribute

NOTEBOOK_SIDE = 1600


class ImagePrediction(NamedTuple):
    """An image-level task's prediction in the source's pixels, with the name of its label type and its class names."""

    value: Prediction
    labels: str
    names: Sequence[str]


@dataclass
class Result:
    """One image's detections and image-level predictions. It unpacks into `width, height, detections, attributes`.

    Attributes:
        detections: by task, and best first within each.
        attributes: by image-level task, its prediction in brief.
        predictions: by image-level task, the whole prediction.
        class_names: by detection task.
        metadata: by task and field, the field's `Metadata` or None.
        source, frame, time: from `Detector.stream`: the source's name, the frame's number from 0, and its seconds.
        image: from `Detector.stream` on request, the RGB frame.
        trails: in a tracked result, the latest centres of each track.
        appearances: in a tracked result, the mean colour histogram of each track.
    """

    width: int
    height: int
    detections: list[Detection]
    attributes: dict[str, Attribute]
    predictions: dict[str, ImagePrediction] = field(default_factory=dict, compare=False, repr=False)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False, repr=False)
    metadata: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    source: str | None = field(default=None, compare=False, repr=False)
    frame: int = field(default=0, compare=False, repr=False)
    time: float = field(default=0.0, compare=False, repr=False)
    image: np.ndarray | None = field(default=None, compare=False, repr=False)
    trails: Mapping[int, Sequence[tuple[int, int]]] | None = field(default=None, compare=False, repr=False)
    appearances: Mapping[int, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    _origin: Origin = field(default_factory=Origin, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        predictions: Mapping[str, Prediction],
        class_names: Mapping[str, Sequence[str]],
        size: tuple[int, int],
        labels: Mapping[str, str],
    ) -> "Result":
        """Build the result for an image of (width, height). `labels` names each task's label type."""
        result, detected = cls(*size, [], {}), {}
        for task, prediction in predictions.items():
            names = class_names[task]
            if isinstance(prediction, Instances):
                result.detections += to_detections(prediction, task, names, size)
                detected[task] = names
            else:
                result.attributes[task] = LABEL_TYPES.pick(labels[task]).summarise(prediction, names)
                result.predictions[task] = ImagePrediction(prediction, labels[task], names)
        result.class_names = detected
        return result

    def __iter__(self) -> Iterator[Any]:
        return iter((self.width, self.height, self.detections, self.attributes))

    @property
    def skeletons(self) -> dict[str, Any]:
        """The `Skeleton` of each task that has keypoints: a view of `metadata`."""
        return {task: fields["keypoints"] for task, fields in self.metadata.items() if "keypoints" in fields}

    @property
    def regions(self) -> dict[str, Regions]:
        """The `Regions` of each semantic task: a view of `predictions`."""
        return {task: value for task, (value, *_) in self.predictions.items() if isinstance(value, Regions)}

    def made_from(self, picture: object, bgr: bool = False) -> "Result":
        """Remember the image to draw on, and return the result. An image in memory is not kept alive."""
        self._origin = Origin(picture, bgr, self.width * self.height)
        return self

    def objects(self, task: str | None = None) -> Instances:
        """Return the detections of one task, or of all, as arrays."""
        if task is not None and self.class_names and task not in self.class_names:
            raise UserError(f"The tasks with boxes are {', '.join(self.class_names)}, not '{task}'.")
        objects = to_instances([detection for detection in self.detections if task in (None, detection.task)])
        # A task's arrays do not depend on whether this image has an object of a class that gets the field.
        for name, metadata in self.metadata.get(task or "", {}).items():
            if len(objects) and name not in objects.registered():
                blank_rows = [FIELDS[name].unlabelled_row(metadata)] * len(objects)
                objects = objects.replace(**{name: FIELDS[name].stack(blank_rows)})
        return objects

    def first_class_numbers(self) -> dict[str, int]:
        """Return where each task's classes start, when those of all tasks are numbered in turn."""
        counts = {task: len(names) for task, names in self.class_names.items()}
        for detection in self.detections:
            counts[detection.task] = max(counts.get(detection.task, 0), detection.class_id + 1)
        return dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))

    def draw(self, image: Picture | None = None, bgr: bool = False) -> np.ndarray:
        """Return a (height, width, 3) uint8 copy of the result's own image, or of this one, with the result on it.

        With `bgr`, the copy is in OpenCV's channel order, and so is any array that is given.
        """
        drawn = self._pixels(image, bgr).copy()
        self.draw_on(drawn)
        return np.ascontiguousarray(drawn[..., ::-1]) if bgr else drawn

    def draw_on(self, image: np.ndarray) -> None:
        """Draw the result on a (height, width, 3) uint8 RGB image, in place."""
        for value, labels, names in self.predictions.values():
            LABEL_TYPES.pick(labels).draw(image, value, names)
        draw_detections(image, self.detections, self.first_class_numbers(), self.metadata, self.trails or {})
        captioned = (pair for pair in self.attributes.items() if pair[0] not in self.regions)  # Those have a legend.
        draw_captions(image, {task: (summary.label, summary.score) for task, summary in captioned})

    def crops(self, image: Picture | None = None, bgr: bool = False) -> list[np.ndarray]:
        """Return the pixels in each detection's box. The arguments are those of `draw`."""
        pixels = self._pixels(image, bgr)
        return [crop(pixels, detection.box)[..., :: -1 if bgr else 1].copy() for detection in self.detections]

    def to_json(self) -> dict[str, Any]:
        """Return the result's part of a line in detections.jsonl."""
        line: dict[str, Any] = {"width": self.width, "height": self.height}
        line["detections"] = [detection.to_json() for detection in self.detections]
        line["attributes"] = {task: attribute.to_json() for task, attribute in self.attributes.items()}
        for task, (value, labels, names) in self.predictions.items():
            label_type = LABEL_TYPES.pick(labels)
            if (written := label_type.to_json(value, names)) is not None:
                line.setdefault(label_type.json_key, {})[task] = written
        return line

    def to_supervision(self, task: str | None = None) -> Any:
        """Return `supervision.Detections`. Without a task, `class_id` counts over all tasks' classes in turn."""
        supervision = require("supervision", "Result.to_supervision")
        objects = self.objects(task)
        chosen = [detection for detection in self.detections if task in (None, detection.task)]
        starts = self.first_class_numbers() if task is None else {task: 0}
        data = {
            "class_name": np.array([detection.label for detection in chosen], str),
            "task": np.array([detection.task for detection in chosen], str),
        }
        keywords: dict[str, Any] = {}
        for name in objects.registered():
            keywords |= FIELDS[name].to_supervision(objects, (self.width, self.height))
            data |= keywords.pop("data", {})
        return supervision.Detections(
            xyxy=objects.boxes.astype(np.float32),
            confidence=np.asarray(objects.scores, np.float32),
            class_id=np.array([detection.class_id + starts[detection.task] for detection in chosen], int),
            tracker_id=None if self.trails is None else np.array([detection.track or -1 for detection in chosen], int),
            data=data,
            **keywords,
        )

    def _repr_jpeg_(self) -> bytes | None:
        """Return what a notebook shows. Without the image, it shows the text."""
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


def crop(image: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Return a view of every pixel that these corners touch."""
    x1, y1, x2, y2 = (max(edge, 0) for edge in box)
    return image[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)]
