"""LabelMe: a json for each image, with shapes in pixels."""

import base64
import io
import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from models.errors import UserError
from models.files import read_text
from models.heads.masks.outlines import Pixels
from models.parsing import parse_number
from models.structures.shapes import Corners, around_points, ellipse
from utils.datasets.discovery.documents import bad_entry, has_key, lower_keys, read_json
from utils.datasets.discovery.split import Split
from utils.datasets.formats.per_image import joined_parts, read_each, with_renamed
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report

_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")


def claim(split: Split) -> str | None:
    """The first of the images' json files that has `shapes`, or None."""
    for file, start in split.sniffed(".json"):
        with suppress(UserError):  # The embedded image may come first, and fill the file's start.
            if has_key(read_text(file) if has_key(start, "imageData") else start, "shapes"):
                return file
    return None


def read(split: Split) -> Listing:
    """Read each image's json. Shapes with an area are objects, and points and lines are skipped."""
    images = split.images()
    files = with_renamed(images, split.label_files.paired(".json"), lambda file: str(read_json(file).get("imagepath")))
    return read_each(images, files, partial(_read_file, report=split.report), split.report)


def _read_file(file: str, image: str, report: Report) -> Record:
    document = read_json(file)
    if not isinstance(document.get("shapes"), list):
        raise UserError(f"{file}: LabelMe json needs the list `shapes`.")
    parts: dict[tuple[str, object], list[tuple[Corners, object]]] = defaultdict(list)
    entry: Any = {key: document.get(key) for key in ("imagewidth", "imageheight")}
    try:
        width, height = (parse_number(side or 0) for side in entry.values())
        for number, entry in enumerate(map(lower_keys, document["shapes"])):
            kind = str(entry.get("shape_type") or "polygon").strip().lower()
            if not (label := "" if entry["label"] is None else str(entry["label"]).strip()):
                raise KeyError("label")
            if kind not in _WITH_AREA or label == "_background_":
                report.note(f"{label if kind in _WITH_AREA else kind} shape skipped", file)
                continue
            # Polygons of one class and group are the visible parts of one object.
            is_part = kind != "rectangle" and entry.get("group_id") not in (None, "")
            parts[label, str(entry["group_id"]) if is_part else number].append(_shape(kind, entry))
    except (KeyError, TypeError, ValueError) as error:
        raise bad_entry(file, entry, error) from error
    boxes = []
    for (label, _), shapes in parts.items():
        box = joined_parts(label, shapes, file)
        boxes.append(RawBox.region(box.corners) if label == "__ignore__" else box)
    return Record(image, boxes, (width, height), origin=file)


def _shape(kind: str, entry: dict[str, Any]) -> tuple[Corners, object]:
    """A shape's corners, and its piece of the object's mask, which is None for a rectangle."""
    values = [parse_number(value) for x, y in entry["points"] for value in (x, y)]
    if kind == "circle":
        x, y, *on_the_edge = values
        radius = math.dist((x, y), on_the_edge)
        return (x - radius, y - radius, x + radius, y + radius), ellipse((x, y), (radius, radius))
    left, top, right, bottom = corners = around_points(values)
    if kind == "mask":  # Its points are its first and last pixels.
        return corners, Pixels(partial(_read_png, entry), (left, top, right + 1, bottom + 1))
    return corners, values if kind == "polygon" else None


def _read_png(entry: dict[str, Any]) -> np.ndarray:
    """Decode the PNG that a shape of type `mask` embeds, as (height, width) uint8."""
    try:
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["mask"])), formats=["PNG"]).convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("its `mask` is not a PNG in base64") from error
