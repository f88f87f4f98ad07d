"""Pairing each image of a split with its mask image, in the layouts that semantic datasets are published in."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from models.errors import UserError
from models.file_watch import watched_by_result
from utils.datasets.discovery.mask_images import find_masks, pair_by_numbers
from utils.datasets.discovery.naming import is_image_folder, splits_mentioned, words_of
from utils.datasets.discovery.neighbours import subfolders
from utils.datasets.discovery.paths import stem_of
from utils.datasets.discovery.split import Split
from utils.images import is_image

_SPLIT = r"(?:training|train|validation|valid|val|testing|test)"
_MASK_FOLDER = re.compile(
    rf"({_SPLIT}[ _-]?)?(mask|label|annotation|annot|ann|gt|ground.?truth|seg|segmentation|semantic|target)s?"
    rf"[ _-]?(class|rgb|map|mask|dir|fine|coarse|id)?s?([ _-]?{_SPLIT})?"
)
# Folders and endings of images that lie among the masks, and are not of classes or not to be read first.
_OTHER_FOLDER = re.compile(r"depth.*|disparity|instance.*|segmentationobject.*|.*visuali[sz]ation")
_OTHER_ENDING = re.compile(r".*[ _.-](colou?r|instance\w*|depth|vis|viz)")
_IMAGE_ENDING = re.compile(r"[ _.-](leftimg8bit|sat|img|image|rgb)$")
_LAST_WORD = re.compile(r"[ _.-][^\W\d_][^\W_]*$")


def stated_mask_folder(split: Split) -> str | None:
    """Return the `masks_dir` of the task's yaml, which Ultralytics' semantic datasets have."""
    return next((str(entries["masks_dir"]) for entries in split.task.descriptions if "masks_dir" in entries), None)


def pair_with_masks(split: Split) -> dict[str, str | None]:
    """Map each image of a split to its mask, or to None. It is empty if no image has one.

    Masks lie in a folder beside that of the images, as `masks/train` is beside `images/train`. Otherwise they are among
    the split's own files, where their names and pixels tell them.
    """
    root = split.path if split.path.is_dir() else None
    files = [file for file in split.found_images if not any(map(_OTHER_FOLDER.fullmatch, _folders(file, root)))]
    by_folder = defaultdict(list)
    for file in files:
        if not any(map(_MASK_FOLDER.fullmatch, _folders(file, root))):
            by_folder[os.path.dirname(file)].append(file)
    masks: dict[str, str] = {}
    for folder, images in by_folder.items():
        pairings = (_pair(_images_in(beside, split), images) for beside in _mask_folders(folder, split))
        masks |= next(filter(None, pairings), {})
    if masks:
        files = [image for images in by_folder.values() for image in images]
    elif root:
        masks = find_masks(root, [file for file in files if not _OTHER_ENDING.fullmatch(stem_of(file))])
        files = [file for file in files if file not in masks and not _OTHER_ENDING.fullmatch(stem_of(file))]
    candidates = defaultdict(list)
    for mask, image in masks.items():
        candidates[image].append(mask)
    return {image: _best(image, candidates[image]) if image in candidates else None for image in files if masks}


def _folders(file: str, root: Path | None) -> list[str]:
    """Return the names of the folders between a split's own and a file in it, in lower case."""
    return [part.lower() for part in Path(file).relative_to(root).parts[:-1]] if root else []


def _mask_folders(folder: str, split: Split) -> Iterator[str]:
    """Yield the paths that a folder of images has with a mask folder's name in place of `images` or `train`."""
    parts, stated = Path(os.path.abspath(folder)).parts, stated_mask_folder(split)
    for depth in range(len(parts) - 1, max(len(parts) - 4, 0), -1):
        name, parent = parts[depth], os.path.join(*parts[:depth])
        if is_image_folder(name) or splits_mentioned(name) or any(map(is_image_folder, words_of(name))):
            for beside in [stated] if stated else _mask_folders_in(parent):
                same_split = splits_mentioned(re.sub("(?i)annot$", "", beside)) == splits_mentioned(name)
                if (stated or same_split) and (
                    path := split.finder.find(parent, "/".join([beside, *parts[depth + 1 :]]))
                ):
                    yield path


@watched_by_result
def _mask_folders_in(parent: str) -> list[str]:
    """Return the names of a folder's subfolders that are named for masks, the likeliest first."""
    names = [name for name in map(os.path.basename, subfolders(parent)) if _MASK_FOLDER.fullmatch(name.lower())]
    return sorted(names, key=lambda name: (bool(re.search("(?i)coarse|rgb", name)), "mask" not in name.lower()))


def _images_in(folder: str, split: Split) -> list[str]:
    return [os.path.join(folder, name) for name in split.finder.listing(folder).values() if is_image(name)]


def _pair(masks: Sequence[str], images: Sequence[str]) -> dict[str, str]:
    """Map each mask to the image whose name it has, perhaps with words after it, as `a_gtFine_labelIds` has `a`'s."""
    by_name = {_IMAGE_ENDING.sub("", stem_of(image)): image for image in images}
    by_name |= {stem_of(image): image for image in images}
    pairs = {}
    for mask in masks:
        name = stem_of(mask)
        while name not in by_name and _LAST_WORD.search(name):
            name = _LAST_WORD.sub("", name)
        if name in by_name:
            pairs[mask] = by_name[name]
    return pairs or (pair_by_numbers(masks, images) if masks else {})


def _best(image: str, masks: list[str]) -> str:
    """Choose an image's mask: the one of its very name, or else of class ids, and a lossless one before a JPEG."""

    def rank(mask: str) -> tuple[bool, ...]:
        name = stem_of(mask)
        is_lossy = mask.lower().endswith((".jpg", ".jpeg"))
        return name != stem_of(image), bool(_OTHER_ENDING.fullmatch(name)), not name.endswith("labelids"), is_lossy

    first, *others = sorted(masks, key=rank)
    if others and rank(others[0]) == rank(first):
        raise UserError(f"{image} has several masks: {first} and {others[0]}. A semantic dataset has one for an image.")
    return first
