"""LabelMe and X-AnyLabeling: a json for each image, with shapes in pixels."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from models.errors import UserError
from models.files import read_text
from models.heads.masks.outlines import Pixels
from models.parsing import parse_number
from models.structures.shapes import around_points, ellipse
from utils.datasets.discovery.documents import bad_entry, has_key, lower_keys, read_json
from utils.datasets.discovery.split import Split
from utils.datasets.formats.drawn_shapes import HIDDEN, SEEN, NamedPoints, Point, Shape, join_shapes, split_loose
from utils.datasets.formats.object_attributes import is_yes, learnable, marks_ignored
from utils.datasets.formats.per_image import read_each, with_renamed
from utils.datasets.formats.whole_task import gather
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report

_TURNED = ("rotation", "oriented_rectangle", "quadrilateral")
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", *_TURNED)


def claim(split: Split) -> str | None:
    """Return the first of the images' json files that has `shapes`, or None."""
    for file, start in split.sniffed(".json"):
        with suppress(UserError):  # The embedded image may come first, and fill the file's start.
            if has_key(read_text(file) if has_key(start, "imageData") else start, "shapes"):
                return file
    return None


def read(split: Split) -> Listing:
    """Read each image's json. Shapes with an area are objects, and the points in their groups are their keypoints."""
    named_points = NamedPoints(split.task, partial(gather, split, _point_names))

    def read_file(file: str, image: str) -> Record:
        frame, shapes, points = _parse_file(file, split.report)
        boxes = join_shapes(shapes, points, named_points, file)
        boxes = [RawBox.region(box.corners) if box.label == "__ignore__" else box for box in boxes]
        return Record(image, boxes, frame, origin=file)

    listing = read_each(split.images(), _label_files(split), read_file, split.report)
    if any("keypoints" in box.fields for record in listing.records for box in record.boxes):
        listing.metadata["keypoints"] = named_points.skeleton
    return listing


def _label_files(split: Split) -> dict[str, str]:
    files = split.label_files.paired(".json")
    return with_renamed(split.found_images, files, lambda file: str(read_json(file).get("imagepath")))


def _point_names(split: Split) -> Iterator[str]:
    """Yield the name of each keypoint in a split. No file lists them, and a split may lack some."""
    for file in _label_files(split).values():
        with suppress(UserError):
            *_, points = _parse_file(file, split.report)
            yield from (point.name for point in points)


def _parse_file(file: str, report: Report) -> tuple[tuple[float, float], list[Shape], list[Point]]:
    """Return the image size that a file states, its shapes with an area, and the points that belong to those."""
    document = read_json(file)
    if not isinstance(document.get("shapes"), list):
        raise UserError(f"{file}: LabelMe json needs the list `shapes`.")
    shapes = []
    points = []
    entry: Any = {key: document.get(key) for key in ("imagewidth", "imageheight")}
    try:
        width, height = (parse_number(side or 0) for side in entry.values())
        for entry in map(lower_keys, document["shapes"]):
            kind = str(entry.get("shape_type") or "polygon").strip().lower()
            if not (label := _text(entry["label"])):
                raise KeyError("label")
            group = _text(entry.get("group_id")).removesuffix(".0")
            if kind == "point":  # X-AnyLabeling marks a hidden point as difficult.
                x, y = _coordinates(entry)
                points.append(Point(label, x, y, HIDDEN if is_yes(entry.get("difficult")) else SEEN, group))
            elif kind in _WITH_AREA and label != "_background_":
                flags, attributes = entry.get("flags"), entry.get("attributes")
                is_ignored = marks_ignored(entry) or marks_ignored(lower_keys(flags) | lower_keys(attributes))
                box = _box(label, kind, entry).with_fields(attributes=learnable(flags) | learnable(attributes))
                shapes.append(Shape(box._replace(ignore=is_ignored), group))
            else:
                report.note(f"{label if kind in _WITH_AREA else kind} shape skipped", file)
    except (KeyError, TypeError, ValueError) as error:
        raise bad_entry(file, entry, error) from error
    points, loose_points = split_loose(points, shapes)
    for _ in loose_points:
        report.note("point shape skipped", file)
    return (width, height), shapes, points


def _box(label: str, kind: str, entry: dict[str, Any]) -> RawBox:
    """Return a shape as an object. All but rectangles and turned boxes have a mask."""
    values = _coordinates(entry)
    if kind == "circle":
        x, y, *on_the_edge = values
        radius = math.dist((x, y), on_the_edge)
        corners = x - radius, y - radius, x + radius, y + radius
        return RawBox(label, corners, fields={"masks": [ellipse((x, y), (radius, radius))]})
    if kind in _TURNED and len(values) == 8:  # The points are turned already, whatever `direction` says.
        return RawBox.turned(label, values)
    left, top, right, bottom = corners = around_points(values)
    if kind == "mask":  # Its points are its first and last pixels.
        corners = left, top, right + 1, bottom + 1
        return RawBox(label, corners, fields={"masks": [Pixels(partial(_read_png, entry), corners)]})
    return RawBox(label, corners, fields={"masks": [values]} if kind == "polygon" else {})


def _coordinates(entry: dict[str, Any]) -> list[float]:
    return [parse_number(value) for x, y in entry["points"] for value in (x, y)]


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _read_png(entry: dict[str, Any]) -> np.ndarray:
    """Decode the PNG that a shape of type `mask` embeds, as (height, width) uint8."""
    try:
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["mask"])), formats=["PNG"]).convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("its `mask` is not a PNG in base64") from error
