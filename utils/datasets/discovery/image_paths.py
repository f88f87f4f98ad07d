"""From the image paths that one file lists to the images on this machine."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from utils.datasets.discovery.naming import SPLIT_WORDS, is_structural, split_named, words_of
from utils.datasets.discovery.paths import Finder, fold, folder_and_name
from utils.folders import is_folder
from utils.images import is_image

# Where Darknet's own guide has users put their images.
_DARKNET_FOLDERS = ("data", "obj")


class _Place(NamedTuple):
    """The real `folder` that a written one means, once its `dropped` leading parts are taken off."""

    folder: str
    dropped: tuple[str, ...]


def locate_images(written: Sequence[str], folders: Sequence[str | Path], finder: Finder) -> list[str]:
    """Each path as seen from one of `folders`. That of a missing image is where it should be.

    A dataset moves as a whole. So each written folder means one real folder, and an image that is not there is
    missing, though one of the same name may lie elsewhere.
    """
    parts = [folder_and_name(path) for path in written]
    names: dict[str, list[str]] = defaultdict(list)
    for folder, name in parts:
        names[folder].append(name)
    places = {folder: place for folder in names if (place := _place(folder, names[folder], folders, finder))}

    # If `/old/set/day` is found as `day`, then `/old/set/night` is `night` or nothing.
    roots = {(_is_foreign(folder), place.dropped) for folder, place in places.items()}
    places = {
        folder: place
        for folder, place in places.items()
        if not any((_is_foreign(folder), place.dropped[:end]) in roots for end in range(len(place.dropped)))
        or (is_structural(place.dropped[-1]) or _is_named_like(place))
    }
    takers = Counter((place.folder, name) for folder, place in places.items() for name in set(names[folder]))

    images = []
    for path, (folder, name) in zip(written, parts, strict=True):
        place = places.get(folder)
        is_contested = place and place.dropped and takers[place.folder, name] > 1
        if place is None or (is_contested and not _is_named_like(place)):
            images.append(os.path.join(folders[0], path))
        else:
            images.append(_image_in(place.folder, name, finder) or os.path.join(place.folder, name))
    return images


def image_folders(label_file: Path) -> list[Path]:
    """Where the images of a file of labels may be: `annotations/instances_val2017.json` has `val2017`."""
    stem, parent = label_file.stem, label_file.absolute().parent
    splits = dict.fromkeys([stem.rpartition("_")[2], *filter(split_named, words_of(stem))])
    splits |= {word: None for split in splits for word in SPLIT_WORDS.get(split_named(split) or "", ())}
    own = [name for split in splits for name in (split, f"images/{split}", f"{split}/images", f"{split}_images")]
    names = (*own, "", "images", "data", "JPEGImages", "imgs", "img")
    return [label_file.parent, *filter(is_folder, (root / name for root in (parent, parent.parent) for name in names))]


def _place(written: str, names: list[str], folders: Sequence[str | Path], finder: Finder) -> _Place | None:
    """The first place that has half of these images, or else the one that has most."""
    parts = tuple(filter(None, written.split("/")))
    best, most, is_here = None, 0, False
    for start in range(len(parts) + 1):
        tail = "/".join(parts[start:]) if start else written
        for root in folders:
            if not (found := finder.find(root, tail)):
                continue
            place = _Place(os.path.normpath(found) if ".." not in tail else found, parts[:start])
            if start and not tail and not _may_be_flattened(written, place):
                continue
            is_here = is_here or any(map(is_image, finder.listing(found)))
            count = sum(bool(_image_in(found, name, finder)) for name in names)
            if 2 * count >= len(names):
                return place
            best, most = (place, count) if count > most else (best, most)
        if is_here:  # The folder is there, so what it lacks is missing.
            break
    return best


def _image_in(folder: str, name: str, finder: Finder) -> str | None:
    """The folder's listing answers for most names, without asking the file system about each."""
    listed = finder.listing(folder).get(fold(name))
    if listed is None and finder.listing(folder):
        return None
    return os.path.join(folder, name) if listed == name else finder.find(folder, name)


def _may_be_flattened(written: str, place: _Place) -> bool:
    """Whether images may be found by their names alone. A folder such as `night` tells which image is meant."""
    last = place.dropped[-1]
    if is_structural(last) or last.lower() in (".", "..", *_DARKNET_FOLDERS) or _is_named_like(place):
        return True
    return _is_foreign(written)


def _is_named_like(place: _Place) -> bool:
    return os.path.basename(os.path.abspath(place.folder)).casefold() == place.dropped[-1].casefold()


def _is_foreign(written: str) -> bool:
    """Whether it tells where the dataset once lay, rather than a place within it."""
    return bool(re.match(r"/|~|\.\.|\w+:", written))
