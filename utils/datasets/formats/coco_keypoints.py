"""The keypoints of a COCO file, whose categories each name their own."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from models.errors import UserError
from models.heads.keypoints.skeleton import Skeleton
from utils.datasets.records import parse_number


class CocoPoints:
    """A task has one list of points: every name that any category has. An object lacks those of other categories."""

    def __init__(self, path: Path, categories: Iterable[Mapping[str, Any]]) -> None:
        self._path, self._posed = path, [own for own in categories if isinstance(own.get("keypoints"), list)]
        self.unnamed_points = 0

    def __bool__(self) -> bool:
        return bool(self._names or self.unnamed_points)

    def skeleton(self) -> Skeleton:
        try:
            if not self._names:
                return Skeleton(self.unnamed_points)
            links, sigmas = dict[tuple[int, int], None](), dict[int, float]()
            for category in self._posed:
                places, pairs = (
                    self._places(category),
                    [tuple(map(int, link)) for link in category.get("skeleton") or ()],
                )
                first = min(1, *map(min, pairs)) if pairs else 1  # COCO counts from 1, and some tools from 0.
                links |= {(places[start - first], places[end - first]): None for start, end in pairs}
                if category.get("sigmas"):
                    sigmas |= zip(places, map(parse_number, category["sigmas"]), strict=True)
            listed = tuple(sigmas[place] for place in sorted(sigmas))
            return Skeleton(len(self._names), tuple(name for name, _ in self._names), tuple(links), listed)
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"{self._path}: its categories' `keypoints`, `skeleton` or `sigmas` do not fit: {error}."
            ) from None

    def spread(self, category: Mapping[str, Any], values: Any) -> Any:
        """An annotation's `keypoints`, in the places of the task's list."""
        if not category.get("keypoints"):
            return values
        places, flat = self._places(category), np.array(values, float).ravel()
        if len(flat) != 3 * len(places):
            raise ValueError(f"its category's {len(places)} points need {3 * len(places)} numbers, not {len(flat)}")
        points = np.zeros((len(self._names), 3))
        points[places] = flat.reshape(-1, 3)
        return points

    @cached_property
    def _names(self) -> dict[tuple[str, int], int]:
        keys = dict.fromkeys(key for category in self._posed for key in _keys(category))
        return {key: place for place, key in enumerate(keys)}

    def _places(self, category: Mapping[str, Any]) -> list[int]:
        return [self._names[key] for key in _keys(category)]


def _keys(category: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Each point's name, with how many before it have the same."""
    names = [str(name).strip() for name in category["keypoints"]]
    return [(name, names[:place].count(name)) for place, name in enumerate(names)]
