"""Pairing each image with its label file, by name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from models.errors import UserError
from utils.datasets.discovery.naming import is_image_folder, split_named, splits_mentioned, words_of
from utils.datasets.discovery.neighbours import Pattern, label_folders
from utils.datasets.discovery.paths import Finder, fold, stem_of
from utils.images import is_image

# File paths by their stems, as `fold` normalises them.
Index = dict[str, list[str]]


class LabelFiles:
    """Finds the label file of each image of a split.

    It looks in the usual folders first, then in folders without images beside the images' own, then in any folder
    without images below the root.

    Args:
        root: the split's folder, which may have a folder of labels beside it too.
        files: all files below the root.
    """

    def __init__(
        self, images: Iterable[str], finder: Finder, root: Path | None = None, files: Iterable[str] = ()
    ) -> None:
        self._finder = finder
        self._root = root and os.path.abspath(root)
        self._files = [os.path.abspath(file) for file in files if not is_image(file)]
        self._images: dict[str, list[str]] = defaultdict(list)
        for image in images:
            self._images[os.path.abspath(os.path.dirname(image))].append(image)
        self._paired: dict[str, dict[str, str]] = {}
        self._image_stems: dict[str, set[str]] = {}
        self._suffixes: dict[str, set[str]] = {}
        self._beside: dict[Pattern, Index] = {}

    def paired(self, suffix: str) -> dict[str, str]:
        """Each image's label file with this suffix, by image. Images that have none are left out."""
        if suffix not in self._paired:
            files: dict[str, str] = {}
            unpaired_folders = []
            for folder in self._images:
                self._finder.listing(folder)  # Listed once, a large folder answers every lookup in it.
                if usual_files := self._in_usual_folders(folder, suffix):
                    files |= usual_files
                else:
                    unpaired_folders.append(folder)
            files |= self._guess(unpaired_folders, suffix, self._indices_beside, set(files.values()))
            self._paired[suffix] = files or self._guess(unpaired_folders, suffix, lambda _: [self._anywhere], set())
        return self._paired[suffix]

    def any_paired(self) -> Iterator[str]:
        """The files of any kind, other than images, that are named like one of the images."""
        for folder, images in self._images.items():
            stems = {stem for image in images for stem in _stems(image)}
            for name in self._finder.listing(folder).values():
                if stem_of(name) in stems and os.path.splitext(name)[1] and not is_image(name):
                    yield os.path.join(folder, name)
            for index in filter(None, (*self._indices_beside(folder), self._anywhere)):
                files = (file for stem in sorted(stems) for file in index.get(stem, ())[:3])
                yield from (file for file in files if _splits_agree(folder, file))

    def _in_usual_folders(self, folder: str, suffix: str) -> dict[str, str]:
        """The label files of one folder's images that lie where YOLO, VOC or KITTI put them, by image."""
        names = ("labels", "labelTxt") if suffix == ".txt" else ("Annotations", "labels")
        candidates = [path for name in names for path in _conventional_folders(folder, name, self._finder)]
        if camera := re.fullmatch(r"(?i)image_(\d+)", os.path.basename(folder)):  # KITTI's
            candidates.append(os.path.join(os.path.dirname(folder), f"label_{camera[1]}"))
        folders = [path for path in dict.fromkeys(candidates) if suffix in self._suffixes_in(path)]
        if not folders:
            return {}
        files = {image: self._first_file(folders, image, suffix) for image in self._images[folder]}
        return {image: file for image, file in files.items() if file}

    def _first_file(self, folders: list[str], image: str, suffix: str) -> str | None:
        """The label file named like an image, as `a.xml` or `a.jpg.xml`, in the first of these folders that has one."""
        for folder in folders:
            listing = self._finder.listing(folder)
            for wanted in (os.path.splitext(os.path.basename(image))[0] + suffix, os.path.basename(image) + suffix):
                if name := listing.get(fold(wanted)):
                    is_twin = name != wanted and os.path.exists(os.path.join(folder, wanted))  # A.txt and a.txt
                    return os.path.join(folder, wanted if is_twin else name)
        return None

    def _guess(
        self, folders: list[str], suffix: str, indices: Callable[[str], Iterable[Index]], taken: set[str]
    ) -> dict[str, str]:
        """Pair the images of each folder with files of their names, from the first of its `indices` that has any.

        An image is skipped if such a file is `taken`. A file that fits several images goes to the likeliest.
        """
        images_by_file = defaultdict(list)
        for folder in folders:
            matches = (
                dict(self._matches(folder, suffix, index, taken))
                for index in indices(folder)
                if self._may_fit(folder, index)
            )
            for image, file in next(filter(None, matches), {}).items():
                images_by_file[file].append(image)
        return {
            _likeliest(file, images, f"{file} fits several images"): file for file, images in images_by_file.items()
        }

    def _may_fit(self, folder: str, index: Index) -> bool:
        """Whether the index has a file named like any image of the folder."""
        if index and folder not in self._image_stems:
            self._image_stems[folder] = {stem for image in self._images[folder] for stem in _stems(image)}
        return bool(index) and not self._image_stems[folder].isdisjoint(index)

    def _matches(self, folder: str, suffix: str, index: Index, taken: set[str]) -> Iterator[tuple[str, str]]:
        """Each image of the folder that has a label file in the index, with that file."""
        chosen: list[str] = []  # The last match's folder is tried first, so that the choice is made once.
        for image in self._images[folder]:
            if not (file := self._first_file(chosen, image, suffix)):
                named = (path for stem in _stems(image) for path in index.get(stem, ()))
                files = [path for path in named if path.lower().endswith(suffix) and _splits_agree(folder, path)]
                if not files or not taken.isdisjoint(files):
                    continue
                file = _likeliest(image, files, f"{image} has several label files")
                chosen = [os.path.dirname(file)]
            yield image, file

    @cached_property
    def _anywhere(self) -> Index:
        """An index of the files in every folder without images below the root."""
        index = defaultdict(list)
        for file in self._files:
            if os.path.dirname(file) not in self._images and os.path.splitext(file)[1]:
                index[stem_of(file)].append(file)
        return index

    def _indices_beside(self, folder: str) -> Iterator[Index]:
        """Indices of the files near an image folder, nearest first."""
        return map(self._index, self._patterns_beside(folder))

    def _patterns_beside(self, folder: str) -> Iterator[Pattern]:
        """The folders near an image folder, nearest first.

        For `images/train`, they are `images/train/*`, `images/*`, `*/train`, `*` and then `images/*/train`.
        """
        parts = Path(folder).parts
        named = [depth for depth in range(1, len(parts)) if is_image_folder(parts[depth])][-1:]
        if self._root and Path(folder).is_relative_to(self._root):
            named.append(len(Path(self._root).parts) - 1)
        split_parent = [len(parts) - 2] if split_named(parts[-1]) else []
        for depth in sorted({len(parts), len(parts) - 1, *named, *split_parent} - {0, -1}, reverse=True):
            parent, tail = os.path.join(*parts[:depth]), parts[depth + 1 :]
            yield parent, tail
            if tail and all(map(split_named, tail)):
                yield parent, ()
        yield os.path.dirname(folder), parts[-1:]

    @cached_property
    def _label_folders(self) -> dict[Pattern, list[str]]:
        patterns = dict.fromkeys(pattern for folder in self._images for pattern in self._patterns_beside(folder))
        stems = frozenset(stem for images in self._images.values() for image in images for stem in _stems(image))
        return label_folders(tuple(patterns), stems)

    def _index(self, pattern: Pattern) -> Index:
        """An index of the files in the folders that match a pattern and may label the split."""
        if pattern not in self._beside:
            index = self._beside[pattern] = defaultdict(list)
            for folder in self._label_folders.get(pattern, ()):
                for name in self._finder.listing(folder).values():
                    if os.path.splitext(name)[1]:
                        index[stem_of(name)].append(os.path.join(folder, name))
        return self._beside[pattern]

    def _suffixes_in(self, folder: str) -> set[str]:
        if folder not in self._suffixes:
            self._suffixes[folder] = {os.path.splitext(name)[1] for name in self._finder.listing(folder)}
        return self._suffixes[folder]


def _conventional_folders(folder: str, name: str, finder: Finder) -> list[str]:
    """The usual label folders for an image folder: its path with `name` for `images`, itself, and `name` within it."""
    parts = Path(os.path.abspath(folder)).parts
    depth = next((at for at in reversed(range(len(parts))) if parts[at].lower() in ("images", "jpegimages")), None)
    mirrored = depth and finder.find(os.path.join(*parts[:depth]), "/".join([name, *parts[depth + 1 :]]))
    return [path for path in (mirrored, folder, finder.find(folder, name)) if path]


def _stems(image: str) -> tuple[str, str]:
    """The stems that an image's label file may have: `a.jpg` may be labelled by `a.xml` or by `a.jpg.xml`."""
    return stem_of(image), fold(os.path.basename(image))


def _without_common_parent(first: str, second: str) -> tuple[str, str]:
    """Two paths without the leading folders that they share."""
    shared = os.path.commonpath([first, second])
    return first[len(shared) :], second[len(shared) :]


def _splits_agree(folder: str, file: str) -> bool:
    """Whether a label file may be of an image folder's split: `val_xml` does not label the images in `train`."""
    image_splits, label_splits = map(splits_mentioned, _without_common_parent(folder, os.path.dirname(file)))
    return not image_splits or not label_splits or image_splits == label_splits


def _likeliest(path: str, candidates: list[str], problem: str) -> str:
    """The candidate whose folder is named most like that of `path`, as `day_xml` for `day`. A tie raises `problem`."""

    def similarity(candidate: str) -> tuple[int, bool]:
        path_tail, candidate_tail = _without_common_parent(
            *(os.path.dirname(os.path.abspath(file)) for file in (path, candidate))
        )
        words = [{*words_of(side), "".join(filter(str.isdecimal, side))} - {""} for side in (path_tail, candidate_tail)]
        return len(words[0] & words[1]), bool(re.search(r"(?i)im(age|g)|label|annot", candidate_tail))

    if len(set(map(os.path.dirname, candidates))) == 1:
        return candidates[0]
    first, second, *_ = sorted(candidates, key=similarity, reverse=True)
    if similarity(first) == similarity(second):
        raise UserError(
            f"{problem}: {first} and {second}. Name the right folders `images` and `labels`, or move the other away."
        )
    return first
