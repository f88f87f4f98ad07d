"""Recognising the images of a split that are masks of its other images."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.file_watch import note_file
from utils.datasets.discovery.naming import is_mask_folder, words_of
from utils.images import UnreadableImageError, read_image

# More subfolders than this are classes or scenes, not images and their masks.
MAX_FOLDERS = 8
SAMPLED_PAIRS = 5

# Each image's name, as its runs of letters and of digits, by the image's path.
_Names = dict[str, tuple[str, ...]]


class _Look(NamedTuple):
    """What an image's pixels show.

    Attributes:
        is_flat: whether it is made of even regions in a few colours, as a mask is.
        aspect: its longer side over its shorter.
    """

    is_flat: bool
    is_grey: bool
    aspect: float


def find_masks(folder: Path, images: Sequence[str]) -> dict[str, str]:
    """Map each of the images below a folder that is a mask to the image that it labels. Empty if none is a mask.

    A mask is named after its image, as `b/wall_0_gt.png` is after `a/wall_0.jpg`. So are the photos of many classes,
    such as `mask/1.jpg` and `no_mask/1.jpg`, and so the pixels of a few pairs decide.
    """
    paths = {image: os.path.splitext(image)[0].removeprefix(os.path.join(folder, "")) for image in images}
    look = cache(_look)
    for mask_names, image_names in _divisions(paths):
        pairs = _pair(mask_names, image_names)
        if 2 * len(pairs) <= len(mask_names):
            continue
        if _are_named_as_masks(pairs, paths) or _look_like_masks(pairs, paths, look):
            return pairs
    return {}


def pair_by_numbers(masks: Sequence[str], images: Sequence[str]) -> dict[str, str]:
    """Map each of one folder's masks to the image in another that is numbered alike, as `gt_07` is like `img7`."""
    return _pair(*({path: _tokens(Path(path).stem) for path in paths} for paths in (masks, images)))


def _divisions(paths: Mapping[str, str]) -> Iterator[tuple[_Names, _Names]]:
    """Each way to divide the images into masks and others: by two subfolders, then by a word such as `mask`."""
    by_folder: dict[str, _Names] = defaultdict(dict)
    for image, path in paths.items():
        folder, _, below = path.partition(os.sep)
        by_folder[folder][image] = _tokens(below)
    if len(by_folder) <= MAX_FOLDERS:
        yield from permutations(by_folder.values(), 2)
    masks = {image: _tokens(path) for image, path in paths.items() if _mentions_masks(path)}
    if 0 < len(masks) < len(paths):
        others = {image: _tokens(path) for image, path in paths.items() if image not in masks}
        yield _without_own_words(masks, others), _without_own_words(others, masks)


def _tokens(path: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") for token in re.findall(r"[^\W\d_]+|\d+", path.casefold()))


def _mentions_masks(path: str) -> bool:
    return any(map(is_mask_folder, words_of(path)))


def _without_own_words(names: _Names, others: _Names) -> _Names:
    """The names without the words that all of them have and none of the `others`, such as `img` or `mask`."""
    shared = set.intersection(*map(set, names.values())).difference(*others.values())
    return {image: tuple(token for token in name if token not in shared) for image, name in names.items()}


def _pair(masks: _Names, images: _Names) -> dict[str, str]:
    """Map each mask to the image whose name it has, or starts with."""
    by_name = {name: image for image, name in _without_own_words(images, masks).items()}
    pairs = {}
    for mask, name in _without_own_words(masks, images).items():
        starts = (name[:length] for length in range(len(name), -1, -1))
        if image := next(filter(None, map(by_name.get, starts)), None):
            pairs[mask] = image
    return pairs


def _are_named_as_masks(pairs: Mapping[str, str], paths: Mapping[str, str]) -> bool:
    """Whether the pairs differ only in a folder such as `masks` or `depth`. `mask` and `no masks` name classes."""
    for mask, image in pairs.items():
        mask_folder, _, mask_name = paths[mask].lower().partition(os.sep)
        image_folder, _, image_name = paths[image].lower().partition(os.sep)
        is_class = mask_folder == "mask" or mask_folder.rstrip("s") in image_folder
        if mask_name != image_name or is_class or not is_mask_folder(mask_folder):
            return False
    return True


def _look_like_masks(pairs: Mapping[str, str], paths: Mapping[str, str], look: Callable[[str], _Look]) -> bool:
    """Whether most of a sample of the pairs look like a mask and its image."""

    def is_pair(mask: str) -> bool:
        mask_look, image_look = look(mask), look(pairs[mask])
        if not math.isclose(mask_look.aspect, image_look.aspect, rel_tol=0.02):
            return False
        if mask_look.is_flat and not image_look.is_flat:
            return True
        # Drawings are as flat as their masks, and depth maps are not flat, so these take two signs.
        is_named = _mentions_masks(paths[mask]) and "mask" not in paths[pairs[mask]].lower()
        return mask_look.is_flat + is_named + (mask_look.is_grey and not image_look.is_grey) >= 2

    sample = list(pairs)[:: max(len(pairs) // SAMPLED_PAIRS, 1)][:SAMPLED_PAIRS]
    return 2 * sum(map(is_pair, sample)) > len(sample)


def _look(image: str) -> _Look:
    note_file(image)
    try:
        pixels = read_image(image)
    except UnreadableImageError:  # It is reported once the split is read.
        return _Look(is_flat=False, is_grey=False, aspect=math.nan)
    rows = pixels[:: max(len(pixels) // 64, 1)]
    colours = rows @ np.array([65536, 256, 1])
    # The limits leave room for the ripples that JPEG puts around a mask's edges.
    commonest = np.sort(np.unique(colours, return_counts=True)[1])[-32:]
    has_few_colours = commonest.sum() >= 0.9 * colours.size
    is_even = np.count_nonzero(np.diff(colours)) <= 0.4 * colours.size
    is_grey = (rows == rows[..., :1]).all()
    return _Look(bool(has_few_colours and is_even), bool(is_grey), max(pixels.shape[:2]) / min(pixels.shape[:2]))
