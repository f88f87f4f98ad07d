"""Whole-image labels: a folder for each class."""

from collections import defaultdict
from pathlib import Path

from utils.datasets.discovery.naming import is_image_folder, is_mask_folder
from utils.datasets.discovery.split import Split
from utils.datasets.records import Listing, Record
from utils.folders import walk_files
from utils.images import is_image


def claim(split: Split) -> str | None:
    """Every image lies in a folder that can name a class, and nothing labels the objects in it."""
    if not split.path.is_dir() or split.path.name.lower() in ("images", "jpegimages"):
        return None
    stems = defaultdict(set)
    for image in split.found_images:
        folder, *below = Path(image).relative_to(split.path).parts
        if not below or is_image_folder(folder):
            return None
        stems[folder].add(Path(image).stem)
    masks = [own for folder, own in stems.items() if is_mask_folder(folder)]
    if not stems or any(list(stems.values()).count(own) > 1 for own in masks) or split.object_labels():
        return None
    return str(split.path / next(iter(stems)))


def read(split: Split) -> Listing:
    return read_class_folders(split.path)


def read_class_folders(folder: Path) -> Listing:
    images = filter(is_image, walk_files(folder))
    records = [Record(image, attribute=Path(image).relative_to(folder).parts[0], origin=image) for image in images]
    return Listing(records, classifies=True)
