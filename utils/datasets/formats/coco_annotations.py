"""The `annotations` of a COCO file, read into columns so that a large file costs few Python objects."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cv2
import numpy as np

from models.heads.masks.outlines import decode_rle
from models.parsing import parse_number
from models.structures.shapes import Corners, around_points, turned_corners
from utils.datasets.box_columns import BoxColumns
from utils.datasets.discovery.documents import lower_keys
from utils.datasets.formats.coco_document import ENTRY_ERRORS, CocoDocument, Entry, Key, id_key
from utils.datasets.formats.coco_keypoints import CocoKeypoints
from utils.datasets.formats.object_attributes import cvat_rotation, is_yes, learnable, marks_ignored
from utils.datasets.records import RawBox, Record
from utils.datasets.report import Report, progress

# In a column of indices, an id that was not found.
_UNKNOWN = -1
_NO_BBOX = [math.nan] * 4


def read_annotations(
    document: CocoDocument,
    records: Mapping[Key, Record],
    categories: Mapping[Key, Entry],
    keypoints: CocoKeypoints,
    report: Report,
) -> set[str]:
    """Give each record its boxes, as `ColumnBoxes`. Returns the names of the categories that have any."""
    table = _Annotations(document["annotations"])
    images, labels, corners = _read_boxes(table, document, records, categories, report)
    kept = np.flatnonzero((images != _UNKNOWN) & (labels != _UNKNOWN))
    images, labels, corners = images[kept], labels[kept], corners[kept]
    is_region = table.flags("any_class", is_yes)[kept]
    ignore = _are_ignored(table)[kept] | is_region
    has_field = {
        "masks": table.flags("segmentation", bool)[kept],
        "keypoints": table.flags("keypoints", _has_labelled_point)[kept],
        "attributes": table.flags("attributes", lambda attributes: bool(learnable(attributes, from_cvat=True)))[kept],
        "corners": (table.flags("corners", bool) | (_are_rotated(table) & ~table.flags("segmentation", bool)))[kept],
    }
    for index in kept[has_field["keypoints"]].tolist():
        keypoints.count_from(table.entries[index]["keypoints"])
    category_list = list(categories.values())
    names = [category["name"] for category in category_list]

    def make_box(row: int) -> RawBox:
        box_corners = tuple(corners[row].tolist())
        if is_region[row]:
            return RawBox.region(box_corners)
        annotation = table.entries[kept[row]]
        category = category_list[labels[row]]
        if fields := _fields(annotation, category, document, keypoints):
            return RawBox(category["name"], box_corners, bool(ignore[row]), fields, document.where(annotation))
        return RawBox(category["name"], box_corners, bool(ignore[row]))

    columns = BoxColumns(list(records.values()), names, images, labels, corners, ignore, has_field, make_box, is_region)
    columns.fill_records()
    return {names[label] for label in np.unique(labels)}


class _Annotations:
    """A file's annotations with their keys in lower case, read one key at a time. No method raises on a bad value."""

    def __init__(self, written: Sequence[Any]) -> None:
        self.entries: list[Entry] = [entry if type(entry) is dict else {} for entry in written]
        keys = set().union(*self.entries)
        self._keys = {key.lower() for key in keys}
        if capitalised := keys - self._keys:
            self.entries = [entry if capitalised.isdisjoint(entry) else lower_keys(entry) for entry in self.entries]

    def flags(self, key: str, test: Callable[[Any], bool]) -> np.ndarray:
        """(annotations,) bool: whether each has a value under this key that is true and passes the test."""
        if key not in self._keys:
            return np.zeros(len(self.entries), bool)
        return np.array([test(value) if (value := entry.get(key)) else False for entry in self.entries], bool)

    def indices(self, key: str, index_of: Mapping[Key, int]) -> np.ndarray:
        """(annotations,) the index of each id under this key. `_UNKNOWN` unless it is listed just as it is written."""
        ids: list[Any] = [entry.get(key) for entry in self.entries]
        return np.array([index_of.get(id_, _UNKNOWN) if type(id_) in (int, str) else _UNKNOWN for id_ in ids], int)

    def corners(self) -> np.ndarray:
        """(annotations, 4) x1, y1, x2, y2 of each `bbox`. A row holds NaN unless its `bbox` is four json numbers."""
        bboxes = [
            bbox if type(bbox := entry.get("bbox")) is list and len(bbox) == 4 else _NO_BBOX for entry in self.entries
        ]
        values = [
            value if type(value) is float or (type(value) is int and abs(value) < 2**53) else math.nan
            for bbox in bboxes
            for value in bbox
        ]
        corners = np.array(values, float).reshape(-1, 4)
        with np.errstate(all="ignore"):
            corners[:, 2:] += corners[:, :2]
        return corners


def _read_boxes(
    table: _Annotations,
    document: CocoDocument,
    records: Mapping[Key, Record],
    categories: Mapping[Key, Entry],
    report: Report,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each annotation's image index, category index and corners. An unlisted image or category is `_UNKNOWN`.

    The columns are read in bulk. Only an annotation that leaves a gap in them, or is rotated, is then parsed alone.
    """
    image_index = {key: index for index, key in enumerate(records)}
    category_index = {key: index for index, key in enumerate(categories)}
    images = table.indices("image_id", image_index)
    labels = table.indices("category_id", category_index)
    corners = table.corners()
    has_gap = (images == _UNKNOWN) | (labels == _UNKNOWN) | ~np.isfinite(corners).all(1)
    for index in progress(np.flatnonzero(has_gap | _are_rotated(table)).tolist(), f"Reading {document.path.name}"):
        annotation = table.entries[index]
        try:
            images[index] = image = image_index.get(id_key(annotation["image_id"]), _UNKNOWN)
            labels[index] = label = category_index.get(id_key(annotation["category_id"]), _UNKNOWN)
            if _UNKNOWN in (image, label):
                missing = "image" if image == _UNKNOWN else "category"
                report.note(f"box of an unlisted {missing} dropped", document.where(annotation))
            else:
                corners[index] = _parse_corners(annotation, document)
        except ENTRY_ERRORS as error:
            raise document.bad_entry(annotation, error) from error
    return images, labels, corners


def _are_rotated(table: _Annotations) -> np.ndarray:
    return table.flags("attributes", lambda attributes: cvat_rotation(lower_keys(attributes)) != 0)


def _are_ignored(table: _Annotations) -> np.ndarray:
    """Return (annotations,) bool: whether each is a crowd or a difficult object.

    CVAT sets `iscrowd` on every RLE, also on the mask of one object. Its annotations have the attribute `occluded`.
    """
    is_crowd = table.flags("iscrowd", is_yes)
    for index in np.flatnonzero(is_crowd).tolist():
        annotation = table.entries[index]
        if isinstance(annotation.get("segmentation"), dict) and "occluded" in lower_keys(annotation.get("attributes")):
            is_crowd[index] = False
    is_marked = table.flags("attributes", lambda attributes: marks_ignored(lower_keys(attributes)))
    return is_crowd | is_marked | table.flags("ignore", is_yes) | table.flags("difficult", is_yes)


def _parse_corners(annotation: Entry, document: CocoDocument) -> Corners:
    """Return an annotation's upright box in pixels. Without a `bbox`, it is the box around the mask."""
    if not annotation.get("bbox") and (corners := _around_mask(document.segmentation(annotation))):
        return corners
    turned = _turned_by_cvat(annotation)
    return around_points(turned) if turned else _bbox(annotation)


def _bbox(annotation: Entry) -> Corners:
    x, y, width, height = map(parse_number, annotation["bbox"])
    return x, y, x + width, y + height


def _turned_by_cvat(annotation: Entry) -> list[float] | None:
    """Return the four corners of a box that CVAT has rotated, or None.

    CVAT gives such a box as it was before it was rotated. That of a mask is around the rotated shape already.
    """
    if annotation.get("segmentation") or not (degrees := cvat_rotation(lower_keys(annotation.get("attributes")))):
        return None
    return turned_corners(_bbox(annotation), degrees)


def _around_mask(mask: Any) -> Corners | None:
    """The box around an RLE or polygons, as `CocoDocument.segmentation` gives them. None for anything else."""
    if isinstance(mask, dict):
        left, top, width, height = cv2.boundingRect(np.ascontiguousarray(decode_rle(mask)))
        return left, top, left + width, top + height
    polygons = mask() if callable(mask) else mask
    if isinstance(polygons, list):
        return around_points([parse_number(value) for polygon in polygons for value in polygon])
    return None


def _fields(annotation: Entry, category: Entry, document: CocoDocument, keypoints: CocoKeypoints) -> dict[str, Any]:
    """Return an annotation's `RawBox.fields`: its turned box, mask, attributes and keypoints, and its area for OKS."""
    fields: dict[str, Any] = {}
    if turned := annotation.get("corners") or _turned_by_cvat(annotation):
        fields["corners"] = turned
    if mask := document.segmentation(annotation):
        fields["masks"] = mask
    if attributes := learnable(annotation.get("attributes"), from_cvat=True):
        fields["attributes"] = attributes
    points = annotation.get("keypoints")
    if points or (mask and keypoints):
        with suppress(ValueError):
            fields["areas"] = parse_number(annotation.get("area"))
    if _has_labelled_point(points):
        fields["keypoints"] = partial(keypoints.in_task_order, category, annotation["keypoints"])
    return fields


def _has_labelled_point(values: object) -> bool:
    return isinstance(values, list) and any(values)
