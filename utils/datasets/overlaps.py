"""Warning of tasks that seem to give one object different names."""

import logging
import re
from collections import Counter
from itertools import combinations

import numpy as np

from models.class_names import class_key
from models.structures.boxes import pairwise_iou
from utils.datasets.records import Data

log = logging.getLogger("multiyolo")

_SYNONYMS = (
    "person people pedestrian human man woman worker",
    "car automobile vehicle",
    "motorbike motorcycle",
    "bicycle bike",
    "aeroplane airplane plane aircraft",
    "sofa couch",
    "tvmonitor tv television",
    "truck lorry",
    "boat ship",
    "helmet hardhat",
)
SYNONYMS = {word: group.split()[0] for group in _SYNONYMS for word in group.split()}


def warn_of_overlaps(data: Data) -> None:
    """Warn of tasks that seem to name one object differently, since each would train the other to miss it."""
    tasks = [(index, task) for index, task in enumerate(data.tasks) if task.is_detection]
    for (first, task), (second, other) in combinations(tasks, 2):
        if frozenset((task.name, other.name)) not in data.overlaps:
            names = _classes_with_same_boxes(data, first, second) or _similar_names(task.names, other.names)
            if names:
                log.warning(
                    "Tasks %s and %s may overlap: '%s' and '%s' look like the same objects. "
                    "If they are, put `overlaps: [[%s, %s]]` in a data yaml, or give the classes one name.",
                    *(task.name, other.name, *names, task.name, other.name),
                )


def _classes_with_same_boxes(data: Data, first: int, second: int) -> tuple[str, str] | None:
    """Return a class of each task whose boxes often coincide on the images that both label, or None."""
    coincide: Counter[tuple[str, str]] = Counter()
    boxes: Counter[str] = Counter()
    for sample in data.train:
        if first in sample.labelled and second in sample.labelled:
            objects, others = sample.objects_of(first), sample.objects_of(second)
            objects, others = objects[~objects.ignored], others[~others.ignored]
            names = [data.tasks[first].names[label] for label in objects.classes]
            boxes.update(names)
            for row, column in np.argwhere(pairwise_iou(objects.boxes, others.boxes) > 0.8):
                coincide[names[row], data.tasks[second].names[others.classes[column]]] += 1
    often = (pair for pair, count in coincide.most_common() if count >= 0.25 * boxes[pair[0]])
    return next((pair for pair in often if class_key(pair[0]) != class_key(pair[1])), None)


def _similar_names(first: list[str], second: list[str]) -> tuple[str, str] | None:
    """Return a name from each list, of which one is the other's plural, last word or synonym, or None."""

    def meanings(name: str) -> tuple[str, str]:
        words = [word.removesuffix("s") for word in re.split(r"[ _-]+", name.casefold().strip())]
        whole, last = "".join(words), words[-1]
        return SYNONYMS.get(whole, whole), SYNONYMS.get(last, last)

    # A name that both tasks have means the same in both, so its neighbours in either list are other things.
    common = set(map(class_key, first)) & set(map(class_key, second))
    left = {name: meanings(name) for name in first if class_key(name) not in common}
    right = {name: meanings(name) for name in second if class_key(name) not in common}
    pairs = ((a, b) for a in left for b in right if left[a][0] in right[b] or right[b][0] in left[a])
    return next(pairs, None)
