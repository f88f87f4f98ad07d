"""Ultralytics' NDJSON: a line that describes the dataset, then a line for each image with its split and YOLO rows."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import read_start, read_text
from models.heads.keypoints.skeleton import Skeleton
from models.parsing import parse_number
from models.structures.fields import FIELDS
from models.structures.shapes import around_points
from utils.datasets.discovery.class_lists import MAX_CLASS_ID, parse_names
from utils.datasets.discovery.documents import has_key, lower_keys
from utils.datasets.discovery.image_paths import locate_images
from utils.datasets.discovery.naming import SPLIT_WORDS, split_named, splits_mentioned
from utils.datasets.discovery.paths import is_foreign
from utils.datasets.discovery.split import JSON_LINES_SUFFIXES, Split
from utils.datasets.discovery.task_spec import parse_keypoint_shape
from utils.datasets.formats import yolo
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import progress
from utils.folders import files_in
from utils.plain_yaml import YamlMap

# For each `task` of a dataset, the key of `annotations` that holds an image's rows.
_ROW_KEYS = {"detect": "boxes", "segment": "segments", "pose": "pose", "obb": "obb", "classify": "classification"}
_ROW_FORMS = {
    "boxes": "[class, cx, cy, w, h]",
    "segments": "[class, x1, y1, x2, y2, x3, y3, ...]",
    "pose": "[class, cx, cy, w, h] and the points of `kpt_shape`",
    "obb": "[class, x1, y1, x2, y2, x3, y3, x4, y4]",
}

Entry = dict[str, Any]


def ndjson_files(folder: Path) -> list[Path]:
    """The files in a folder that are Ultralytics' NDJSON."""
    return list(filter(_is_ndjson, files_in(folder, *JSON_LINES_SUFFIXES)))


def claim(split: Split) -> str | None:
    """The split's first NDJSON file, or None."""
    return next(map(str, split.whole_files(ndjson_files, _is_ndjson)), None)


def read(split: Split) -> Listing:
    """Read the split's NDJSON file. Its images must be files: a `url` is never downloaded."""
    path = split.one_file(split.whole_files(ndjson_files, _is_ndjson), "NDJSON")
    header, entries = _read_lines(path)
    task = str(header.get("task", "detect")).strip().lower()
    if task not in _ROW_KEYS:
        raise header.error("task", f"the task '{task[:40]}' is not read. These are: {', '.join(_ROW_KEYS)}.")
    names = parse_names(header, "class_names") or split.task.id_names
    shape = split.task.keypoint_shape or parse_keypoint_shape(header) or _infer_keypoint_shape(entries.values())
    listing = Listing([], names, classifies=task == "classify")
    if shape:
        listing.metadata["keypoints"] = partial(_skeleton, split.task.name, shape[0], header)
    default_subset = min(splits_mentioned(path.stem), default="train")
    for where, entry in progress(entries.items(), f"Reading {path.name}"):
        with split.report.gathering():
            record = _record(entry, default_subset, where)
            key, rows = _rows(entry, _ROW_KEYS[task], where, split)
            if listing.classifies:
                record.attribute = _image_class(rows, names, where)
            else:
                record.boxes = [_box(row, key, shape, where) for row in rows]
            if not rows:
                outcome = "skipped" if listing.classifies else "taken as background"
                split.report.note(f"image without annotations, {outcome}", where)
            listing.records.append(record)
    _locate_images(listing.records, header, split)
    return listing


def _is_ndjson(file: Path) -> bool:
    first_line = read_start(file).lstrip().partition("\n")[0] if file.suffix.lower() in JSON_LINES_SUFFIXES else ""
    return has_key(first_line, "class_names") or (has_key(first_line, "type") and '"dataset"' in first_line.lower())


def _read_lines(path: Path) -> tuple[YamlMap, dict[str, Entry]]:
    """The dataset's line, which has the keys of a data yaml, and the images' lines by their file and line number."""
    entries = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                entries[number] = lower_keys(json.loads(line.strip()))
        except (RecursionError, ValueError) as error:
            problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise UserError(f"{path}:{number}: not valid json: {problem}. Each line is one whole object.") from error
    header = YamlMap(path, min(entries, default=1))
    if "file" not in entries.get(header.line, {}):
        header.update({key: value for key, value in entries.pop(header.line, {}).items() if value is not None})
    return header, {f"{path}:{number}": entry for number, entry in entries.items()}


def _record(entry: Entry, default_subset: str, where: str) -> Record:
    """An image's record, without labels and with its file name as it is written."""
    if not isinstance(entry.get("file"), str) or not entry["file"].strip():
        raise UserError(f'{where}: expected an image, as in {{"file": "a.jpg", "split": "train", "annotations": ...}}.')
    subset = split_named(str(entry.get("split") or default_subset))
    if subset is None:
        raise UserError(f"{where}: `split` is train, val or test, not '{str(entry['split'])[:40]}'.")
    return Record(entry["file"].strip(), origin=where, subset=subset)


def _rows(entry: Entry, task_key: str, where: str, split: Split) -> tuple[str, list[Any]]:
    """The key that an image's rows stand under, and the rows. Of several keys, that of the dataset's task is read."""
    written = entry.get("annotations") or {}
    rows = {key: value for key, value in lower_keys(written).items() if value not in (None, [])}
    usable = [task_key] if task_key == "classification" else [task_key, *_ROW_FORMS]
    key = next((key for key in usable if key in rows), task_key)
    if not isinstance(written, dict) or (rows and not isinstance(rows.get(key), list)):
        raise UserError(f'{where}: expected `annotations` such as {{"{task_key}": [...]}}, found {str(written)[:60]}.')
    for other in sorted(rows.keys() - {key}):
        split.report.note(f"`{other}` beside `{key}` not used", where)
    return key, rows.get(key, [])


def _image_class(ids: list[Any], names: Sequence[str] | None, where: str) -> str | None:
    if len(ids) > 1:
        raise UserError(f"{where}: an image has one class, not {len(ids)}.")
    if not ids:
        return None
    class_id = _class_id(ids[0], where)
    if names and (class_id >= len(names) or not names[class_id]):
        raise UserError(f"{where}: class id {class_id} has no name.")
    return names[class_id] if names else str(class_id)


def _class_id(written: object, where: str) -> int:
    text = str(written).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_CLASS_ID):
        raise UserError(f"{where}: class id {text[:40]} must be a whole number from 0 to {MAX_CLASS_ID}.")
    return int(text)


def _box(row: Any, key: str, shape: tuple[int, int] | None, where: str) -> RawBox:
    """One row's object, with corners as fractions of the image: a box with any keypoints, or a polygon."""
    try:
        values = [parse_number(value) for value in row[1:]] if isinstance(row, list) else []
    except ValueError:
        values = []
    fits = {
        "boxes": len(values) == 4,
        "segments": len(values) >= 6 and len(values) % 2 == 0,
        "pose": len(values) in (4, shape and 4 + shape[0] * shape[1]),
        "obb": len(values) == 8,
    }
    if not fits[key]:
        raise UserError(f"{where}: a row of `{key}` is {_ROW_FORMS[key]}, not {str(row)[:60]}.")
    label = _class_id(row[0], where)
    is_polygon = key in ("segments", "obb")
    if abs(largest := max(values if is_polygon else values[:4], key=abs)) > yolo.MAX_FRACTION:
        raise UserError(f"{where}: {largest:g} looks like pixels. Divide by the image's width and height.")
    if is_polygon:
        fields = {"masks": [values], "corners": values} if key == "obb" else {"masks": [values]}
        return RawBox(label, around_points(values), fields=fields, where=where)
    x, y, width, height, *written_points = values
    points = yolo.with_visibility(written_points, shape[1]) if shape else []
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return RawBox(label, corners, fields={"keypoints": points} if any(points[2::3]) else {}, where=where)


def _infer_keypoint_shape(entries: Iterable[Entry]) -> tuple[int, int] | None:
    """The shape of poses whose every third value is a visibility, for a file that states none. None for any others."""
    poses = (lower_keys(entry.get("annotations")).get("pose") for entry in entries)
    points = [row[5:] for rows in poses if isinstance(rows, list) for row in rows if isinstance(row, list) and row[5:]]
    if points and len(points[0]) % 3 == 0 and all(flag in (0, 1, 2) for values in points for flag in values[2::3]):
        return len(points[0]) // 3, 3
    return None


def _skeleton(task: str, points: int, header: YamlMap) -> Skeleton:
    return FIELDS["keypoints"].describe(task, [yolo.unnamed_skeleton(task, points)], [header])


def _locate_images(records: Sequence[Record], header: YamlMap, split: Split) -> None:
    """Give each record its image's path, which is PATH/images/SPLIT/FILE from the NDJSON file's folder."""
    written_root = str(header.get("path", "."))
    here = header.path.parent
    root = split.finder.find(here, written_root) or (here if is_foreign(written_root) else here / written_root)
    by_folder: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        by_folder[record.subset or "train", record.attribute or ""].append(record)
    for (subset, image_class), group in by_folder.items():
        words = SPLIT_WORDS.get(subset, [subset])
        names = [name for word in words for name in (f"images/{word}", f"{word}/images", f"{word}/{image_class}")]
        folders = [folder for name in names if (folder := split.finder.find(root, name))]
        images = locate_images([record.image for record in group], folders or [Path(root, names[0])], split.finder)
        for record, image in zip(group, images, strict=True):
            record.image = image
    if records and not any(os.path.exists(record.image) for record in records):
        raise UserError(
            f"{header.path}: none of its images exists, and a `url` is never downloaded. Put each image at "
            f"PATH/images/SPLIT/FILE, with the `path` of its first line. One was looked for at {records[0].image}."
        )
