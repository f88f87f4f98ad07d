"""COCO json."""

import json
import os
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import read_text
from utils.datasets.paths import Finder
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report


def read_coco(path: Path, finder: Finder, report: Report) -> Listing:
    text = read_text(path)
    try:
        document = _lower(json.loads(text))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid json: {error.msg} at column {error.colno}.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: the json is nested too deeply, or holds a number of thousands of digits.") from error
    if not all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        raise UserError(f"{path}: COCO json needs the lists `images`, `annotations` and `categories`.")

    entry: Any = None
    try:
        categories, records = {}, {}
        for entry in map(_lower, document["categories"]):
            categories[_key(entry["id"])] = entry
            entry["name"] = str(entry["id"] if entry["name"] in (None, "") else entry["name"]).strip()
        folders = _image_folders(path)
        for entry in map(_lower, document["images"]):
            if _key(entry["id"]) in records:
                report.errors.append(f"{path}: image id {entry['id']} stands twice, so its boxes cannot be placed.")
            image = finder.search(folders, entry["file_name"]) or os.path.join(path.parent, entry["file_name"])
            frame = parse_number(entry.get("width") or 0), parse_number(entry.get("height") or 0)
            records[_key(entry["id"])] = Record(image, frame=frame, image_id=entry["id"], origin=str(path))
        for entry in map(_lower, document["annotations"]):
            record, category = records.get(_key(entry["image_id"])), categories.get(_key(entry["category_id"]))
            if record is None or category is None:
                missing = "image" if record is None else "category"
                report.note(f"box of an unlisted {missing} dropped", f"{path}: annotation {entry.get('id')}")
                continue
            crowd = any(str(entry.get(key)).lower() in ("1", "1.0", "true") for key in ("iscrowd", "ignore"))
            record.boxes.append(RawBox(category["name"], _corners(entry), crowd))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else f"cannot be read ({error})"
        raise UserError(f"{path}: this entry {problem}: {str(entry)[:200]}") from error

    used = {box.label for record in records.values() for box in record.boxes}
    parents = {str(entry.get("supercategory")) for entry in categories.values()} - used
    ids = {}
    for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):
        if categories[key]["name"] in parents:
            report.note("unused parent category left out", categories[key]["name"])
        else:
            ids[categories[key]["name"]] = categories[key]["id"]
    return Listing(list(records.values()), list(ids), ids)


def _image_folders(path: Path) -> list[Path]:
    """Beside the json, or where the COCO download and CVAT put them: `instances_val2017.json` -> `../val2017`."""
    split = path.stem.rpartition("_")[2]
    roots = (path.absolute().parent, path.absolute().parent.parent)
    folders = [root / name for root in roots for name in (split, f"images/{split}", "", "images", "data")]
    return [path.parent, *filter(Path.is_dir, folders)]


def _corners(annotation: dict[str, Any]) -> tuple[float, float, float, float]:
    if not annotation.get("bbox") and isinstance(annotation.get("segmentation"), list):
        points = [parse_number(value) for polygon in annotation["segmentation"] for value in polygon]
        return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
    x, y, width, height = map(parse_number, annotation["bbox"])
    return x, y, x + width, y + height


def _key(identifier: object) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(identifier).removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _lower(entry: object) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
