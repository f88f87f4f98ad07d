"""Writing a model's results as "CVAT for images 1.1", with the list of labels that a new CVAT task needs."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from models.files import write_text
from models.heads.keypoints.skeleton import MIN_POINT_SCORE
from models.structures.instances import Detection

CVAT_FILES = ANNOTATIONS, LABELS = "annotations.xml", "labels.json"
# CVAT marks a shape of this source as a model's, until someone edits it.
BY_MODEL = {"source": "auto"}


class CvatDocument:
    """The annotations of some images. A class is a label of its own name, or `TASK/NAME` if two tasks have the name.

    Args:
        class_names: by task.
        metadata: by task and field, as `Detector.metadata`.
    """

    def __init__(self, class_names: Mapping[str, Sequence[str]], metadata: Mapping[str, Mapping[str, Any]]) -> None:
        self._images: list[Element] = []
        self._groups = count(1)
        self._points = {
            task: [name if len(class_names) == 1 else f"{task}/{name}" for name in _point_names(fields["keypoints"])]
            for task, fields in metadata.items()
            if "keypoints" in fields
        }
        self._names = {
            task: [
                f"{task}/{name}" if sum(name in others for others in class_names.values()) > 1 else name
                for name in names
            ]
            for task, names in class_names.items()
        }
        self._labels: list[dict[str, Any]] = [
            {"name": _printable(name), "type": "any", "attributes": list(_attributes(metadata.get(task, {}), index))}
            for task, names in self._names.items()
            for index, name in enumerate(names)
        ]
        points = (name for names in self._points.values() for name in names)
        self._labels += [{"name": _printable(name), "type": "points", "attributes": []} for name in points]

    def add_image(self, name: str, size: tuple[int, int]) -> None:
        """Start an image of (width, height). What is added from now on belongs to it."""
        keys = {"id": len(self._images), "name": name, "width": size[0], "height": size[1]}
        self._images.append(Element("image", {key: str(value) for key, value in keys.items()}))

    def add_detection(self, detection: Detection) -> None:
        """Add an object as a mask, an oriented box or a box. Its keypoints are single points in a group with it."""
        label, fields = self._names[detection.task][detection.class_id], detection.fields
        group = {"group_id": next(self._groups)} if "keypoints" in fields else {}
        if "masks" in fields and fields["masks"].area:
            shape = self._add_shape("mask", label, **_mask_keys(*fields["masks"].crop()), **group)
        else:
            shape = self._add_shape("box", label, **_box_keys(detection), **group)
        for name, value in fields.get("attributes", {}).items():
            SubElement(shape, "attribute", name=_printable(name)).text = _printable(value.label)
        for name, (x, y, score) in zip(self._points.get(detection.task, ()), fields.get("keypoints", ()), strict=False):
            if score >= MIN_POINT_SCORE:
                self._add_shape("points", name, points=f"{x:.2f},{y:.2f}", **group)

    def add_regions(self, task: str, class_map: np.ndarray) -> None:
        """Add a mask for each class in a (height, width) map of class ids."""
        for label in np.unique(class_map[class_map >= 0]).tolist():
            self._add_shape("mask", self._names[task][label], **_mask_keys(class_map == label, (0, 0)))

    def add_class(self, task: str, class_id: int) -> None:
        """Add the class of the whole image, as a tag."""
        SubElement(self._images[-1], "tag", BY_MODEL, label=_printable(self._names[task][class_id]))

    def write(self, folder: Path) -> None:
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        task = _with_texts(SubElement(SubElement(root, "meta"), "task"), size=len(self._images), mode="annotation")
        labels = SubElement(task, "labels")
        for label in self._labels:
            element = _with_texts(SubElement(labels, "label"), name=label["name"], type=label["type"])
            attributes = SubElement(element, "attributes")
            for attribute in label["attributes"]:
                _with_texts(
                    SubElement(attributes, "attribute"), **attribute | {"values": "\n".join(attribute["values"])}
                )
        root.extend(self._images)
        indent(root)
        write_text(folder / ANNOTATIONS, f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n')
        write_text(folder / LABELS, json.dumps(self._labels, indent=2, ensure_ascii=False) + "\n")

    def _add_shape(self, tag: str, label: str, **keys: object) -> Element:
        texts = {key: f"{value:.2f}" if isinstance(value, float) else str(value) for key, value in keys.items()}
        stated = {"label": _printable(label), **BY_MODEL, "occluded": "0", **texts, "z_order": "0"}
        return SubElement(self._images[-1], tag, stated)


def _point_names(skeleton: Any) -> list[str]:
    names = skeleton.filled().names
    return [f"point {name}" if name.isdecimal() else name for name in names or map(str, range(skeleton.points))]


def _attributes(fields: Mapping[str, Any], class_id: int) -> Iterator[dict[str, Any]]:
    """Yield the declaration of each attribute that a class has."""
    for name, values, classes in fields["attributes"].attributes if "attributes" in fields else ():
        if classes is None or class_id in classes:
            choices = list(map(_printable, values))
            kind = {"mutable": False, "input_type": "select", "default_value": choices[0]}
            yield {"name": _printable(name), **kind, "values": choices}


def _box_keys(detection: Detection) -> dict[str, float]:
    """Return a box's corners. An oriented one has those before it is turned, and its clockwise angle in degrees."""
    keys = ("xtl", "ytl", "xbr", "ybr", "rotation")
    if "corners" not in detection.fields:
        return dict(zip(keys, map(float, detection.box), strict=False))
    corners = np.asarray(detection.fields["corners"], float)
    sides = corners[1] - corners[0], corners[2] - corners[1]
    centre, half = corners.mean(0), np.linalg.norm(sides, axis=1) / 2
    degrees = math.degrees(math.atan2(sides[0][1], sides[0][0])) % 180
    return dict(zip(keys, [*(centre - half).tolist(), *(centre + half).tolist(), degrees], strict=True))


def _mask_keys(pixels: np.ndarray, corner: tuple[int, int]) -> dict[str, object]:
    """Return CVAT's runs, along the rows and starting with background, of bools whose top left is at (x, y)."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    tight = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    changes = np.flatnonzero(np.diff(tight.ravel(), prepend=False))
    runs = ", ".join(map(str, np.diff(changes, prepend=0, append=tight.size)))
    left, top = corner[0] + columns[0], corner[1] + rows[0]
    return {"rle": runs, "left": left, "top": top, "width": tight.shape[1], "height": tight.shape[0]}


def _with_texts(element: Element, **texts: object) -> Element:
    for tag, text in texts.items():
        SubElement(element, tag).text = str(text)
    return element


def _printable(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "?", text)
