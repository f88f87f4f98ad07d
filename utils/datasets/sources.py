"""One split of one task: telling its format, and handing it to that reader."""

import os
from pathlib import Path

from models.errors import UserError
from models.files import read_text
from utils.datasets.attributes import TABLE_SUFFIXES, read_attribute_table, read_class_folders
from utils.datasets.coco import read_coco
from utils.datasets.layouts import SPLIT_WORDS, TaskSpec, coco_files, split_word
from utils.datasets.paths import Finder, walk_files
from utils.datasets.records import Listing
from utils.datasets.report import Report
from utils.datasets.voc import find_xml, read_voc
from utils.datasets.yolo import find_label_file, read_yolo
from utils.images import is_image


def read_source(path: Path, spec: TaskSpec, finder: Finder, report: Report) -> Listing:
    """`path` is a COCO json, a CSV, a list of images, or a folder."""
    if path.is_dir() and (found := coco_files(path)):
        if len(found) > 1:
            raise UserError(f"{path} holds several COCO files ({', '.join(file.name for file in found)}). Name one.")
        path = found[0]
    if path.suffix.lower() == ".json" and path.is_file():
        return read_coco(path, finder, report)
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
        return read_attribute_table(path, spec.column or spec.name, spec.column is not None, finder, report)

    images = list(filter(is_image, walk_files(path))) if path.is_dir() else _read_image_list(path, finder)
    if not images:
        raise UserError(f"{path}: no images found.")
    if path.is_dir() and _holds_splits(path, images):
        report.note("folder with training and validation or test images, all read as one split", str(path))
    for image in images:
        if find_label_file(image, finder):
            listing = read_yolo(images, len(spec.id_names) if spec.id_names else None, finder, report)
            listing.names = spec.id_names
            return listing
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
