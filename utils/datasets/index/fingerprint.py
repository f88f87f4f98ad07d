"""A short hash of each task's data, by which two runs can tell whether they saw the same."""

import hashlib
import os

import numpy as np

from models.structures.instances import Instances
from utils.datasets.records import TASK, Data, Sample
from utils.datasets.summary import is_labelled


def fingerprints(data: Data) -> dict[str, str]:
    """Of the class names and, in each split, every image's file name, size and labels. Moving a dataset keeps them.

    Pixels are left out, since reading them all would hold up the start of a large run.
    """
    found = {}
    for index, task in enumerate(data.tasks):
        splits = [sorted(_digest(s, index) for s in split if is_labelled(s, index)) for split in (data.train, data.val)]
        found[task.name] = hashlib.sha256(repr((task.names, splits)).encode()).hexdigest()[:16]
    return found


def _digest(sample: Sample, task: int) -> bytes:
    try:
        file_size: int | None = os.stat(sample.path).st_size
    except OSError:  # The step that needs a lost file reports it.
        file_size = None
    rows = sample.labels
    if task or sample.labelled != (0,):
        rows = rows[rows[:, TASK] == task]
        rows[:, TASK] = 0
    objects = rows.tobytes() + (_of_details(sample.objects_of(task)) if sample.details else b"")
    label = np.asarray(sample.attributes[task]).tolist() if task in sample.attributes else []
    about = os.path.basename(sample.path), sample.size, file_size, label
    return hashlib.sha256(repr(about).encode() + objects).digest()


def _of_details(objects: Instances) -> bytes:
    """Empty for a task that has neither masks nor keypoints."""
    parts = [] if objects.keypoints is None else [objects.keypoints[objects.keypoints[..., 2] > 0].tobytes()]
    for outline in filter(None, () if objects.outlines is None else objects.outlines):
        parts += [*(polygon.tobytes() for polygon in outline.polygons), *(rle["counts"] for rle, _ in outline.patches)]
    return b"".join(parts)
