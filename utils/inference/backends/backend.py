"""What every back end does: run a model on a batch of inputs, and decode each image's predictions."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from models.errors import UserError, explaining_memory
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Prediction, Thresholds
from utils.geometry import Fit, as_input
from utils.labels.label_type import LABEL_TYPES

# One image's, by task.
Predictions = dict[str, Prediction]


class Backend(Protocol):
    """A model in one runtime. `streams` calls may run at once, and each is best given `batch_size` images."""

    name: str
    description: Description
    streams: int
    batch_size: int

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Predictions]:
        """Run these tasks on (batch, height, width, channels) uint8 inputs. Coordinates are the inputs' pixels."""


def predict_inputs(
    backend: Backend, inputs: np.ndarray, fits: Sequence[Fit], tasks: Sequence[str], thresholds: Thresholds
) -> list[Predictions]:
    """Run a batch of inputs, and move the predictions back to the source images that `fits` describe."""
    with explaining_memory(len(inputs), (inputs.shape[2], inputs.shape[1]), "Lower --img-size."):
        batch = backend.predict(inputs, tasks, thresholds)
    label_types = {task: LABEL_TYPES.pick(backend.description.kind(task).labels) for task in tasks}
    return [
        {task: label_types[task].to_source(prediction, fit) for task, prediction in predictions.items()}
        for fit, predictions in zip(fits, batch, strict=True)
    ]


def predict_images(
    backend: Backend,
    images: Sequence[np.ndarray],
    preprocessing: Preprocessing,
    tasks: Sequence[str],
    thresholds: Thresholds,
    bgr: bool = False,
) -> list[Predictions]:
    """Preprocess and run one batch of (height, width, 3) uint8 images of any sizes. Coordinates are their pixels."""
    fits, inputs = zip(*(as_input(image, preprocessing, bgr) for image in images), strict=True)
    return predict_inputs(backend, np.stack(inputs) if len(inputs) > 1 else inputs[0][None], fits, tasks, thresholds)


def checked(description: Description, task: str, decoded: Any) -> Prediction:
    """Return what a task's head decoded, if that suits its label type."""
    label_type = LABEL_TYPES.pick(description.kind(task).labels)
    try:
        return label_type.check(decoded, description.class_names[task])
    except ValueError as error:
        raise UserError(f"`decode` of the head [{description.kinds[task]}] must return {error}.") from None
