"""Whole-image labels: a folder for each class."""

from collections import defaultdict
from pathlib import Path

from utils.datasets.discovery.naming import is_image_folder, is_mask_folder
from utils.datasets.discovery.split import Split
from utils.datasets.records import Listing, Record
from utils.folders import walk_files
from utils.images import is_image


def claim(split: Split) -> str | None:
    """The first class folder, if every image lies in a folder that can name a class and no file labels objects."""
    if not split.path.is_dir() or split.path.name.lower() in ("images", "jpegimages"):
        return None
    stems = defaultdict(set)
    for image in split.found_images:
        folder, *below = Path(image).relative_to(split.path).parts
        if not below or is_image_folder(folder):
            return None
        stems[folder].add(Path(image).stem)
    mask_stems = [names for folder, names in stems.items() if is_mask_folder(folder)]
    if not stems or any(list(stems.values()).count(names) > 1 for names in mask_stems) or split.object_labels():
        return None
    return str(split.path / next(iter(stems)))


def read(split: Split) -> Listing:
    """Label each image with the name of the split's subfolder that it lies in."""
    images = filter(is_image, walk_files(split.path))
    records = [Record(image, attribute=Path(image).relative_to(split.path).parts[0], origin=image) for image in images]
    return Listing(records, classifies=True)
