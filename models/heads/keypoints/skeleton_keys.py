"""A `Skeleton` as the keys of [keypoints]."""

import re
from urllib.parse import quote, unquote

from models.cfg.section import Section
from models.skeleton import COCO, MAX_POINTS, Skeleton


def read_skeleton(section: Section, filled: bool = True) -> Skeleton:
    """Without `filled`, what the section does not state stays empty."""
    keys = section.options
    names = tuple(map(unquote, section.items("point_names"))) if "point_names" in keys else ()
    default = len(names) or COCO.points
    points = default if section.is_auto("points") else section.integer("points", default, 1, MAX_POINTS)
    written = section.items("skeleton") if "skeleton" in keys else []
    if not all(re.fullmatch(r"\d{1,6} *- *\d{1,6}", link) for link in written):
        raise section.error("skeleton lists pairs of points, counted from 0, as in 0-1,1-2.", "skeleton")
    links = tuple((int(first), int(second)) for first, second in (link.split("-") for link in written))
    sigmas, classes = (section.numbers(key) if key in keys else [] for key in ("sigmas", "for_classes"))
    try:
        skeleton = Skeleton(points, names, links, tuple(sigmas), classes=tuple(map(int, classes)))
    except ValueError as error:
        raise section.error(f"{error}.", "points") from None
    return skeleton.filled() if filled else skeleton


def write_skeleton(skeleton: Skeleton) -> dict[str, object]:
    names = (re.sub(r"[%,#\r\n]", lambda found: quote(found[0]), name) for name in skeleton.names)
    return {
        "points": skeleton.points,
        "point_names": ",".join(names) or None,
        "skeleton": ",".join(f"{first}-{second}" for first, second in skeleton.links) or None,
        "sigmas": ",".join(f"{sigma:g}" for sigma in skeleton.sigmas) or None,
        "for_classes": ",".join(map(str, skeleton.classes)) or None,
    }
