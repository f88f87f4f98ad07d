"""What teachers find in a run's images: the classes that they can teach, and labels to score their students against."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from models.errors import UserError
from models.graph.description import Description
from models.heads.predictions import Thresholds
from models.structures.fields import in_column_orders
from models.structures.instances import Instances
from utils.datasets.records import Data, Sample
from utils.datasets.summary import unlabelled_classes
from utils.evaluation.validation import limit_per_class, predict_samples
from utils.inference.backends.backend import Predictions
from utils.metrics.scores import Scores
from utils.training.distributed.ranks import Ranks
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")

# A class is rare if its teacher finds it less often than this, in at most so many of its training images.
MIN_FOUND, MAX_SURVEYED = 5, 2000


def agreement_name(task: str) -> str:
    """Return the key of a task's agreement among a run's scores."""
    return f"{task}/agreement"


def taught_classes(teachers: Sequence[Teacher], data: Data) -> dict[str, list[int]]:
    """Return, by task, the ids of the classes that only its teacher teaches."""
    return {
        task.name: sorted(teacher.shared_classes(task.names).keys() & unlabelled_classes(data, task))
        for teacher, task in zip(teachers, data.taught, strict=True)
    }


class Agreement:
    """Scores each task against its teacher's confident predictions on the held-out images, as if they were labels.

    Only the classes without labels count. The teachers must be open, and all ranks must build this together.

    Attributes:
        scored: the names of the scores, for the tasks whose teachers found anything there.
    """

    def __init__(self, teachers: Sequence[Teacher], student: Description, data: Data, ranks: Ranks) -> None:
        self._teachers, self._student, self._data, self._ranks = teachers, student, data, ranks
        self._classes = taught_classes(teachers, data)
        self._labels: dict[int, dict[int, Any]] = {}
        for index, task in enumerate(data.taught):
            images = [number for number, sample in enumerate(data.val) if index in sample.taught]
            labels = self._label(index, [data.val[number] for number in images])
            if self._count(index, list(labels.values())).any():
                self._labels[index] = {images[position]: label for position, label in labels.items()}
            elif images:
                log.warning(
                    "The teacher of %s finds nothing in the held-out images, so agreement is not scored.", task.name
                )
        self.scored = [agreement_name(data.taught[index].name) for index in self._labels]

    def score(self, predictions: Mapping[int, Predictions], thresholds: Thresholds) -> dict[str, Scores]:
        """Score the student's predictions, which are by index into `data.val`."""
        scores = {}
        for index, labels in self._labels.items():
            task, images = self._data.taught[index], sorted(labels.keys() & predictions.keys())
            scores[agreement_name(task.name)] = task.label_type.evaluate(
                [labels[image] for image in images],
                [predictions[image][task.name] for image in images],
                task,
                [self._data.val[image].size for image in images],
                limit_per_class(thresholds),
            )
        return scores

    def rare_classes(self, may_forget: bool) -> dict[str, list[str]]:
        """Return and log, by task, the classes that the training images hardly show, and so cannot teach.

        A run on labels is refused if they show nothing at all of a head that it is to keep, unless it `may_forget`.
        """
        rare = {}
        for index, (teacher, task) in enumerate(zip(self._teachers, self._data.taught, strict=True)):
            if not (classes := self._classes[task.name]):
                continue
            samples = [sample for sample in self._data.train if index in sample.taught and not sample.is_lost]
            samples = samples[:: -(-len(samples) // MAX_SURVEYED) or 1]
            counts = self._count(index, list(self._label(index, samples).values()))
            if teacher.is_start and self._data.tasks and not counts.any() and not may_forget:
                raise UserError(
                    f"Task {task.name} would be forgotten: {teacher.model.name} finds none of its classes in the "
                    "images. Give --unlabelled images that show them. To let them go, add --forget."
                )
            rare[task.name] = [task.names[number] for number in classes if counts[number] < MIN_FOUND]
            if rare[task.name]:
                log.warning(
                    "Task %s: in %d images its teacher finds %d of %d classes fewer than %d times. They will fade or "
                    "not be learnt, unless --unlabelled shows them: %s.",
                    *(task.name, len(samples), len(rare[task.name]), len(classes), MIN_FOUND),
                    ", ".join(rare[task.name]),
                )
        return rare

    def _label(self, index: int, samples: Sequence[Sample]) -> dict[int, Any]:
        """Return a teacher's labels in the student's classes and columns, by index into `samples`."""
        teacher, task, ranks = self._teachers[index], self._data.taught[index], self._ranks
        shard = predict_samples(
            teacher.model.backend,
            samples,
            [teacher.head],
            teacher.preprocessing(self._student),
            Thresholds(),
            shard=(ranks.rank, ranks.count),
            title=f"Running the teacher of {task.name}",
        )
        new_ids = np.full(len(teacher.names), -1)
        for number, own in teacher.shared_classes(task.names).items():
            new_ids[own] = number if number in self._classes[task.name] else -1
        orders, labels = teacher.shared_fields(self._student), {}
        for position, predictions in shard.items():
            prediction = task.label_type.reorder(predictions[teacher.head], new_ids, len(task.names))
            if isinstance(prediction, Instances):
                prediction = in_column_orders(prediction, orders)
            labels[position] = task.label_type.as_label(prediction)
        return dict(pair for part in ranks.gather(labels) for pair in part.items())

    def _count(self, index: int, labels: Sequence[Any]) -> np.ndarray:
        """Return the (classes,) counts of a task's labels."""
        task = self._data.taught[index]
        rows = dict(task.label_type.summary_rows(labels, task.names))
        return np.array([rows[name] for name in task.names])
