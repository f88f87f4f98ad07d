"""A run's training images in their order, so that it can resume at the same step though some are lost."""

import os
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from utils.datasets.records import Sample


def write_image_list(samples: Sequence[Sample]) -> str:
    """For each image, `tasks of boxes;tasks of the whole image;file name`, joined by slashes."""
    return "/".join(map(_entry, samples))


def follow_image_list(roster: str, found: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The roster's samples, with a lost one for each that was not found; and those that it does not have."""
    by_entry: dict[str, deque[Sample]] = defaultdict(deque)
    for sample in found:
        by_entry[_entry(sample)].append(sample)
    samples = [by_entry[entry].popleft() if by_entry[entry] else _lost(entry) for entry in roster.split("/")]
    return samples, [sample for left in by_entry.values() for sample in left]


def _entry(sample: Sample) -> str:
    tasks = (",".join(map(str, own)) for own in (sample.labelled, sample.image_labels))
    return ";".join([*tasks, os.path.basename(sample.path)])


def _lost(entry: str) -> Sample:
    *tasks, name = entry.split(";", 2)
    labelled, whole = (tuple(int(task) for task in own.split(",") if task) for own in tasks)
    return Sample(name, (0, 0), np.zeros((0, 7), np.float32), labelled, dict.fromkeys(whole, 0))
