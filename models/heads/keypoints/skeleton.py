"""`Skeleton`: the names, links and OKS sigmas of a task's keypoints, and their cfg keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from models.cfg.section import Section
from models.class_names import class_key

MAX_POINTS = 1000
# The mean of COCO's sigmas, for points that have none of their own.
TYPICAL_SIGMA = 0.067
# The share of its box that an object is taken to cover, where its label does not say.
AREA_OF_BOX = 0.53
# From this score, a point that a model gives is drawn, or written as a label.
MIN_POINT_SCORE = 0.5


@dataclass(frozen=True)
class Skeleton:
    """A task's keypoints. All but `points` is empty if unknown. Raises ValueError if the attributes disagree.

    Attributes:
        links: the pairs of points that are drawn joined, counted from 0.
        sigmas: how loosely each point is scored, as in COCO's object keypoint similarity (OKS).
        mirrored: for each point, the one that it becomes in a left-right flip.
        classes: the class ids that have keypoints. Empty for all.
    """

    points: int
    names: tuple[str, ...] = ()
    links: tuple[tuple[int, int], ...] = ()
    sigmas: tuple[float, ...] = ()
    mirrored: tuple[int, ...] = ()
    classes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not 1 <= self.points <= MAX_POINTS:
            raise ValueError(f"an object may have 1 to {MAX_POINTS:,} points, not {self.points:,}")
        for what, values in (("names", self.names), ("sigmas", self.sigmas)):
            if len(values) not in (0, self.points):
                raise ValueError(f"there are {self.points} points, but {len(values)} {what}")
        if min(self.sigmas, default=1) <= 0:
            raise ValueError("sigmas must be above 0")
        if not all(0 <= point < self.points for link in self.links for point in link):
            raise ValueError(f"the skeleton joins a point that is not among the {self.points}")
        if self.mirrored and sorted(self.mirrored) != list(range(self.points)):
            raise ValueError(f"flip_idx must list each point from 0 to {self.points - 1} once")

    def __len__(self) -> int:
        return self.points

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Skeleton":
        lists = {name: tuple(fields[name]) for name in ("names", "sigmas", "mirrored", "classes")}
        return cls(fields["points"], links=tuple(map(tuple, fields["links"])), **lists)

    def order_in(self, other: "Skeleton") -> list[int] | None:
        """Return each point's index in the other, or None if their points differ. Unnamed ones keep their index."""
        keys, other_keys = list(map(class_key, self.names)), list(map(class_key, other.names))
        unnamed: list[list[str]] = [[], list(map(str, range(self.points)))]
        if self.points == other.points and (keys == other_keys or keys in unnamed or other_keys in unnamed):
            return list(range(self.points))
        is_shuffled = keys and sorted(keys) == sorted(other_keys) and len(set(keys)) == len(keys)
        return list(map(other_keys.index, keys)) if is_shuffled else None

    def reordered(self, order: Sequence[int]) -> "Skeleton":
        """Return a copy with these points first, second and so on."""
        new_index = {old: new for new, old in enumerate(order)}
        names = tuple(self.names[old] for old in order if self.names)
        sigmas = tuple(self.sigmas[old] for old in order if self.sigmas)
        mirrored = tuple(new_index[self.mirrored[old]] for old in order if self.mirrored)
        links = tuple((new_index[first], new_index[second]) for first, second in self.links)
        return replace(self, names=names, links=links, sigmas=sigmas, mirrored=mirrored)

    def completed_by(self, other: "Skeleton") -> "Skeleton":
        """Return a copy that takes missing names, links and sigmas from the other, if both have the same points."""
        keys, other_keys = list(map(class_key, self.names)), list(map(class_key, other.names))
        if self.points != other.points or (keys and other_keys and keys != other_keys):
            return self
        if self.mirrored and other.mirrored and self.mirrored != other.mirrored:
            return self
        completed = {name: getattr(self, name) or getattr(other, name) for name in ("names", "links", "sigmas")}
        return replace(self, **completed)

    def filled(self) -> "Skeleton":
        """Return a copy with default names and sigmas. 17 points get COCO's, unless names or flip order differ."""
        known = self.completed_by(COCO)
        names = known.names or tuple(map(str, range(self.points)))
        return replace(known, names=names, sigmas=known.sigmas or (TYPICAL_SIGMA,) * self.points)


_PAIRED = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_PAIRED |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
_LEFT_LINKS = ((0, 1), (1, 3), (3, 5), (5, 7), (7, 9), (5, 11), (11, 13), (13, 15))
_MIRRORED = (0, *(point + (1 if point % 2 else -1) for point in range(1, 17)))

COCO = Skeleton(
    17,
    ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right"))),
    (*_LEFT_LINKS, *((_MIRRORED[a], _MIRRORED[b]) for a, b in _LEFT_LINKS), (1, 2), (5, 6), (11, 12)),
    (0.026, *(sigma for sigma in _PAIRED.values() for _ in range(2))),
    _MIRRORED,
)


def read_skeleton(section: Section, filled: bool = True) -> Skeleton:
    """Read a [keypoints] section's skeleton. Without `filled`, what the section does not state stays empty."""
    keys = section.options
    names = tuple(map(unquote, section.items("point_names"))) if "point_names" in keys else ()
    default = len(names) or COCO.points
    points = default if section.is_auto("points") else section.integer("points", default, 1, MAX_POINTS)
    written = section.items("skeleton") if "skeleton" in keys else []
    if not all(re.fullmatch(r"\d{1,6} *- *\d{1,6}", link) for link in written):
        raise section.error("skeleton lists pairs of points, counted from 0, as in 0-1,1-2.", "skeleton")
    links = tuple((int(first), int(second)) for first, second in (link.split("-") for link in written))
    sigmas = section.numbers("sigmas") if "sigmas" in keys else []
    try:
        skeleton = Skeleton(points, names, links, tuple(sigmas))
    except ValueError as error:
        raise section.error(f"{error}.", "points") from None
    return skeleton.filled() if filled else skeleton


def write_skeleton(skeleton: Skeleton) -> dict[str, object]:
    """Return the cfg keys that `read_skeleton` reads. None removes a key."""
    names = (re.sub(r"[%,#\r\n]", lambda match: quote(match[0]), name) for name in skeleton.names)
    return {
        "points": skeleton.points,
        "point_names": ",".join(names) or None,
        "skeleton": ",".join(f"{first}-{second}" for first, second in skeleton.links) or None,
        "sigmas": ",".join(f"{sigma:g}" for sigma in skeleton.sigmas) or None,
    }
