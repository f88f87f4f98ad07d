"""The registry of label readers, and detecting which of them a split needs."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from models.errors import UserError
from models.registry import Registry, Thing
from utils.datasets.discovery.mask_folders import stated_mask_folder
from utils.datasets.discovery.mask_images import find_masks
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.split import Split
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.formats import (
    attribute_table,
    box_table,
    class_folders,
    coco,
    cvat,
    dota,
    kitti,
    labelme,
    masks,
    ndjson,
    voc,
    yolo,
)
from utils.datasets.formats.per_image import MISSING, read_each
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report


class Format(NamedTuple):
    """A built-in label format. `claim` returns a file that shows a split to be in this format, or None."""

    title: str
    claim: Callable[[Split], str | None]
    read: Callable[[Split], Listing]


# A task that `takes_first_format` goes by this order.
FORMATS = {
    "coco": Format("COCO json", coco.claim, coco.read),
    "attributes": Format("a CSV of whole-image labels", attribute_table.claim, attribute_table.read),
    "yolo": Format("YOLO txt", yolo.claim, yolo.read),
    "voc": Format("Pascal VOC XML", voc.claim, voc.read),
    "kitti": Format("KITTI txt", kitti.claim, kitti.read),
    "dota": Format("DOTA txt", dota.claim, dota.read),
    "csv": Format("a CSV of boxes", box_table.claim, box_table.read),
    "cvat": Format("CVAT for images", cvat.claim, cvat.read),
    "labelme": Format("LabelMe json", labelme.claim, labelme.read),
    "ndjson": Format("Ultralytics NDJSON", ndjson.claim, ndjson.read),
    "masks": Format("mask images", masks.claim, masks.read),
    "folders": Format("a folder for each class", class_folders.claim, class_folders.read),
}
# Images may be sorted into folders, and masks may lie beside them, whatever labels them. So these yield to any other.
YIELDING = ("masks", "folders")
READERS: Registry[Callable[[Split], Listing]] = Registry(
    "reader", __name__, {name: format.read for name, format in FORMATS.items()}
)


def register_reader(name: str) -> Callable[[Thing], Thing]:
    """Register a function from a `Split` to a `Listing`. A task of a data yaml picks it with `format: name`."""
    return READERS.decorator(name)


def read_source(path: Path, spec: TaskSpec, finder: Finder, report: Report) -> Listing:
    """Read one path of a split, in the format that the task states or else the one that is detected.

    `path` is a label file, an image list or a folder. If its images have no labels, the listing's `format` is empty.
    """
    split = Split(path, spec, finder, report)
    missing_before = report.counts[MISSING]
    name = spec.format or _one_format(path, _claims(split), spec)
    listing = READERS.pick(name)(split) if name else _read_unlabelled(split)
    if not isinstance(listing, Listing):
        raise UserError(f"The reader '{name}' must return Listing(records), not a {type(listing).__name__}.")
    listing.format = (name or "").lower()
    if report.counts[MISSING] > missing_before or name == "folders":
        for file in split.unread(record.origin for record in listing.records if record.origin):
            report.note("file not read, though it may hold labels", file)
    return listing


def choose_layout(spec: TaskSpec, finder: Finder) -> TaskSpec:
    """The task with the first of its candidate layouts that has labels in the task's format."""
    if not spec.other_layouts:
        return spec
    candidates = [spec, *spec.other_layouts]
    layouts = [
        replace(
            spec, train=other.train, val=other.val, test=other.test, test_problem=other.test_problem, other_layouts=[]
        )
        for other in candidates
    ]
    split_files = {path for other in candidates for path in other.train + other.val + other.test if path.is_file()}
    claims_by_layout = []
    for layout in layouts:
        claims = {}
        with suppress(UserError):  # If this layout is chosen, reading it raises the error again.
            claims = _claims(Split(layout.first_split, layout, finder, Report()))
        if layout.first_split.is_dir():  # One split's file must not pass for the labels of the folder that holds it.
            claims = {name: file for name, file in claims.items() if Path(file) not in split_files}
        claims_by_layout.append(claims)
    all_claims = {name: file for claims in reversed(claims_by_layout) for name, file in claims.items()}
    if spec.takes_first_format:
        all_claims = next(filter(None, claims_by_layout), {})
    folder = Path(os.path.commonpath([layout.first_split for layout in layouts]))
    name = spec.format.lower() if spec.format else _one_format(folder, all_claims, spec)
    fitting = (layout for layout, claims in zip(layouts, claims_by_layout, strict=True) if name in claims)
    return next(fitting, layouts[0])


def unknown_format(split: Split, problem: str = "no labels of a known format were found") -> UserError:
    """The error for a split that no reader claims. It says which files were seen, and lists the formats."""
    files = split.label_like()
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    unclaimed = f"{', '.join(files[:3])}{more}, which no reader takes as its own"
    count = len(split.found_images)
    return UserError(
        f"{split.path}: {problem}. Seen: {count} {'image' if count == 1 else 'images'}, and "
        f"{unclaimed if files else 'no file that could hold labels'}. "
        f"{_known_formats()} If it is one of these, state it with `format:` in a data yaml."
    )


def _claims(split: Split) -> dict[str, str]:
    """The formats that the split may be in, each with a file that shows it."""
    if stated_mask_folder(split):
        return {"masks": str(split.path)}
    claims: dict[str, str] = {}
    for name, format in FORMATS.items():
        is_outranked = name == "masks" and claims and split.task.format != name  # Looking for masks takes time.
        if not is_outranked and (file := format.claim(split)):
            claims[name] = file
    return claims


def _one_format(path: Path, claims: Mapping[str, str], spec: TaskSpec) -> str | None:
    """The one format among the claims, or None if there are none."""
    names = [name for name in claims if name not in YIELDING] or [name for name in YIELDING if name in claims][:1]
    if len(names) > 1 and not spec.takes_first_format:
        listed = "".join(f"\n  {name}: {claims[name]}" for name in names)
        raise UserError(
            f"{path} has labels in {len(names)} formats:{listed}\nSay which to read, with a line such as "
            f"`format: {names[0]}` in the dataset's data.yaml, or under its task in a yaml of tasks. {_known_formats()}"
        )
    return next(iter(names), None)


def _read_unlabelled(split: Split) -> Listing:
    """Read a split that no format claims as background images, unless something shows that they are labelled."""
    images = split.found_images
    label_files = split.label_files.paired(".txt") | split.label_files.paired(".xml")
    if images and not any(map(os.path.exists, images)):
        raise UserError(f"{split.path}: none of the listed images exists. The first was looked for at {images[0]}.")
    is_empty = not images and (split.path.is_dir() or not split.path.stat().st_size)
    if (
        not images
        or any(split.sniffed(".txt"))
        or any(split.sniffed(".xml"))
        or (not label_files and split.object_labels())
    ):
        raise unknown_format(split, "no images found" if is_empty else "its format is not known")
    if not label_files and split.path.is_dir() and (maps := find_masks(split.path, images)):
        mask, image = next(iter(maps.items()))
        raise UserError(
            f"{split.path}: its labels are maps of depth or of instances, such as {mask} for {image}, and these are "
            "not read. Convert instances to COCO json or YOLO polygons. If the folders are classes, state "
            "`format: folders` in a data yaml."
        )
    if not label_files:
        split.report.note("split without any label file", str(split.path))
    return read_each(split.images(), label_files, lambda file, image: Record(image, origin=file), split.report)


def _known_formats() -> str:
    known = [f"{name} ({FORMATS[name].title})" if name in FORMATS else name for name in READERS]
    return f"The formats are {', '.join(known)}."
