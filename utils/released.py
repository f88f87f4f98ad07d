"""Functions of release 0.1.0 that the project no longer needs, over those that took their place.

models/moved.py offers them under their old names. Nothing in the project calls them.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from models.description import Preprocessing
from models.heads.anchor.spec import AnchorHead
from models.heads.answers import Thresholds
from models.heads.boxes import decode
from models.heads.classify.decode import softmax
from models.instances import Instances
from models.layers.kind import SECTIONS
from utils.datasets import augmentation
from utils.datasets.label_files import usual_places
from utils.datasets.paths import Finder
from utils.datasets.records import Data, Sample, pack_objects, unpack_objects
from utils.evaluation.class_matching import score_detector
from utils.evaluation.metrics import Scores
from utils.evaluation.validation import VALIDATION, answer_samples, flagged_rows
from utils.inference.backend import Backend, Prediction, as_prediction
from utils.inference.detector import Detector

if TYPE_CHECKING:
    from torch import Tensor

OUTPUT_KINDS = ("yolo", "classify")
REFERENCE_KEYS = {name: kind.source_key for name, kind in SECTIONS.items() if kind.in_darknet and kind.source_key}
LAYOUTS = {name: kind.layout for name, kind in SECTIONS.items()}
MODULES = {name: kind.build for name, kind in SECTIONS.items()}
class_count, output_filters = AnchorHead().classes, AnchorHead().output_filters


def augment(
    sources: Sequence[tuple[np.ndarray, np.ndarray]],
    size: tuple[int, int],
    letterbox: bool,
    settings: augmentation.Augmentation,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    examples = [(image, unpack_objects(rows)) for image, rows in sources]
    image, objects = augmentation.augment(examples, size, letterbox, settings, rng)
    return image, pack_objects(objects)


def select(
    outputs: Mapping[str, np.ndarray],
    classifiers: Collection[str],
    thresholds: Thresholds,
    voting: Collection[str] = (),
) -> Prediction:
    found = {
        task: softmax(one) if task in classifiers else select_boxes(one, thresholds) for task, one in outputs.items()
    }
    return {task: vote(rows, outputs[task]) if task in voting else rows for task, rows in found.items()}


def select_boxes(output: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    return decode.select_boxes(output, thresholds).to_rows().astype(np.float32)


def select_batch(output: "Tensor", thresholds: Thresholds) -> list[np.ndarray]:
    return [objects.to_rows() for objects in AnchorHead().decode_batch(output, thresholds, {"voting": False})]


def vote(detections: np.ndarray, output: np.ndarray) -> np.ndarray:
    return decode.vote(Instances.from_rows(detections), output).to_rows().astype(detections.dtype)


def predict_samples(
    backend: Backend,
    samples: Sequence[Sample],
    tasks: Sequence[str],
    preprocessing: Preprocessing,
    thresholds: Thresholds = VALIDATION,
    shard: tuple[int, int] = (0, 1),
    cancelled: Callable[[], bool] = lambda: False,
) -> dict[int, Prediction]:
    answers = answer_samples(backend, samples, tasks, preprocessing, thresholds, shard, cancelled)
    return {index: as_prediction(one) for index, one in answers.items()}


def evaluate(
    detector: Detector, data: Data, thresholds: Thresholds = VALIDATION, skip: Collection[str] = ()
) -> tuple[dict[str, Scores], dict[int, Prediction]]:
    scores, answers = score_detector(detector, data, thresholds, skip)
    return scores, {index: as_prediction(one) for index, one in answers.items()}


def truth_rows(sample: Sample, task: int) -> np.ndarray:
    return flagged_rows(sample.objects_of(task).scaled(sample.size))


def find_label_file(image: str, finder: Finder, suffix: str = ".txt", folder_name: str = "labels") -> str | None:
    folder, name = os.path.split(os.path.splitext(image)[0] + suffix)
    return finder.search(usual_places(folder or ".", folder_name, finder), name, tails=False)


def find_xml(image: str, finder: Finder) -> str | None:
    return find_label_file(image, finder, ".xml", "Annotations") or find_label_file(image, finder, ".xml")
