"""What the formats with a label file for each image share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from models.errors import UserError
from utils.datasets.discovery.naming import is_mask_folder
from utils.datasets.discovery.paths import fold, folder_and_name
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report, progress
from utils.folders import files_in

MISSING = "missing label file, taken as background"


def read_each(
    images: Iterable[str], files: Mapping[str, str], read: Callable[[str, str], Record], report: Report
) -> Listing:
    """Read a record for each image. One whose label file is missing or empty is background, with a note.

    Args:
        files: the label files, by image.
        read: makes a record from a label file and its image.
    """
    records = []
    for image in _without_masks(progress(images, "Reading labels"), files, report):
        with report.gathering():
            records.append(read(files[image], image) if image in files else Record(image))
            if not records[-1].boxes and os.path.exists(image):
                report.note("empty label file, taken as background" if image in files else MISSING, image)
    return Listing(records)


def with_renamed(images: Sequence[str], files: dict[str, str], image_named: Callable[[str], str]) -> dict[str, str]:
    """Extend `files`, the label files by image, with those whose file name matches no image.

    These are paired by the image name written inside them, which `image_named` reads. That name is often wrong, so a
    matching file name comes first.
    """
    if not files or len(files) == len(images):
        return files
    taken = set(files.values())
    by_name = {}
    suffix = os.path.splitext(next(iter(taken)))[1].lower()
    for folder in sorted(set(map(os.path.dirname, taken))):
        for file in map(str, files_in(Path(folder), suffix)):
            with suppress(UserError):  # It may belong to another split, which reports it.
                if file not in taken:
                    by_name[fold(folder_and_name(image_named(file))[1])] = file
    names = {image: fold(os.path.basename(image)) for image in images}
    return {image: by_name[name] for image, name in names.items() if name in by_name} | files


def _without_masks(images: Iterable[str], files: Mapping[str, str], report: Report) -> Iterator[str]:
    """The images, less the masks and depth maps that are named like a labelled image and would pass for background."""
    stems: set[str] = set()
    for image in images:
        if image not in files and any(map(is_mask_folder, Path(image).parent.parts[-2:])):
            stems = stems or {Path(labelled).stem for labelled in files}
            if Path(image).stem in stems:
                report.note("mask or depth map left out", image)
                continue
        yield image
