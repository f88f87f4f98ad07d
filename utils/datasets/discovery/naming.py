"""What the names of a dataset's folders and files say about them."""

import re
from pathlib import Path

SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
_SPLITS = {word: split for split, words in (SPLIT_WORDS | {"test": ("test", "testing")}).items() for word in words}


def split_named(name: str) -> str | None:
    """The split that a whole name means: `train`, `val`, `test` or None. `Train2017` and `test_set` are such names."""
    word = name.strip().lower().rstrip("0123456789")
    return _SPLITS.get(re.sub(r"[ _-]?set$", "", word))


def splits_mentioned(name: str) -> set[str]:
    """The splits that any word of a name means: `valid_labels` gives `val`."""
    return {split for word in words_of(name) if (split := split_named(word))}


def is_split(path: Path, split: str) -> bool:
    """Whether a path is named as this split: a file by mentioning it, a folder by being `train` or `train_images`."""
    if path.is_dir():
        return split_named("".join(word for word in words_of(path.name) if not is_image_folder(word))) == split
    return split in splits_mentioned(path.stem)


def is_image_folder(name: str) -> bool:
    """Whether a name is a usual one for a folder of images: `images`, `JPEGImages`, `img_dir` or KITTI's `image_2`."""
    return bool(re.fullmatch(r"(?i)(jpe?g|png)?_?im(age|g)s?[ _-]?(\d*|dir)|leftimg8bit", name))


def is_structural(name: str) -> bool:
    """Whether a folder's name is one that any dataset has, such as `images` or `train`, and so identifies nothing."""
    return is_image_folder(name) or bool(split_named(name))


def words_of(name: str) -> list[str]:
    """The runs of letters in a name, in lower case."""
    return re.findall(r"[^\W\d_]+", name.lower())


def is_mask_folder(name: str) -> bool:
    """Whether a folder's name suggests that its images are masks or depth maps of others."""
    kinds = r"mask|label|annotation|gt|ground.?truth|seg|segmentation|semantic|instance|depth"
    return bool(re.fullmatch(rf"({kinds})[ _-]?(class|object|rgb|map|mask)?s?", name.lower()))
