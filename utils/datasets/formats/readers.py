"""One split of one task: telling its format, and handing it to that reader."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from models.errors import UserError
from models.files import read_text
from models.registry import Registry, Thing
from utils.datasets.formats.attribute_table import TABLE_SUFFIXES, read_attribute_table
from utils.datasets.formats.class_folders import read_class_folders
from utils.datasets.formats.coco import read_coco
from utils.datasets.formats.voc import find_xml, read_voc
from utils.datasets.formats.yolo import find_label_file, read_yolo
from utils.datasets.layouts import SPLIT_WORDS, TaskSpec, coco_files, split_word
from utils.datasets.paths import Finder
from utils.datasets.records import Listing
from utils.datasets.report import Report
from utils.folders import walk_files
from utils.images import is_image


class Split(NamedTuple):
    """What a reader is given: one path of one split, its task, a way to find files, and a place for notes."""

    path: Path
    task: TaskSpec
    finder: Finder
    report: Report

    def images(self) -> list[str]:
        """The image files below the path, or those that it lists."""
        path = self.path
        images = list(filter(is_image, walk_files(path))) if path.is_dir() else _read_image_list(path, self.finder)
        if not images:
            raise UserError(f"{path}: no images found.")
        if path.is_dir() and _holds_splits(path, images):
            self.report.note("folder with training and validation or test images, all read as one split", str(path))
        return images


def _coco_files(path: Path) -> list[Path]:
    return coco_files(path) if path.is_dir() else [path] * (path.suffix.lower() == ".json")


def _coco(split: Split, found: list[Path] | None = None) -> Listing:
    found = found or _coco_files(split.path)
    if len(found) != 1:
        listed = f"several COCO files ({', '.join(file.name for file in found)})" if found else "no COCO file"
        raise UserError(f"{split.path} holds {listed}. Name one.")
    return read_coco(found[0], split.finder, split.report)


def _attribute_table(split: Split) -> Listing:
    column = split.task.column
    return read_attribute_table(split.path, column or split.task.name, column is not None, split.finder, split.report)


def _yolo(split: Split, images: list[str] | None = None) -> Listing:
    names = split.task.id_names
    listing = read_yolo(images or split.images(), len(names) if names else None, split.finder, split.report)
    listing.names = names
    return listing


READERS: Registry[Callable[[Split], Listing]] = Registry(
    "reader",
    __name__,
    {
        "yolo": _yolo,
        "coco": _coco,
        "voc": lambda split: read_voc(split.images(), split.finder, split.report),
        "attributes": _attribute_table,
        "folders": lambda split: read_class_folders(split.path),
    },
)


def register_reader(name: str) -> Callable[[Thing], Thing]:
    """Decorates a function from a `Split` to a `Listing`. A task of a data yaml picks it with `format: name`."""
    return READERS.decorator(name)


def read_source(path: Path, spec: TaskSpec, finder: Finder, report: Report) -> Listing:
    """Unless the task states its format, `path` is a COCO json, a CSV, a list of images, or a folder."""
    split = Split(path, spec, finder, report)
    if spec.format:
        if not isinstance(listing := READERS.pick(spec.format)(split), Listing):
            raise UserError(f"The reader '{spec.format}' must return Listing(records), not a {type(listing).__name__}.")
        return listing
    if found := _coco_files(path):
        return _coco(split, found)
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
        return _attribute_table(split)

    images = split.images()
    for image in images:
        if find_label_file(image, finder):
            return _yolo(split, images)
        if find_xml(image, finder):
            return read_voc(images, finder, report)
    if path.is_dir() and _has_class_folders(path, images):
        return read_class_folders(path)
    if not any(map(os.path.exists, images)):
        raise UserError(f"{path}: none of the listed images exists. The first was looked for at {images[0]}.")
    report.note("split without any label file", str(path))
    return read_yolo(images, None, finder, report)


def _holds_splits(path: Path, images: list[str]) -> bool:
    folders = set(map(os.path.dirname, images))
    names = {split_word(name) for folder in folders for name in Path(folder).relative_to(path).parts}
    return bool(names & set(SPLIT_WORDS["train"]) and names & {"test", *SPLIT_WORDS["val"]})


def _has_class_folders(path: Path, images: list[str]) -> bool:
    parts = [Path(image).relative_to(path).parts for image in images]
    if any(len(part) < 2 for part in parts) or path.name.lower() in ("images", "jpegimages"):
        return False
    return not {part[0].lower() for part in parts} & {"images", "jpegimages"}


def _read_image_list(path: Path, finder: Finder) -> list[str]:
    """Lines are paths, or in VOC's ImageSets bare names."""
    parents = path.absolute().parents
    folders = [*parents[:2], Path.cwd(), *parents[2:3]]
    by_stem = [
        found for parent in parents[:3] for name in ("JPEGImages", "images") if (found := finder.find(parent, name))
    ]
    images = []
    for line in filter(None, (line.strip().strip('"') for line in read_text(path).split("\n"))):
        if line.startswith("#"):
            continue
        if is_image(line):
            image = finder.search(folders, line)
        else:
            image = next(filter(None, (finder.image_by_stem(folder, line) for folder in by_stem)), None)
        images.append(image or os.path.join(path.parent, line))
    return images
