"""The `LabelType` interface, `register_label_type`, and the `Task` whose labels are of one type."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from models.errors import UserError
from models.heads.targets import Labels
from models.registry import Registry, Thing, check_overrides
from models.structures.instances import Instances
from utils.geometry import Fit
from utils.metrics.scores import Scores

Size = tuple[int, int]

MAX_BARS = 60


@dataclass
class Task:
    """One dataset, as a run knows it.

    Attributes:
        names: its class names.
        labels: the name of its label type.
        image_ids, category_ids: the validation set's own COCO ids, by image path and by class name.
        formats: the readers of its splits.
        fields: the registered fields that were read for its objects, each with its `Metadata` or None.
        metadata: whatever its label type's `prepare` noted about the whole dataset.
        image_names: by path, each validation image's path within the dataset, for results that are shared.
    """

    name: str
    names: list[str]
    labels: str = Labels.BOXES
    weight: float = 1.0
    image_ids: dict[str, int | str] = field(default_factory=dict)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    formats: tuple[str, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    metadata: Any = None
    image_names: dict[str, str] = field(default_factory=dict)

    @property
    def label_type(self) -> "LabelType":
        return LABEL_TYPES.pick(self.labels)

    @property
    def is_detection(self) -> bool:
        """Whether its labels are objects. Every other task has one label for each image."""
        return self.labels == Labels.BOXES

    @property
    def is_dense(self) -> bool:
        """Whether its labels have a place in the image, as boxes and regions do and a class of the whole does not."""
        return self.is_detection or self.label_type.overrides("warp")


class Annotation(NamedTuple):
    """What a dataset's files say about one image.

    Attributes:
        path, size: the image, and its upright (width, height) in pixels.
        origin: the label file and line, for messages.
        text: its cell in a CSV of image-level labels, or the name of its class folder. Empty in a dataset of boxes.
        objects: in a dataset of boxes, its repaired objects in its pixels. Otherwise there are none.
        find_class: from a name to its class id in the task. An unknown name is reported, and gives None.
        label: its `Record.label`, for a label type that has a reader of its own.
    """

    path: str
    size: Size
    origin: str
    text: str
    objects: Instances
    find_class: Callable[[str], int | None]
    label: Any = None


class Attribute(NamedTuple):
    """An image-level prediction in brief: its text, its score or NaN, and any number or numbers that it stands for."""

    label: str
    score: float = math.nan
    value: float | list[float] | None = None

    def to_json(self) -> dict[str, Any]:
        if self.value is not None:
            return {"label": self.label, "value": self.value}
        return {"label": self.label} | ({} if math.isnan(self.score) else {"score": round(self.score, 5)})


class LabelType:
    """A type of label that an image has for one task. A head names its type in `HeadKind.labels`.

    A new type needs `read`, `collate`, `score`, `ranked_by` and `summarise`. A *label* is what `read` returns: a
    number, string or array. A *prediction* is what the head's `decode` returns. Sizes are (width, height) in pixels.

    Attributes:
        title: what messages call such labels.
        reads_boxes: whether they are made from a dataset of boxes. Otherwise they come from a CSV or class folders.
        has_reader: whether they come from a reader that names this type in its `Listing`, and from no other.
        can_add_classes: whether a head can gain classes from a dataset that does not label its old ones.
        stored_types: the names of the project's classes among its labels, which a cached index may hold.
        has_classes: whether the task takes the dataset's class names. Otherwise it has the head's, unnamed.
        ranked_by: the scores that choose best.pt, if not all. Each runs up to 100, which is best.
        json_key: the key of a line in detections.jsonl that `to_json` is written under, by task.
    """

    title: ClassVar[str] = "labels of its own type"
    reads_boxes: ClassVar[bool] = False
    has_reader: ClassVar[bool] = False
    can_add_classes: ClassVar[bool] = True
    stored_types: ClassVar[tuple[str, ...]] = ()
    has_classes: ClassVar[bool] = False
    ranked_by: ClassVar[tuple[str, ...]] = ()
    json_key: ClassVar[str] = "predictions"

    # ---- Reading ----

    def prepare(self, task: Task, texts: Sequence[str]) -> None:
        """Set `task.names` or `task.metadata` before any `read`, given the texts of all images."""

    def read(self, annotation: Annotation, task: Task) -> Any:
        """Return one image's label, in its pixels, or None if it has none. Raise `UserError` for a malformed one."""
        raise NotImplementedError

    def renumber(self, label: Any, new_ids: Sequence[int]) -> Any:
        """Return a label with each class id replaced by its entry in `new_ids`.

        With it, a dataset can train a head that has its classes in another order. Without it, the head is rebuilt.
        """
        raise NotImplementedError

    def stack(self, labels: Sequence[Any], names: Sequence[str]) -> Any:
        """Return all training labels in the form that `HeadKind.fit` takes."""
        return labels

    def summary_rows(self, labels: Sequence[Any], names: Sequence[str]) -> list[tuple[str, object]]:
        """Return the rows that describe one split's labels in the table before training."""
        return []

    def plot(self, axes: Any, labels: Sequence[Any], names: Sequence[str]) -> None:
        """Chart the training labels on matplotlib axes, for `--check`."""
        axes.set_visible(False)

    # ---- Warping and collating ----

    def warp(self, label: Any, matrix: np.ndarray, size: Size) -> Any:
        """Move a label through the (2, 3) affine map from its image's pixels to a training input of this size.

        Return None if the label is lost, as when it leaves the input. The image then counts as not labelled.
        """
        return label

    def can_flip(self, names: Sequence[str]) -> bool:
        """Return whether the task's images may be flipped left to right."""
        return True

    def collate(self, labels: Sequence[Any], size: Size, names: Sequence[str]) -> np.ndarray:
        """Build a batch's (batch, ...) `HeadTargets.labels` from warped labels. Other tasks' images have None."""
        raise NotImplementedError

    # ---- Predictions ----

    def check(self, prediction: Any, names: Sequence[str]) -> Any:
        """Return what a head decoded, or raise ValueError with what it should have been."""
        return prediction

    def to_source(self, prediction: Any, fit: Fit) -> Any:
        """Move a prediction from the input's pixels back to those of the source image that `fit` describes."""
        return prediction

    def reorder(self, prediction: Any, new_ids: np.ndarray, classes: int) -> Any:
        """Renumber a prediction's classes for a dataset of so many. `new_ids` has -1 for those that it lacks.

        If the type `has_classes`, the default takes an array with the classes on its first axis.
        """
        if not self.has_classes:
            return prediction
        reordered = np.zeros((classes, *np.shape(prediction)[1:]))
        reordered[new_ids[new_ids >= 0]] = prediction[new_ids >= 0]
        return reordered

    def as_label(self, prediction: Any) -> Any:
        """Turn a teacher's prediction into a label, against which its student is scored."""
        return prediction

    def doubt(self, prediction: Any, names: Sequence[str]) -> float:
        """Return how unsure a prediction is, for `detect.py --pick`. By default 1 - its score, which may be NaN."""
        return 1 - self.summarise(prediction, names).score

    # ---- Scoring ----

    def score(self, labels: Sequence[Any], predictions: Sequence[Any], names: Sequence[str]) -> Mapping[str, float]:
        """Return the task's scores by name, from each validation image's label and prediction."""
        return {}

    def evaluate(
        self, labels: Sequence[Any], predictions: Sequence[Any], task: Task, sizes: Sequence[Size], limit: int
    ) -> Scores:
        """Return the task's `Scores`. Override it instead of `score` to give scores by class or a confusion matrix.

        `sizes` are the images', and `limit` is how many detections of a class count in one.
        """
        scores = self.score(labels, predictions, task.names) if labels else {}
        overall = {name: float(value) for name, value in scores.items()}
        return Scores(task.names, overall, {}, np.full(len(task.names), len(labels)), np.zeros((0, 0), int))

    # ---- Drawing and writing ----

    def summarise(self, prediction: Any, names: Sequence[str]) -> Attribute:
        """Return a prediction in brief. That is drawn as a caption, and written to JSON and CSV."""
        raise NotImplementedError

    def draw(self, image: np.ndarray, prediction: Any, names: Sequence[str]) -> None:
        """Draw a prediction on the (height, width, 3) uint8 RGB image that it covers, in place."""

    def to_json(self, prediction: Any, names: Sequence[str]) -> Any:
        """Return JSON values or arrays to write beside the summary, or None."""
        return None

    def to_file(self, prediction: Any, names: Sequence[str]) -> tuple[str, bytes] | None:
        """Return the suffix and contents of the label file that `--save-txt` writes, or None if there is none."""
        return None

    def as_prediction(self, collated: np.ndarray, names: Sequence[str]) -> Any:
        """Turn one image's row of `collate` into the prediction of a perfect head, so that labels can be drawn."""
        return collated

    def label_as_prediction(self, label: Any, size: Size, names: Sequence[str]) -> Any:
        """Do so for a label as it was read, in an image of this size. None if `warp` loses it."""
        warped = self.warp(label, np.eye(2, 3), size)
        return None if warped is None else self.as_prediction(self.collate([warped], size, names)[0], names)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(LabelType, method)


LABEL_TYPES: Registry[LabelType] = Registry("label type", __name__)


def register_label_type(name: str) -> Callable[[Thing], Thing]:
    """Decorate a `LabelType` subclass, which a head then picks with `labels = "name"`."""

    def instance(kind: Any) -> LabelType:
        if not (isinstance(kind, type) and issubclass(kind, LabelType)):
            raise UserError(f"The label type '{name}' needs a subclass of multiyolo.LabelType.")
        label_type = kind()
        needed = ["read", "collate", "summarise", "evaluate" if label_type.overrides("evaluate") else "score"]
        missing = [f"`{method}`" for method in needed if not label_type.overrides(method)]
        if not kind.ranked_by or isinstance(kind.ranked_by, str):
            missing.append("a tuple as `ranked_by`")
        if missing:
            raise UserError(f"The label type '{name}' needs {', '.join(missing)}.")
        check_overrides(label_type, LabelType, {"collate": np.ndarray, "score": Mapping, "summarise": Attribute})
        return label_type

    return LABEL_TYPES.decorator(name, instance)


def check_vector(prediction: Any, length: int) -> np.ndarray:
    """Return a prediction as a (length,) array, or raise ValueError."""
    if np.size(prediction) != length:
        raise ValueError(f"an array of {length}, as its `classes` says, not of {np.size(prediction)}")
    return np.ravel(prediction)


def plot_counts(axes: Any, counts: np.ndarray, names: Sequence[str]) -> None:
    """Draw a bar for each of the commonest classes, from their (classes,) counts."""
    from models.charts import name_ticks  # matplotlib is slow to import, and detection needs none.

    shown = np.sort(np.argsort(-counts, kind="stable")[:MAX_BARS])
    axes.bar_label(axes.barh(range(len(shown)), counts[shown]), padding=2)
    axes.set(title="Training labels per class", ylim=(len(shown) - 0.5, -0.6))
    name_ticks(axes.yaxis, [names[row] for row in shown])
