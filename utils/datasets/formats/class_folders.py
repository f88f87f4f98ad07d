"""Whole-image labels: a folder for each class."""

from pathlib import Path

from utils.datasets.records import Listing, Record
from utils.folders import walk_files
from utils.images import is_image


def read_class_folders(folder: Path) -> Listing:
    images = filter(is_image, walk_files(folder))
    records = [Record(image, attribute=Path(image).relative_to(folder).parts[0], origin=image) for image in images]
    return Listing(records, classifies=True)
