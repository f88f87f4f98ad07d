"""The label type of classification tasks: one class id for an image, predicted as (classes,) probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from models.class_names import opposites
from models.heads.targets import NOT_LABELLED, Labels
from utils.labels.label_type import LABEL_TYPES, Annotation, Attribute, LabelType, Size, Task, check_vector, plot_counts
from utils.metrics.scores import Scores, score_classes


class ImageClass(LabelType):
    title = "whole-image labels"
    has_classes = True

    def read(self, annotation: Annotation, task: Task) -> int | None:
        return annotation.find_class(annotation.text)

    def renumber(self, label: int, new_ids: Sequence[int]) -> int:
        return new_ids[label]

    def stack(self, labels: Sequence[int], names: Sequence[str]) -> np.ndarray:
        return np.array(labels, int)

    def summary_rows(self, labels: Sequence[int], names: Sequence[str]) -> list[tuple[str, object]]:
        return list(zip(names, np.bincount(self.stack(labels, names), minlength=len(names)).tolist(), strict=True))

    def plot(self, axes: Any, labels: Sequence[int], names: Sequence[str]) -> None:
        plot_counts(axes, np.bincount(self.stack(labels, names), minlength=len(names)), names)

    def can_flip(self, names: Sequence[str]) -> bool:
        return not opposites(names)

    def collate(self, labels: Sequence[int | None], size: Size, names: Sequence[str]) -> np.ndarray:
        return np.array([NOT_LABELLED if label is None else label for label in labels], np.int64)

    def check(self, prediction: Any, names: Sequence[str]) -> np.ndarray:
        return check_vector(prediction, len(names))

    def as_label(self, prediction: np.ndarray) -> int:
        return int(prediction.argmax())

    def evaluate(
        self, labels: Sequence[int], predictions: Sequence[np.ndarray], task: Task, sizes: Sequence[Size], limit: int
    ) -> Scores:
        return score_classes(labels, [int(probabilities.argmax()) for probabilities in predictions], task.names)

    def summarise(self, prediction: np.ndarray, names: Sequence[str]) -> Attribute:
        return Attribute(names[int(prediction.argmax())], float(prediction.max()))

    def as_prediction(self, collated: np.ndarray, names: Sequence[str]) -> np.ndarray:
        return (np.arange(len(names)) == collated).astype(np.float32)


LABEL_TYPES.provide(Labels.CLASS, ImageClass())
