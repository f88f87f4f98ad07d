"""Whole-image labels: a folder for each class."""

from pathlib import Path

from utils.datasets.discovery.mask_images import find_masks
from utils.datasets.discovery.naming import is_image_folder
from utils.datasets.discovery.split import Split
from utils.datasets.records import Listing, Record
from utils.folders import walk_files
from utils.images import is_image


def claim(split: Split) -> str | None:
    """The first class folder, if every image lies in a folder that can name a class and nothing else labels them."""
    if not split.path.is_dir() or split.path.name.lower() in ("images", "jpegimages"):
        return None
    paths = [Path(image).relative_to(split.path).parts for image in split.found_images]
    if not paths or any(len(parts) == 1 or is_image_folder(parts[0]) for parts in paths):
        return None
    if split.object_labels() or find_masks(split.path, split.found_images):
        return None
    return str(split.path / paths[0][0])


def read(split: Split) -> Listing:
    """Label each image with the name of the split's subfolder that it lies in."""
    images = filter(is_image, walk_files(split.path))
    records = [Record(image, attribute=Path(image).relative_to(split.path).parts[0], origin=image) for image in images]
    return Listing(records, classifies=True)
