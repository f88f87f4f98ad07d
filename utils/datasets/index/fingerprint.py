"""A short hash of each task's data, by which two runs can tell whether they saw the same."""

import hashlib
import os

import numpy as np

from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.records import TASK, Data, Sample


def fingerprints(data: Data) -> dict[str, str]:
    """Return each task's hash of its class names and, in each split, every image's file name, size and labels.

    Moving a dataset keeps its hash. Pixels are left out, since reading them all would delay a large run.
    """
    hashes = {}
    for index, task in enumerate(data.tasks):
        splits = [sorted(_digest(s, index) for s in split if s.is_labelled(index)) for split in (data.train, data.val)]
        hashes[task.name] = hashlib.sha256(repr((task.names, splits)).encode()).hexdigest()[:16]
    return hashes


def _digest(sample: Sample, task: int) -> bytes:
    try:
        file_size: int | None = os.stat(sample.path).st_size
    except OSError:  # The step that needs a lost file reports it.
        file_size = None
    rows = sample.labels
    if task or sample.labelled != (0,):
        rows = rows[rows[:, TASK] == task]
        rows[:, TASK] = 0
    objects = rows.tobytes() + (_field_bytes(sample.objects_of(task)) if sample.fields else b"")
    label = np.asarray(sample.image_labels[task]).tolist() if task in sample.image_labels else []
    summary = os.path.basename(sample.path), sample.size, file_size, label
    return hashlib.sha256(repr(summary).encode() + objects).digest()


def _field_bytes(objects: Instances) -> bytes:
    return b"".join(FIELDS[name].to_bytes(values) for name, values in sorted(objects.registered().items()))
