"""Searching the folders around a dataset for its labels.

Each search is watched by its result, so that an unrelated folder beside the dataset leaves its index valid.
"""

import os
from collections import defaultdict
from functools import cache

from models.file_watch import watched_by_result
from utils.datasets.discovery.naming import is_structural, splits_mentioned
from utils.datasets.discovery.paths import Finder, fold, stem_of
from utils.images import is_image

# The folders `parent/*/tail`, as the parent and the parts of the tail.
Pattern = tuple[str, tuple[str, ...]]


@watched_by_result
def label_folders(patterns: tuple[Pattern, ...], stems: frozenset[str]) -> dict[Pattern, list[str]]:
    """For each pattern, the folders that match it and hold a file with one of these stems.

    A folder with images is left out, since its labels are theirs.
    """
    finder = Finder()
    names_in = cache(imageless_names)

    @cache
    def children(parent: str) -> dict[str, list[str]]:
        """The subfolders without images: all of them under "", and each under the names of its own subfolders."""
        holders = defaultdict(list)
        for child in filter(names_in, subfolders(parent)):
            for name in ("", *map(os.path.basename, subfolders(child))):
                holders[fold(name)].append(child)
        return holders

    matches = {}
    for parent, tail in patterns:
        holders = children(parent).get(fold(tail[0]) if tail else "", ())
        folders = filter(None, (finder.find(holder, "/".join(tail)) if tail else holder for holder in holders))
        matches[parent, tail] = [folder for folder in folders if not stems.isdisjoint(map(stem_of, names_in(folder)))]
    return {pattern: folders for pattern, folders in matches.items() if folders}


def subfolders(parent: str) -> list[str]:
    """The paths of a folder's subfolders, sorted and without hidden ones. The listing is not watched."""
    try:
        with os.scandir(parent) as entries:
            return sorted(e.path for e in entries if e.is_dir() and not e.name.startswith((".", "__MACOSX")))
    except (OSError, ValueError):
        return []


def imageless_names(folder: str) -> list[str]:
    """The names in a folder, in any order, or none if it holds an image. The listing is not watched."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return []
    return [] if any(map(is_image, names)) else names


@watched_by_result
def structural_folders(parent: str) -> list[str]:
    """The paths of the subfolders that are named for a split or for images, such as `train`, `val_day` or `imgs`."""
    return [path for path in subfolders(parent) if _is_layout_name(os.path.basename(path))]


def _is_layout_name(name: str) -> bool:
    return is_structural(name) or bool(splits_mentioned(name))
