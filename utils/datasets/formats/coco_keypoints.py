"""The keypoints of a COCO file, in which each category may name its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from models.errors import UserError
from models.heads.keypoints.skeleton import Skeleton
from models.parsing import parse_number
from models.structures.shapes import to_floats
from utils.datasets.discovery.split import Split
from utils.datasets.formats.coco_document import Entry
from utils.datasets.formats.whole_task import in_first_order


class CocoKeypoints:
    """Joins the categories' keypoints into the one list that a task has. It is false for a file without keypoints.

    The list holds every name that any category has. In an object, the points of other categories are not labelled.
    """

    def __init__(self, path: Path, categories: Iterable[Entry], split: Split) -> None:
        self._path = path
        self._categories = [category for category in categories if isinstance(category.get("keypoints"), list)]
        keys = dict.fromkeys(key for category in self._categories for key in _point_keys(category))
        self._index_of = {key: index for index, key in enumerate(in_first_order(split, keys))}
        self._unnamed_count = 0

    def __bool__(self) -> bool:
        return bool(self._index_of or self._unnamed_count)

    def count_from(self, values: list[Any]) -> None:
        """Take the number of points from an annotation's `keypoints`, for a file that names none. The first decides."""
        self._unnamed_count = self._unnamed_count or (len(values) if isinstance(values[0], list) else len(values) // 3)

    def skeleton(self) -> Skeleton:
        """The task's points, with the links and OKS sigmas of all categories."""
        try:
            if not self._index_of:
                return Skeleton(self._unnamed_count)
            links: list[tuple[int, int]] = []
            sigmas: dict[int, float] = {}
            for category in self._categories:
                indices = self._indices(category)
                pairs = [tuple(map(int, link)) for link in category.get("skeleton") or ()]
                first = min(1, *map(min, pairs)) if pairs else 1  # COCO counts from 1, and some tools from 0.
                links += [(indices[start - first], indices[end - first]) for start, end in pairs]
                if category.get("sigmas"):
                    sigmas.update(zip(indices, map(parse_number, category["sigmas"]), strict=True))
            names = tuple(name for name, _ in self._index_of)
            ordered_sigmas = tuple(sigmas[index] for index in sorted(sigmas))
            return Skeleton(len(names), names, tuple(dict.fromkeys(links)), ordered_sigmas)
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"{self._path}: its categories' `keypoints`, `skeleton` or `sigmas` do not fit: {error}."
            ) from None

    def in_task_order(self, category: Entry, values: list[Any]) -> np.ndarray:
        """An annotation's `keypoints` as (points, 3) in the task's order, or as written if its category names none."""
        flat = to_floats(values)
        if not category.get("keypoints"):
            return flat
        indices = self._indices(category)
        if len(flat) != 3 * len(indices):
            raise ValueError(f"its category's {len(indices)} points need {3 * len(indices)} numbers, not {len(flat)}")
        points = np.zeros((len(self._index_of), 3))
        points[indices] = flat.reshape(-1, 3)
        return points

    def _indices(self, category: Entry) -> list[int]:
        """Where each of a category's points is in the task's list."""
        return [self._index_of[key] for key in _point_keys(category)]


def _point_keys(category: Entry) -> list[tuple[str, int]]:
    """A key for each of a category's points: its name, and how many points before it have that name too."""
    names = [str(name).strip() for name in category["keypoints"]]
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]
