"""COCO json."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from models.errors import UserError
from models.files import read_start, read_text
from models.heads.masks.outlines import decode_rle
from models.structures.shapes import Corners, around_points, around_turned
from utils.datasets.box_columns import BoxColumns
from utils.datasets.discovery.documents import bad_entry, has_key, lower_keys
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.split import Split
from utils.datasets.formats.coco_document import CocoDocument
from utils.datasets.formats.coco_keypoints import CocoPoints
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report, progress
from utils.folders import files_in

Entries = Mapping[int | str, dict[str, Any]]

_USUAL_KEYS = {"id", "image_id", "category_id", "bbox", "segmentation", "area", "iscrowd"}
_TRUE = ("1", "1.0", "true")


def coco_files(folder: Path) -> list[Path]:
    """The json files in a folder that list `annotations` of `images`."""
    found = [file for file in files_in(folder, ".json") if not file.name.startswith(("captions_", "person_keypoints_"))]
    texts = ((file, read_text(file)) for file in found if read_start(file).lstrip().startswith("{"))
    return [file for file, text in texts if has_key(text, "annotations") and has_key(text, "images|categories")]


def claim(split: Split) -> str | None:
    return next(map(str, split.whole_files(coco_files, _is_coco)), None)


def read(split: Split) -> Listing:
    path = split.one_file(split.whole_files(coco_files, _is_coco), "COCO")
    return read_coco(path, split.finder, split.report, in_columns=True)


def read_coco(path: Path, finder: Finder, report: Report, in_columns: bool = False) -> Listing:
    """With `in_columns`, the records of a file without surprises get `ColumnBoxes`."""
    document = CocoDocument(path)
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
        images = locate_images([record.image for record in records.values()], image_folders(path), finder)
        for record, image in zip(records.values(), images, strict=True):
            record.image = image
        finder.expect(images)
        points, annotations = CocoPoints(path, categories.values()), document["annotations"]
        box = partial(_box, document, categories, points)
        is_done = in_columns and not points and _fill_columns(annotations, records, categories, box)
        for entry in map(lower_keys, progress([] if is_done else annotations, f"Reading {path.name}")):
            owner = records.get(_key(entry["image_id"]))
            if _key(entry["category_id"]) not in categories or owner is None:
                missing = "image" if owner is None else "category"
                report.note(f"box of an unlisted {missing} dropped", f"{path}: annotation {entry.get('id')}")
            else:
                owner.boxes.append(box(entry))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise bad_entry(path, document.readable(entry), error) from error

    parents = {str(entry.get("supercategory")) for entry in categories.values()}
    if parents := parents & {entry["name"] for entry in categories.values()}:
        parents -= {box.label for record in records.values() for box in record.boxes}
    ids = {}
    for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):
        if categories[key]["name"] in parents:
            report.note("unused parent category left out", categories[key]["name"])
        else:
            ids[categories[key]["name"]] = categories[key]["id"]
    return Listing(list(records.values()), list(ids), ids, metadata={"keypoints": points.skeleton} if points else {})


def _box(document: CocoDocument, categories: Entries, points: CocoPoints, entry: dict[str, Any]) -> RawBox:
    category, mask = categories[_key(entry["category_id"])], document.segmentation(entry)
    box = RawBox(
        category["name"], _corners(entry, mask), _is_true(entry.get("iscrowd")) or _is_true(entry.get("ignore"))
    )
    if mask or entry.get("keypoints"):
        fields = {"masks": mask} if mask else {}
        fields |= _pose(entry, category, points) if entry.get("keypoints") or points else {}
        box = box._replace(fields=fields, where=f"{document.name}: annotation {entry.get('id')}")
    return box


def _fill_columns(
    entries: list[Any], records: Mapping[Any, Record], categories: Entries, box: Callable[[Any], RawBox]
) -> bool:
    """False if an annotation is anything but a known class's four numbers on a known image."""
    images, classes = ({key: place for place, key in enumerate(own)} for own in (records, categories))
    try:
        if set().union(*entries) - _USUAL_KEYS:
            return False
        if {type(value) for entry in entries for value in entry["bbox"]} - {int, float}:
            return False
        owners = np.array([images[entry["image_id"]] for entry in entries], int)
        labels = np.array([classes[entry["category_id"]] for entry in entries], int)
        corners = np.array([entry["bbox"] for entry in entries], float).reshape(len(entries), 4)
    except (KeyError, TypeError, ValueError, OverflowError):
        return False
    if not np.isfinite(corners).all():
        return False
    corners[:, 2:] += corners[:, :2]
    crowds = np.array([_is_true(entry.get("iscrowd")) for entry in entries], bool)
    has_mask = np.array([bool(entry.get("segmentation")) for entry in entries], bool)
    names = [category["name"] for category in categories.values()]
    BoxColumns(
        list(records.values()),
        names,
        owners,
        labels,
        corners,
        crowds,
        {"masks": has_mask},
        lambda row: box(entries[row]),
    )
    return True


def _is_true(flag: object) -> bool:
    return bool(flag) and str(flag).lower() in _TRUE


def _is_coco(file: Path) -> bool:
    """By its start alone, since the file may be large. `read_coco` says what else it lacks."""
    start = read_start(file).lstrip() if file.suffix.lower() == ".json" else ""
    return start.startswith("{") and has_key(start, "images|annotations|categories|licenses|info")


def _pose(annotation: dict[str, Any], category: dict[str, Any], points: CocoPoints) -> dict[str, Any]:
    details: dict[str, Any] = {}
    with suppress(ValueError):
        details["areas"] = parse_number(annotation.get("area"))
    if isinstance(values := annotation.get("keypoints"), list) and any(values):
        points.unnamed_points = points.unnamed_points or len(values) // 3
        details["keypoints"] = partial(points.spread, category, values)
    return details


def _corners(annotation: dict[str, Any], mask: Any) -> Corners:
    if not annotation.get("bbox") and isinstance(mask, dict):
        left, top, columns, rows = cv2.boundingRect(np.ascontiguousarray(decode_rle(mask)))
        return left, top, left + columns, top + rows
    if not annotation.get("bbox") and isinstance(polygons := mask() if callable(mask) else mask, list):
        return around_points([parse_number(value) for polygon in polygons for value in polygon])
    x, y, width, height = map(parse_number, annotation["bbox"])
    rotation = 0.0
    # CVAT gives a box as it was before it was turned. That of a mask is around the turned shape already.
    if (attributes := annotation.get("attributes")) and not annotation.get("segmentation"):
        with suppress(ValueError):  # A user's own attribute of that name may be a word.
            rotation = parse_number(lower_keys(attributes).get("rotation", 0))
    return around_turned((x, y, x + width, y + height), rotation)


def _key(identifier: object) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(identifier) is int and identifier >= 0:
        return identifier
    text = str(identifier).removesuffix(".0")
    return int(text) if text.isdecimal() else text
