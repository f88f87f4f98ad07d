"""A run's training images in their order, so that it can resume at the same step though some are lost."""

import os
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from utils.datasets.records import Sample


def write_image_list(samples: Sequence[Sample]) -> str:
    """Return `detection tasks;image-level tasks;taught tasks;file name` for each sample, joined by slashes."""
    return "/".join(map(_entry, samples))


def follow_image_list(image_list: str, available: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples in the list's order, with a lost one for each that is gone, and the unlisted samples."""
    by_entry: dict[str, deque[Sample]] = defaultdict(deque)
    for sample in available:
        by_entry[_entry(sample)].append(sample)
    samples = [by_entry[entry].popleft() if by_entry[entry] else _lost(entry) for entry in image_list.split("/")]
    return samples, [sample for left in by_entry.values() for sample in left]


def _entry(sample: Sample) -> str:
    tasks = (",".join(map(str, group)) for group in (sample.labelled, sample.image_labels, sample.taught))
    return ";".join([*tasks, os.path.basename(sample.path)])


def _lost(entry: str) -> Sample:
    *tasks, name = entry.split(";", 3)
    labelled, image_level, taught = (tuple(int(task) for task in group.split(",") if task) for group in tasks)
    return Sample(name, (0, 0), np.zeros((0, 7), np.float32), labelled, dict.fromkeys(image_level, 0), taught=taught)
