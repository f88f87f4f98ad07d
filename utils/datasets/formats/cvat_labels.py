"""The labels that a CVAT file declares: its classes, and the points and links of its skeletons."""

import re
from collections.abc import Collection, Iterator
from xml.etree.ElementTree import Element

WITH_AREA = ("box", "polygon", "ellipse", "mask")
_CLASS_TYPES = ("", "any", "rectangle", "skeleton", *WITH_AREA)


def class_names(root: Element, used: Collection[str]) -> list[str]:
    """Return the declared classes in order, then any others that are `used`.

    Labels that were drawn but gave no object are left out, and so are those only for points, lines or tags.
    """
    drawn = {shape.get("label") for shape in root.iterfind("image/*") if shape.tag not in WITH_AREA}
    declared = [
        name
        for name, label in _declared(root)
        if not _text(label, "parent")
        if name in used or (name not in drawn and _text(label, "type").lower() in _CLASS_TYPES)
    ]
    return list(dict.fromkeys([*declared, *used]))


def point_names(root: Element) -> list[str]:
    """Return the names of the keypoints: the points of skeletons, and single points that are in a group."""
    grouped = [point for point in root.iterfind("image/points") if group_of(point) and is_one_point(point)]
    drawn = dict.fromkeys(point.get("label", "") for point in [*root.iterfind("image/skeleton/points"), *grouped])
    return [*(name for name, label in _declared(root) if name in drawn or _text(label, "parent")), *drawn]


def group_of(shape: Element) -> str:
    """Return a shape's group, or an empty string. To CVAT, group 0 is none."""
    group = shape.get("group_id", "")
    return "" if group == "0" else group


def is_one_point(shape: Element) -> bool:
    return shape.tag == "points" and ";" not in shape.get("points", "").strip(";")


def point_links(root: Element) -> Iterator[tuple[str, str]]:
    """Yield the pairs of names that the skeletons join. CVAT keeps them in an svg picture of each skeleton."""
    for _, label in _declared(root):
        tags = re.findall(r"<[^<>]*>", _text(label, "svg"))
        parts = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', tag)) for tag in tags]
        names = {part["node-id"]: part["label-name"] for part in parts if part.keys() >= {"node-id", "label-name"}}
        for part in parts:
            if part.get("node-from") in names and part.get("node-to") in names:
                yield names[part["node-from"]], names[part["node-to"]]


def _declared(root: Element) -> Iterator[tuple[str, Element]]:
    return ((name, label) for label in root.iterfind("meta//labels/label") if (name := _text(label, "name")))


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()
