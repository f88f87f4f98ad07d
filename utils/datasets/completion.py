"""Completing datasets: each image keeps its labels, and gets the model's for the tasks that do not label it."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from models.class_names import class_keys
from models.errors import UserError
from models.files import atomic_write, read_bytes, write_text
from models.structures.boxes import pairwise_iou
from models.structures.fields import FIELDS, Metadata
from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.datasets.fields import describe_from_labels, drop_field, optional_fields
from utils.datasets.formats.writing import Completed, Splits, write_image_labels, write_labels
from utils.datasets.records import ANY_CLASS, CLASS, TASK, Data, Sample
from utils.images import UnreadableImageError
from utils.tables import format_csv

log = logging.getLogger("multiyolo")

COMPLETED_FILES = (
    "data.yaml",
    "tasks.yaml",
    "classes.txt",
    "review.csv",
    "images",
    "labels",
    "annotations",
    "image_labels",
)
SAME_OBJECT_IOU = 0.7

MetadataByClass = dict[str, dict[int, Any]]


class Labeller(Protocol):
    """The part of `Detector` that completing needs."""

    metadata: dict[str, dict[str, Any]]

    @property
    def detection_classes(self) -> dict[str, list[str]]: ...
    def __call__(self, images: str) -> Any: ...


def read_every_label(arguments: Sequence[str], class_names: Mapping[str, Sequence[str]]) -> tuple[Datasets, Data]:
    """Read datasets with all their labels, whatever a model's heads could use. `class_names` are that model's.

    Returns the training and validation splits, and the tasks that have a test split, with that as their `val`.
    """
    options: dict[str, Any] = {"class_names": class_names, "fields": dict.fromkeys(optional_fields(), ())}
    datasets = Datasets(arguments, as_written=True, **options)
    for task in datasets.checked().tasks:
        if task.label_type.has_reader:
            raise UserError(
                f"--complete copies boxes and whole-image labels, and '{task.name}' has {task.label_type.title}."
            )
    describe_from_labels(datasets.data)
    tests = Datasets(arguments, training=False, split="test", as_written=True, **options)
    kept = {task.name: task.fields for task in datasets.data.tasks}
    for index, task in enumerate(tests.data.tasks):
        for field in task.fields.keys() - kept[task.name].keys():
            if FIELDS[field].self_describing:
                drop_field(tests.data.val, index, field)
    labelled = {tests.data.tasks[task].name for sample in tests.data.val for task in _tasks_with_labels(sample)}
    for spec in tests.spec.tasks:
        errors = tests.reports[spec.name].errors
        if errors and spec.name in labelled:
            raise UserError(errors[0])
        if errors and spec.test:  # Many a test split is published without its labels.
            log.warning("The test split of task %s gives no labels. %s", spec.name, errors[0])
    return datasets, tests.data


def complete_labels(detector: Labeller, data: Data, folder: Path, test: Data | None = None) -> int:
    """Write one dataset of all classes, and a review.csv of labels to check. Returns the number of boxes added.

    `test` has the test split as its `val`.
    """
    sources = {"train": (data, data.train), "val": (data, data.val)}
    if test and test.val:
        sources["test"] = test, test.val
    tasks = [*data.tasks, *(test.tasks if test else ())]
    name_lists = [task.names for task in tasks if task.is_detection] + [*detector.detection_classes.values()]
    class_key = class_keys(*name_lists)
    by_key: dict[str, str] = {}
    for name in chain(*name_lists):
        by_key.setdefault(class_key(name), name)
    names = list(by_key.values())
    ids = {key: index for index, key in enumerate(by_key)}

    def class_id(name: str) -> int:
        return ids[class_key(name)]

    # A split's files may not name all classes of their task, and it is labelled for the others too.
    task_classes: dict[str, dict[str, None]] = defaultdict(dict)
    for task in tasks:
        task_classes[task.name] |= dict.fromkeys(task.names)
    metadata = _metadata_by_class(detector, sources.values(), class_id)
    splits: dict[str, list[Completed]] = {split: [] for split in sources}
    for split, (source, samples) in sources.items():
        (folder / "images" / split).mkdir(parents=True)
        for sample, name in zip(tqdm(samples, split, disable=None), _unique_names(samples), strict=True):
            try:
                result = detector(sample.path)
            except UnreadableImageError as error:
                log.warning("Skipped %s", error)
                continue
            labels = _labels(source, sample, class_id, metadata)
            covered = {class_id(label) for task in sample.labelled for label in task_classes[source.tasks[task].name]}
            objects, added = _completed(labels, _detected(result, sample, class_id, metadata), covered)
            with atomic_write(folder / "images" / split / name) as file:
                file.write(read_bytes(sample.path))
            splits[split].append(Completed(name, sample.size, objects, added, _image_labels(source, sample)))
    write_labels(splits, names, metadata, folder)
    if classes := {task.name: list(task_classes[task.name]) for task in tasks if not task.is_detection}:
        write_image_labels(splits, classes, folder)
    write_text(folder / "review.csv", format_csv(_review_rows(splits, names)))
    given = Counter(part for images in splits.values() for image in images for added in image.added for part in added)
    for part in sorted(given.keys() - {"box"}):
        log.info("The model gave its %s to %d objects.", part, given[part])
    return given["box"]


def _tasks_with_labels(sample: Sample) -> set[int]:
    return {*sample.labels[:, TASK].astype(int).tolist(), *sample.image_labels}


def _review_rows(splits: Splits, names: Sequence[str]) -> Iterator[Sequence[object]]:
    """Yield review.csv's header, and a row for each object that the model gave something or that is ignored."""
    yield "image", "row", "class", "origin", "score"
    for split, images in splits.items():
        for image in images:
            for row, (*_, score, label) in enumerate(image.objects.to_rows().tolist()):
                cells = f"images/{split}/{image.name}", row + 1, "" if label == ANY_CLASS else names[int(label)]
                if added := image.added[row]:
                    suffix = "" if "box" in added else " " + " and ".join(added)
                    yield *cells, f"model-labelled{suffix}", round(score, 3)
                elif image.objects.ignored[row]:
                    yield *cells, "crowd or difficult", ""


def _metadata_by_class(
    detector: Labeller, sources: Iterable[tuple[Data, Sequence[Sample]]], class_id: Callable[[str], int]
) -> MetadataByClass:
    """Return the metadata of each field for each class that has the field. A dataset's outranks the model's."""
    by_class: MetadataByClass = defaultdict(dict)
    for data, samples in sources:
        with_fields = (labelled for sample in samples if sample.fields for labelled in _fields_by_class(sample))
        for field, task, label in dict.fromkeys(with_fields):
            name = data.tasks[task].names[label]
            stated: Any = _columns(field, data.tasks[task].fields.get(field))
            earlier: Any = stated and by_class[field].setdefault(class_id(name), stated)
            if stated and earlier.order_in(stated) is None:
                problem = f"Task '{data.tasks[task].name}' gives the class '{name}' other {field} than another dataset"
                raise UserError(f"{problem}, and one copy cannot hold both. Complete each dataset on its own.")
    for head, names in detector.detection_classes.items():
        for field, metadata in detector.metadata[head].items():
            for label in (metadata.classes or range(len(names))) if _columns(field, metadata) else ():
                by_class[field].setdefault(class_id(names[label]), metadata)
    return by_class


def _columns(field: str, metadata: Any) -> Any:
    """Return a field's metadata if its rows have columns in that order, and else None."""
    return None if FIELDS[field].self_describing else metadata


def _fields_by_class(sample: Sample) -> Iterator[tuple[str, int, int]]:
    """Yield a field's name, a task and a class id for each value that a sample's objects have."""
    for field, values in sample.objects.registered().items():
        for task, label in sample.labels[FIELDS[field].present(values)][:, [TASK, CLASS]].astype(int).tolist():
            yield field, task, label


def _labels(data: Data, sample: Sample, class_id: Callable[[str], int], metadata: MetadataByClass) -> Instances:
    """Return a sample's objects with the completed dataset's class ids, and each field's columns in its order."""
    objects = sample.objects[np.arange(len(sample.labels))]  # A copy.
    for row in np.flatnonzero(objects.classes != ANY_CLASS):
        task = data.tasks[int(sample.labels[row, TASK])]
        objects.classes[row] = label = class_id(task.names[objects.classes[row]])
        for field, values in objects.registered().items():
            if _columns(field, task.fields.get(field)) and FIELDS[field].present(values[row, None])[0]:
                order = metadata[field][label].order_in(task.fields[field])
                values[row, : len(order)] = values[row, order]
    return objects


def _image_labels(data: Data, sample: Sample) -> dict[str, str]:
    return {data.tasks[task].name: data.tasks[task].names[label] for task, label in sample.image_labels.items()}


def _detected(result: Any, sample: Sample, class_id: Callable[[str], int], metadata: MetadataByClass) -> Instances:
    """Return the model's objects as labels: in fractions of the image, and with the completed dataset's class ids."""
    detected: Instances = result.objects().scaled(np.divide(1, sample.size))
    detected = detected.replace(classes=np.array([class_id(detection.label) for detection in result.detections], int))
    fields = {field: _as_labels(result, detected, field, metadata[field]) for field in detected.registered()}
    return detected.replace(**fields)


def _completed(labels: Instances, detected: Instances, covered: Collection[int]) -> tuple[Instances, list[list[str]]]:
    """Return the image's labels followed by the model's objects, and for each what the model gave it.

    The model adds no object of the `covered` classes. Only objects that it gave something have scores.
    """
    kept_boxes = labels.boxes[labels.classes != ANY_CLASS]
    new_rows = []
    for row in np.argsort(-np.asarray(detected.scores), kind="stable"):
        box = detected.boxes[row, None]
        if pairwise_iou(box, kept_boxes).max(initial=0) < SAME_OBJECT_IOU and detected.classes[row] not in covered:
            kept_boxes = np.concatenate([kept_boxes, box])
            new_rows.append(row)

    objects = Instances.join([labels, detected[new_rows]])
    fields = list(detected.registered())
    added = []
    for row in range(len(objects)):
        filled = [field for field in fields if _fill_in(objects, row, field, detected)]
        if row < len(labels):
            added.append([FIELDS[field].attribute for field in filled])
        else:
            added.append(["box", *(FIELDS[field].attribute for field in fields if objects[row].has(field)[0])])
    return objects, added


def _fill_in(objects: Instances, row: int, field: str, detected: Instances) -> bool:
    """Give an object a field that it lacks, from the detection of its class in its place. Returns whether it did."""
    if objects.ignored[row] or objects[row].has(field)[0]:
        return False
    is_eligible = detected.has(field) & (detected.classes == objects.classes[row])
    overlaps = pairwise_iou(objects.boxes[row, None], detected.boxes)[0] * is_eligible
    if overlaps.max(initial=0) < SAME_OBJECT_IOU:
        return False
    matched = detected[int(overlaps.argmax())].over(objects.boxes[row, None]).fields()
    arrays = objects.fields()
    arrays[field][(slice(row, row + 1), *map(slice, matched[field].shape[1:]))] = matched[field]
    arrays["scores"][row] = np.fmin(arrays["scores"][row], matched["scores"][0])
    return True


def _as_labels(result: Any, detected: Instances, field: str, by_class: Mapping[int, Metadata]) -> np.ndarray:
    """Turn a predicted field into labels, with columns in each class's order. Rows whose columns differ are blank."""
    values = FIELDS[field].to_label(getattr(detected, field))
    if not by_class:
        return values
    labels = np.full_like(values, FIELDS[field].blank)
    for row, (detection, label) in enumerate(zip(result.detections, detected.classes.tolist(), strict=True)):
        if field in detection.fields and (order := by_class[label].order_in(result.metadata[detection.task][field])):
            labels[row, : len(order)] = values[row, order]
    return labels


def _unique_names(samples: Sequence[Sample]) -> Iterator[str]:
    taken: set[str] = set()
    for sample in samples:
        stem, suffix = os.path.splitext(os.path.basename(sample.path))
        while stem.casefold() in taken:
            stem += f"-{len(taken)}"
        taken.add(stem.casefold())
        yield stem + suffix
