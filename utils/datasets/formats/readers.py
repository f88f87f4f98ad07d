"""Telling a split's format by asking every reader whether it is its own, and handing it to the one that says so."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from models.errors import UserError
from models.registry import Registry, Thing
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.split import Split
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.formats import attribute_table, box_table, class_folders, coco, cvat, kitti, labelme, voc, yolo
from utils.datasets.formats.per_image import MISSING, read_each
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report


class Format(NamedTuple):
    """`claim` gives a file that shows a split to be of this format, or None."""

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
    "csv": Format("a CSV of boxes", box_table.claim, box_table.read),
    "cvat": Format("CVAT for images", cvat.claim, cvat.read),
    "labelme": Format("LabelMe json", labelme.claim, labelme.read),
    "folders": Format("a folder for each class", class_folders.claim, class_folders.read),
}
READERS: Registry[Callable[[Split], Listing]] = Registry(
    "reader", __name__, {name: format.read for name, format in FORMATS.items()}
)


def register_reader(name: str) -> Callable[[Thing], Thing]:
    """Decorates a function from a `Split` to a `Listing`. A task of a data yaml picks it with `format: name`."""
    return READERS.decorator(name)


def read_source(path: Path, spec: TaskSpec, finder: Finder, report: Report) -> Listing:
    """`path` is a file of labels, a list of images, or a folder. Images without any labels have no `format`."""
    split, missing = Split(path, spec, finder, report), report.counts[MISSING]
    name = spec.format or _one_format(path, _claims(split), spec)
    listing = READERS.pick(name)(split) if name else _read_unlabelled(split)
    if not isinstance(listing, Listing):
        raise UserError(f"The reader '{name}' must return Listing(records), not a {type(listing).__name__}.")
    listing.format = (name or "").lower()
    if report.counts[MISSING] > missing or name == "folders":
        for file in split.unread(record.origin for record in listing.records if record.origin):
            report.note("file not read, though it may hold labels", file)
    return listing


def choose_layout(spec: TaskSpec, finder: Finder) -> TaskSpec:
    """Of the ways to cut a folder into splits, the first that has labels in the task's format."""
    if not spec.other_layouts:
        return spec
    cuts = [spec, *spec.other_layouts]
    layouts = [
        replace(spec, train=cut.train, val=cut.val, test=cut.test, test_problem=cut.test_problem, other_layouts=[])
        for cut in cuts
    ]
    split_files = {path for cut in cuts for path in cut.train + cut.val + cut.test if path.is_file()}
    claims, refusals = list[dict[str, str]](), Report()
    for layout in layouts:
        claims.append({})
        with refusals.gathering():  # If this layout is the one, reading it will say so again.
            claims[-1] = _claims(Split(layout.first_split, layout, finder, Report()))
        if layout.first_split.is_dir():  # One split's file must not pass for the labels of the folder that holds it.
            claims[-1] = {name: file for name, file in claims[-1].items() if Path(file) not in split_files}
    every = {name: file for own in reversed(claims) for name, file in own.items()}
    if len(every) > 1:
        every.pop("folders", None)  # Images may be sorted into folders whatever labels them.
    if spec.takes_first_format:
        every = next(filter(None, claims), {})
    folder = Path(os.path.commonpath([layout.first_split for layout in layouts]))
    name = spec.format.lower() if spec.format else _one_format(folder, every, spec)
    return next((layout for layout, own in zip(layouts, claims, strict=True) if name in own), layouts[0])


def unknown_format(split: Split, problem: str = "no labels of a known format were found") -> UserError:
    files = split.label_like()
    named = ", ".join(files[:3]) + f" and {len(files) - 3} more" * (len(files) > 3)
    count = len(split.found_images)
    return UserError(
        f"{split.path}: {problem}. Seen: {count} image{'s' * (count != 1)}, and "
        f"{f'{named}, which no reader takes as its own' if files else 'no file that could hold labels'}. "
        f"{_known_formats()} If it is one of these, state it with `format:` in a data yaml."
    )


def _claims(split: Split) -> dict[str, str]:
    return {name: file for name, format in FORMATS.items() if (file := format.claim(split))}


def _one_format(path: Path, claims: Mapping[str, str], spec: TaskSpec) -> str | None:
    names = [name for name in claims if name != "folders"] or list(claims)
    if len(names) > 1 and not spec.takes_first_format:
        found = "".join(f"\n  {name}: {claims[name]}" for name in names)
        raise UserError(
            f"{path} has labels in {len(names)} formats:{found}\nSay which to read, with a line such as "
            f"`format: {names[0]}` in the dataset's data.yaml, or under its task in a yaml of tasks. {_known_formats()}"
        )
    return next(iter(names), None)


def _read_unlabelled(split: Split) -> Listing:
    """Images with empty label files or none are background, unless something shows that they are labelled."""
    images, empty = split.found_images, split.label_files.paired(".txt") | split.label_files.paired(".xml")
    if images and not any(map(os.path.exists, images)):
        raise UserError(f"{split.path}: none of the listed images exists. The first was looked for at {images[0]}.")
    is_empty = not images and (split.path.is_dir() or not split.path.stat().st_size)
    if not images or any(split.sniffed(".txt")) or any(split.sniffed(".xml")) or (not empty and split.object_labels()):
        raise unknown_format(split, "no images found" if is_empty else "its format is not known")
    if not empty:
        split.report.note("split without any label file", str(split.path))
    return read_each(split.images(), empty, lambda file, image: Record(image, origin=file), split.report)


def _known_formats() -> str:
    known = [f"{name} ({FORMATS[name].title})" if name in FORMATS else name for name in READERS]
    return f"The formats are {', '.join(known)}."
