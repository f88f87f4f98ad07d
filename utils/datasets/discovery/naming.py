"""What the names of a dataset's folders and files say about them."""

import re
from pathlib import Path

SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
_SPLITS = {word: split for split, words in (SPLIT_WORDS | {"test": ("test", "testing")}).items() for word in words}


def split_word(folder_name: str) -> str:
    """A folder's name as it is compared with `SPLIT_WORDS`: `Train2017` gives `train`."""
    return folder_name.lower().rstrip("0123456789")


def split_named(name: str) -> str | None:
    """`train`, `val` or `test`, if the whole name means that, as `Validation` and `test_set` do."""
    return _SPLITS.get(re.sub(r"[ _-]?set$", "", split_word(name.strip())))


def splits_mentioned(name: str) -> set[str]:
    """Those that a word of the name means: `valid_labels` gives `val`."""
    return {split for word in words_of(name) if (split := split_named(word))}


def is_split(path: Path, split: str) -> bool:
    """A file mentions its split. A folder is named by it alone, or as its images."""
    if path.is_dir():
        return split_named("".join(word for word in words_of(path.name) if not is_image_folder(word))) == split
    return split in splits_mentioned(path.stem)


def is_image_folder(name: str) -> bool:
    """Such as `images`, `JPEGImages`, `imgs` and KITTI's `image_2`."""
    return bool(re.fullmatch(r"(?i)(jpe?g|png)?_?im(age|g)s?[ _-]?\d*", name))


def is_structural(name: str) -> bool:
    """Whether a folder is a part of any dataset, and its name tells nothing about the images in it."""
    return is_image_folder(name) or bool(split_named(name))


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def is_mask_folder(name: str) -> bool:
    """Whether its images may be masks or depth maps of others."""
    kinds = r"mask|label|annotation|gt|ground.?truth|seg|segmentation|semantic|instance|depth"
    return bool(re.fullmatch(rf"({kinds})[ _-]?(class|object|rgb|map|mask)?s?", name.lower()))
