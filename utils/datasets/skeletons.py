"""What a data yaml says about a dataset's keypoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from models.errors import UserError
from models.heads.keypoints.skeleton import Skeleton
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.records import Listing, parse_number
from utils.plain_yaml import YamlMap


def _names(written: Any) -> tuple[str, ...]:
    """Ultralytics lists them by class."""
    names = next(iter(written.values())) if isinstance(written, dict) else written
    return tuple(name.strip() for name in _listed(names))


def _listed(written: Any) -> list[Any]:
    if not isinstance(written, list):
        raise ValueError("it must be a list")
    return written


def _links(written: Any) -> tuple[tuple[int, int], ...]:
    return tuple((int(first), int(second)) for first, second in map(_listed, _listed(written)))


# Each key, with the field of `Skeleton` that it gives and how.
SKELETON_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "kpt_names": ("names", _names),
    "flip_idx": ("mirrored", lambda written: tuple(map(int, _listed(written)))),
    "kpt_oks_sigmas": ("sigmas", lambda written: tuple(map(parse_number, _listed(written)))),
    "skeleton": ("links", _links),
}


def find_skeleton(spec: TaskSpec, listings: Sequence[Listing]) -> Skeleton | None:
    """That of the label files, with whatever the yamls state in its place."""
    stated = [listing.metadata["keypoints"]() for listing in listings if listing.metadata]
    if len({(own.points, own.names) for own in stated}) > 1:
        raise UserError(f"The splits of task '{spec.name}' name different keypoints. Give each the same list.")
    try:
        skeleton = stated[0] if stated else Skeleton(spec.keypoint_shape[0]) if spec.keypoint_shape else None
    except ValueError as error:
        raise UserError(f"The `kpt_shape` of task '{spec.name}' cannot be used: {error}.") from None
    for key in SKELETON_KEYS:
        if skeleton and (entries := next((own for own in spec.descriptions if own.get(key)), None)):
            skeleton = _with_key(skeleton, entries, key)
    return skeleton


def _with_key(skeleton: Skeleton, entries: YamlMap, key: str) -> Skeleton:
    field, read = SKELETON_KEYS[key]
    try:
        value = read(entries[key])
        if field == "links" and max(map(max, value)) == skeleton.points:  # Copied from COCO, which counts from 1.
            value = tuple((first - 1, second - 1) for first, second in value)
        return replace(skeleton, **{field: value})
    except (TypeError, ValueError, AttributeError) as error:
        raise entries.error(key, f"`{key}` cannot be used: {error}.") from None
