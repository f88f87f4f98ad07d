"""Resolving the image paths that a label file or an image list holds, which may be those of another machine."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from utils.datasets.discovery.naming import SPLIT_WORDS, is_structural, split_named, words_of
from utils.datasets.discovery.paths import Finder, fold, folder_and_name, is_foreign
from utils.folders import is_folder
from utils.images import is_image

# Where Darknet's own guide has users put their images.
_DARKNET_FOLDERS = ("data", "obj")


class _Location(NamedTuple):
    """Where a written folder really is: at `folder`, once the `dropped` leading parts of its path are taken off."""

    folder: str
    dropped: tuple[str, ...]


def locate_images(written: Sequence[str], folders: Sequence[str | Path], finder: Finder) -> list[str]:
    """Resolve each written image path against one of `folders`. A missing image gets the path where it should be.

    A dataset moves as a whole. So each written folder means one real folder, and an image that is not there is
    missing, though one of the same name may lie elsewhere.
    """
    parts = [folder_and_name(path) for path in written]
    names: dict[str, list[str]] = defaultdict(list)
    for folder, name in parts:
        names[folder].append(name)
    candidates = {folder: _locate_folder(folder, names[folder], folders, finder) for folder in names}
    locations = {folder: location for folder, location in candidates.items() if location}

    # If `/old/set/day` is found as `day`, then `/old/set/night` is `night` or nothing.
    roots = {(is_foreign(folder), location.dropped) for folder, location in locations.items()}
    locations = {
        folder: location
        for folder, location in locations.items()
        if not any((is_foreign(folder), location.dropped[:end]) in roots for end in range(len(location.dropped)))
        or (is_structural(location.dropped[-1]) or _has_written_name(location))
    }
    claim_counts = Counter(
        (location.folder, name) for folder, location in locations.items() for name in set(names[folder])
    )

    images = []
    for path, (folder, name) in zip(written, parts, strict=True):
        location = locations.get(folder)
        is_ambiguous = location and location.dropped and claim_counts[location.folder, name] > 1
        if location is None or (is_ambiguous and not _has_written_name(location)):
            images.append(os.path.join(folders[0], path))
        else:
            images.append(_image_in(location.folder, name, finder) or os.path.join(location.folder, name))
    return images


def image_folders(label_file: Path) -> list[Path]:
    """The folders that may hold a label file's images, such as `val2017` for `annotations/instances_val2017.json`."""
    stem = label_file.stem
    parent = label_file.absolute().parent
    splits = dict.fromkeys([stem.rpartition("_")[2], *filter(split_named, words_of(stem))])
    splits |= {word: None for split in splits for word in SPLIT_WORDS.get(split_named(split) or "", ())}
    by_split = [name for split in splits for name in (split, f"images/{split}", f"{split}/images", f"{split}_images")]
    names = (*by_split, "", "images", "data", "JPEGImages", "imgs", "img")
    return [label_file.parent, *filter(is_folder, (root / name for root in (parent, parent.parent) for name in names))]


def _locate_folder(written: str, names: list[str], folders: Sequence[str | Path], finder: Finder) -> _Location | None:
    """Find a written folder: the first candidate that has half of the images `names`, or else the one with most."""
    parts = tuple(filter(None, written.split("/")))
    best, best_count = None, 0
    has_images = False
    for start in range(len(parts) + 1):
        tail = "/".join(parts[start:]) if start else written
        for root in folders:
            if not (folder := finder.find(root, tail)):
                continue
            location = _Location(os.path.normpath(folder) if ".." not in tail else folder, parts[:start])
            if start and not tail and not _may_be_flattened(written, location):
                continue
            has_images = has_images or any(map(is_image, finder.listing(folder)))
            count = sum(bool(_image_in(folder, name, finder)) for name in names)
            if 2 * count >= len(names):
                return location
            if count > best_count:
                best, best_count = location, count
        if has_images:  # The folder is there, so what it lacks is missing.
            break
    return best


def _image_in(folder: str, name: str, finder: Finder) -> str | None:
    """The path of an image in a folder, or None. The folder's cached listing saves a system call for most names."""
    listed = finder.listing(folder).get(fold(name))
    if listed is None and finder.listing(folder):
        return None
    return os.path.join(folder, name) if listed == name else finder.find(folder, name)


def _may_be_flattened(written: str, location: _Location) -> bool:
    """Whether a written folder may be dropped whole. One such as `night` may not: it says which image is meant."""
    last = location.dropped[-1]
    if is_structural(last) or last.lower() in (".", "..", *_DARKNET_FOLDERS) or _has_written_name(location):
        return True
    return is_foreign(written)


def _has_written_name(location: _Location) -> bool:
    """Whether the real folder is named like the last part that was dropped from the written one."""
    return os.path.basename(os.path.abspath(location.folder)).casefold() == location.dropped[-1].casefold()
