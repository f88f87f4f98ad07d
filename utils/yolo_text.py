"""Writing YOLO txt files."""

from collections.abc import Iterable, Sequence

import numpy as np

from models.structures.boxes import yolo_rows
from models.structures.fields import FIELDS
from models.structures.instances import Instances


def format_yolo(rows: Iterable[tuple[int, Sequence[float]]]) -> str:
    """Return the text of a label file, from pairs of a class id and corners as fractions of the image."""
    listed = list(rows)
    classes, boxes = np.array([label for label, _ in listed], int), np.array([box for _, box in listed], float)
    return "".join(f"{row}\n" for row in yolo_rows(classes, boxes))


def format_objects(objects: Instances, size: tuple[int, int], scores: bool = False) -> dict[str, str]:
    """Return the label files' texts for an image of (width, height), whose objects are in fractions of it.

    A row has room for one field. So there is a text for each field that YOLO has a form for, by the field's name, or
    else one of box rows, under "boxes". `scores` adds each object's score to its row.
    """
    files = {name: rows for name in objects.registered() if (rows := FIELDS[name].to_yolo(objects, size)) is not None}
    ends = ["\n"] * len(objects)
    if scores and objects.scores is not None:
        ends = [f" {score:.5f}\n" for score in objects.scores]
    files = files or {"boxes": yolo_rows(objects.classes, objects.boxes)}
    return {name: "".join(row + end for row, end in zip(rows, ends, strict=True)) for name, rows in files.items()}
