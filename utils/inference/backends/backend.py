"""What every back end does."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from models.errors import explaining_memory
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Answer, Thresholds
from models.structures.instances import Instances
from utils.geometry import Fit, as_input

# One image's, by task.
Answers = dict[str, Answer]
# The same in plain arrays, with objects as (n, 6) rows of corners, score and class.
Prediction = dict[str, np.ndarray]


class Backend(Protocol):
    """`streams` calls may run at once, each best given `batch_size` images."""

    name: str
    description: Description
    streams: int
    batch_size: int

    def answer(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Answers]:
        """`images` is (batch, height, width, channels) uint8. Boxes are in their pixels."""

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Prediction]:
        """The same in plain arrays."""
        return list(map(as_prediction, self.answer(images, tasks, thresholds)))


def answer_sources(
    backend: Backend, images: np.ndarray, fits: Sequence[Fit], tasks: Sequence[str], thresholds: Thresholds
) -> list[Answers]:
    """With objects in the pixels of the sources that `fits` made these inputs from."""
    with explaining_memory(len(images), (images.shape[2], images.shape[1]), "Lower --img-size."):
        if getattr(backend.predict, "__func__", None) is Backend.predict:
            batch = backend.answer(images, tasks, thresholds)
        else:  # A user's back end may be written in plain arrays alone.
            batch = list(map(as_answers, backend.predict(images, tasks, thresholds)))
    return [
        {task: fit.objects_to_source(one) if isinstance(one, Instances) else one for task, one in answers.items()}
        for fit, answers in zip(fits, batch, strict=True)
    ]


def answer_images(
    backend: Backend,
    images: Sequence[np.ndarray],
    form: Preprocessing,
    tasks: Sequence[str],
    thresholds: Thresholds,
    bgr: bool = False,
) -> list[Answers]:
    """The same for one batch of (height, width, 3) uint8 images of any sizes, which are fitted here."""
    fits, inputs = zip(*(as_input(image, form, bgr) for image in images), strict=True)
    return answer_sources(backend, np.stack(inputs) if len(inputs) > 1 else inputs[0][None], fits, tasks, thresholds)


def as_prediction(answers: Mapping[str, Answer]) -> Prediction:
    return {task: one.to_rows() if isinstance(one, Instances) else one for task, one in answers.items()}


def as_answers(either: Mapping[str, Answer]) -> Answers:
    """From a `Prediction`, or from what is `Answers` already."""
    return {
        task: Instances.from_rows(one) if isinstance(one, np.ndarray) and one.ndim == 2 else one
        for task, one in either.items()
    }
