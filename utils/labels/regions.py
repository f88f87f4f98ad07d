"""The label type of semantic tasks: a class for each pixel. A label is a `MaskFile`, and a prediction `Regions`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from models.class_names import opposites
from models.errors import UserError
from models.fonts import legible
from models.heads.targets import Labels
from models.structures.regions import NO_CLASS, Regions
from models.structures.rle import encode_runs
from utils.drawing.tags import class_colour, make_tag, paste_column, text_height
from utils.geometry import Fit, by_centres
from utils.images import probe_image
from utils.labels.label_type import LABEL_TYPES, Annotation, Attribute, LabelType, Size, Task, plot_counts
from utils.labels.mask_file import MaskFile
from utils.metrics.scores import Scores, mean

# A mask of another size than its image is taken as resized if their shapes differ by less than this share.
MAX_ASPECT_ERROR = 0.02
OPACITY = 0.5
MAX_LEGEND_ROWS = 12
# Labels are drawn from a map of at most this side.
MAX_DRAWN_SIDE = 1024

# Comparing models scores each image hundreds of times, so its counts of (label, prediction) pairs are kept.
_PAIRS: WeakKeyDictionary[Regions, tuple[object, np.ndarray]] = WeakKeyDictionary()


class SemanticRegions(LabelType):
    title = "mask images"
    has_reader = has_classes = True
    can_add_classes = False
    ranked_by = ("mIoU",)
    json_key = "regions"
    stored_types = ("MaskFile",)

    # ---- Reading ----

    def read(self, annotation: Annotation, task: Task) -> MaskFile:
        """Align the mask with its image, or refuse it."""
        mask, size = annotation.label, annotation.size
        if _has_same_shape(mask.size, size):
            return replace(mask, image_size=size)
        if _has_same_shape(mask.size[::-1], size) and (orientation := probe_image(annotation.path).orientation) > 4:
            return replace(mask, size=mask.size[::-1], image_size=size, orientation=orientation)
        raise UserError(
            f"{mask.path} is {mask.size[0]} x {mask.size[1]} pixels, and so cannot be the mask of {annotation.path}, "
            f"which is {size[0]} x {size[1]}."
        )

    def renumber(self, label: MaskFile, new_ids: Sequence[int]) -> MaskFile:
        return replace(label, classes=tuple(NO_CLASS if old == NO_CLASS else new_ids[old] for old in label.classes))

    def stack(self, labels: Sequence[MaskFile | Regions], names: Sequence[str]) -> np.ndarray:
        """Return each class's number of pixels."""
        totals = np.zeros(len(names), np.int64)
        for label, count in (pair for each in labels for pair in each.counts.items() if pair[0] != NO_CLASS):
            totals[label] += count
        return totals

    def summary_rows(self, labels: Sequence[MaskFile | Regions], names: Sequence[str]) -> list[tuple[str, object]]:
        """Count the images that show each class, and the pixels that have none."""
        ignored = sum(label.counts.get(NO_CLASS, 0) for label in labels)
        share = 100 * ignored / max(ignored + self.stack(labels, names).sum(), 1)
        return [*zip(names, _images_by_class(labels, names).tolist(), strict=True), ("(% of pixels ignored)", share)]

    def plot(self, axes: Any, labels: Sequence[MaskFile], names: Sequence[str]) -> None:
        plot_counts(axes, _images_by_class(labels, names), names)
        axes.set(title="Training images that show each class")

    # ---- Warping and collating ----

    def warp(self, label: MaskFile, matrix: np.ndarray, size: Size) -> np.ndarray:
        """Return the (height, width) int16 classes of the input's pixels. Its padding has none."""
        matrix = by_centres(matrix * (*np.divide(label.image_size, label.size), 1))
        return cv2.warpAffine(label.class_map(), matrix, size, flags=cv2.INTER_NEAREST, borderValue=(NO_CLASS,))

    def can_flip(self, names: Sequence[str]) -> bool:
        return not opposites(names)

    def collate(self, labels: Sequence[np.ndarray | None], size: Size, names: Sequence[str]) -> np.ndarray:
        maps = np.full((len(labels), size[1], size[0]), NO_CLASS, np.int16)
        for index, label in enumerate(labels):
            if label is not None:
                maps[index] = label
        return maps

    # ---- Predictions ----

    def check(self, prediction: Any, names: Sequence[str]) -> Regions:
        if not isinstance(prediction, Regions):
            raise ValueError("`Regions`")
        return prediction

    def to_source(self, prediction: Regions, fit: Fit) -> Regions:
        (left, top), (width, height), (_, rows, columns) = fit.offset, fit.scaled, prediction.levels.shape
        across, down = columns / fit.canvas[0], rows / fit.canvas[1]
        window = left * across, top * down, (left + width) * across, (top + height) * down
        return replace(prediction, window=window, size=fit.source)

    def reorder(self, prediction: Regions, new_ids: np.ndarray, classes: int) -> Regions:
        return replace(prediction, classes=new_ids[prediction.classes])

    # ---- Scoring ----

    def evaluate(
        self, labels: Sequence[Any], predictions: Sequence[Regions], task: Task, sizes: Sequence[Size], limit: int
    ) -> Scores:
        """Score mIoU and pixel accuracy from one confusion table of all pixels, each mask's at its own size.

        A class that no label has is left out of the mean.
        """
        classes = len(task.names)
        confusion = np.zeros((classes + 1, classes + 1), np.int64)  # NO_CLASS indexes the last row and column.
        for label, prediction in zip(labels, predictions, strict=True):
            truths, answers, counts = _count_pairs(label, prediction)
            confusion[truths, answers] += counts
        confusion[NO_CLASS] = 0
        right, counts = 100 * confusion.diagonal()[:classes], confusion.sum(1)[:classes]
        with np.errstate(invalid="ignore"):
            unions = counts + confusion.sum(0)[:classes] - confusion.diagonal()[:classes]
            by_class = {"mIoU": np.where(counts > 0, right / unions, np.nan), "accuracy": right / counts}
            overall = {"mIoU": mean(by_class["mIoU"]), "accuracy": float(right.sum() / counts.sum())}
        table = confusion if confusion[:, NO_CLASS].any() else confusion[:classes, :classes]
        return Scores(task.names, overall, by_class, counts, table, ranked_by=self.ranked_by)

    # ---- Drawing and writing ----

    def summarise(self, prediction: Regions, names: Sequence[str]) -> Attribute:
        """Name the class that covers most."""
        return Attribute(next((names[label] for label in _largest_first(prediction)), ""))

    def doubt(self, prediction: Regions, names: Sequence[str]) -> float:
        return prediction.doubtful_share

    def draw(self, image: np.ndarray, prediction: Regions, names: Sequence[str]) -> None:
        """Tint each region, and list the largest in the top right corner. A class named `background` stays clear."""
        shown = [label for label in _largest_first(prediction) if names[label].strip("_").lower() != "background"]
        labels = replace(prediction, size=(image.shape[1], len(image))).class_map()
        colours = np.zeros((len(names) + 1, 3), np.uint8)
        colours[shown] = np.reshape([class_colour(1, label) for label in shown], (-1, 3))
        tinted = cv2.addWeighted(image, 1 - OPACITY, colours.take(labels, axis=0), OPACITY, 0)
        image[:] = cv2.copyTo(tinted, colours.any(1).view(np.uint8).take(labels), image.copy())
        tags = [
            make_tag(legible(names[label], f"class {label}"), class_colour(1, label), text_height(image))
            for label in shown[:MAX_LEGEND_ROWS]
        ]
        paste_column(image, tags[: len(image) // (2 * text_height(image))], image.shape[1], 0)

    def to_json(self, prediction: Regions, names: Sequence[str]) -> dict[str, Any]:
        """Return each class that has any pixels as COCO's compressed RLE."""
        flat = cv2.transpose(prediction.class_map()).ravel()  # Runs go down the columns.
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, len(flat))
        starts, classes = np.append(0, ends[:-1]), flat[ends - 1]
        return {
            names[label]: encode_runs(np.column_stack([starts, ends])[classes == label].ravel(), prediction.size)
            for label in np.unique(classes[classes != NO_CLASS]).tolist()
        }

    def to_file(self, prediction: Regions, names: Sequence[str]) -> tuple[str, bytes]:
        """Return a PNG of class ids, with 16 bits from 256 classes on."""
        labels: np.ndarray = prediction.class_map().astype(np.uint8 if len(names) < 256 else np.uint16)
        return ".png", cv2.imencode(".png", labels)[1].tobytes()

    def as_prediction(self, collated: np.ndarray, names: Sequence[str]) -> Regions:
        step = math.ceil(max(collated.shape) / MAX_DRAWN_SIDE)
        cells = collated[step // 2 :: step, step // 2 :: step]
        classes, size = np.unique(cells), (collated.shape[1], len(collated))
        levels = (cells == classes[:, None, None]) * np.uint8(255)
        return Regions(levels, classes, (0, 0, size[0] / step, size[1] / step), size)


LABEL_TYPES.provide(Labels.REGIONS, SemanticRegions())


def _has_same_shape(first: Size, second: Size) -> bool:
    """Whether one size is the other's, scaled and rounded."""
    height = second[1] * first[0] / second[0]
    return abs(first[1] - height) <= max(MAX_ASPECT_ERROR * height, 1)


def _images_by_class(labels: Sequence[MaskFile | Regions], names: Sequence[str]) -> np.ndarray:
    shown = [label for each in labels for label in each.counts if label != NO_CLASS]
    return np.bincount(np.array(shown, int), minlength=len(names))


def _largest_first(regions: Regions) -> list[int]:
    counts = regions.counts
    return sorted(counts.keys() - {NO_CLASS}, key=counts.__getitem__, reverse=True)


def _count_pairs(label: MaskFile | Regions, prediction: Regions) -> np.ndarray:
    """Return (3, pairs): each labelled and predicted class that meet in a pixel, and in how many."""
    if prediction not in _PAIRS or _PAIRS[prediction][0] is not label:
        truth, answer = label.class_map(), replace(prediction, size=label.size).class_map()
        width = int(answer.max()) + 2
        counts = np.bincount(((truth.astype(np.int32) + 1) * width + answer + 1).ravel())
        (pairs,) = counts.nonzero()
        _PAIRS[prediction] = label, np.array([pairs // width - 1, pairs % width - 1, counts[pairs]])
    return _PAIRS[prediction][1]
