"""COCO json."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from models.errors import UserError
from models.files import read_start, read_text
from utils.datasets.formats.coco_keypoints import CocoPoints
from utils.datasets.formats.documents import bad_entry, has_key, lower_keys, read_json
from utils.datasets.formats.shapes import Corners, around_points, around_turned
from utils.datasets.formats.split import Split
from utils.datasets.image_paths import image_folders, locate_images
from utils.datasets.outlines import decode_rle
from utils.datasets.paths import Finder
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report
from utils.folders import files_in


def coco_files(folder: Path) -> list[Path]:
    """The json files in a folder that list `annotations` of `images`."""
    found = [file for file in files_in(folder, ".json") if not file.name.startswith(("captions_", "person_keypoints_"))]
    texts = ((file, read_text(file)) for file in found if read_start(file).lstrip().startswith("{"))
    return [file for file, text in texts if has_key(text, "annotations") and has_key(text, "images|categories")]


def claim(split: Split) -> str | None:
    return next(map(str, split.whole_files(coco_files, _is_coco)), None)


def read(split: Split) -> Listing:
    return read_coco(split.one_file(split.whole_files(coco_files, _is_coco), "COCO"), split.finder, split.report)


def read_coco(path: Path, finder: Finder, report: Report) -> Listing:
    document = read_json(path)
    if not all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        raise UserError(f"{path}: COCO json needs the lists `images`, `annotations` and `categories`.")

    entry: Any = None
    try:
        categories, records = {}, {}
        for entry in map(lower_keys, document["categories"]):
            categories[_key(entry["id"])] = entry
            entry["name"] = str(entry["id"] if entry["name"] in (None, "") else entry["name"]).strip()
        for entry in map(lower_keys, document["images"]):
            if _key(entry["id"]) in records:
                report.errors.append(f"{path}: image id {entry['id']} stands twice, so its boxes cannot be placed.")
            image = entry["file_name"].strip()
            frame = parse_number(entry.get("width") or 0), parse_number(entry.get("height") or 0)
            records[_key(entry["id"])] = Record(image, frame=frame, image_id=entry["id"], origin=str(path))
        points = CocoPoints(path, categories.values())
        for entry in map(lower_keys, document["annotations"]):
            record, category = records.get(_key(entry["image_id"])), categories.get(_key(entry["category_id"]))
            if record is None or category is None:
                missing = "image" if record is None else "category"
                report.note(f"box of an unlisted {missing} dropped", f"{path}: annotation {entry.get('id')}")
                continue
            crowd = any(str(entry.get(key)).lower() in ("1", "1.0", "true") for key in ("iscrowd", "ignore"))
            box = RawBox(category["name"], _corners(entry), crowd)
            if entry.get("segmentation") or entry.get("keypoints"):
                box = box.having(where=f"{path}: annotation {entry.get('id')}", **_details(entry, category, points))
            record.boxes.append(box)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise bad_entry(path, entry, error) from error
    images = locate_images([record.image for record in records.values()], image_folders(path), finder)
    for record, image in zip(records.values(), images, strict=True):
        record.image = image

    used = {box.label for record in records.values() for box in record.boxes}
    parents = {str(entry.get("supercategory")) for entry in categories.values()} - used
    ids = {}
    for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):
        if categories[key]["name"] in parents:
            report.note("unused parent category left out", categories[key]["name"])
        else:
            ids[categories[key]["name"]] = categories[key]["id"]
    return Listing(list(records.values()), list(ids), ids, skeleton=points.skeleton if points else None)


def _is_coco(file: Path) -> bool:
    """By its start alone, since the file may be large. `read_coco` says what else it lacks."""
    start = read_start(file).lstrip() if file.suffix.lower() == ".json" else ""
    return start.startswith("{") and has_key(start, "images|annotations|categories|licenses|info")


def _details(annotation: dict[str, Any], category: dict[str, Any], points: CocoPoints) -> dict[str, Any]:
    details = {"mask": annotation.get("segmentation")}
    with suppress(ValueError):
        details["area"] = parse_number(annotation.get("area")) if points or annotation.get("keypoints") else math.nan
    if isinstance(values := annotation.get("keypoints"), list) and any(values):
        points.unnamed_points = points.unnamed_points or len(values) // 3
        details["keypoints"] = partial(points.spread, category, values)
    return details


def _corners(annotation: dict[str, Any]) -> Corners:
    if not annotation.get("bbox") and isinstance(rle := annotation.get("segmentation"), dict):
        left, top, columns, rows = cv2.boundingRect(np.ascontiguousarray(decode_rle(rle)))
        return left, top, left + columns, top + rows
    if not annotation.get("bbox") and isinstance(annotation.get("segmentation"), list):
        return around_points([parse_number(value) for polygon in annotation["segmentation"] for value in polygon])
    x, y, width, height = map(parse_number, annotation["bbox"])
    rotation = 0.0
    # CVAT gives a box as it was before it was turned. That of a mask is around the turned shape already.
    if (attributes := annotation.get("attributes")) and not annotation.get("segmentation"):
        with suppress(ValueError):  # A user's own attribute of that name may be a word.
            rotation = parse_number(lower_keys(attributes).get("rotation", 0))
    return around_turned((x, y, x + width, y + height), rotation)


def _key(identifier: object) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(identifier).removesuffix(".0")
    return int(text) if text.isdecimal() else text
