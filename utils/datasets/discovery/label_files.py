"""Pairing images with their own label files, by name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from models.errors import UserError
from utils.datasets.discovery.naming import is_image_folder, split_named, splits_mentioned, words_of
from utils.datasets.discovery.paths import Finder, fold
from utils.images import is_image

# Files by their folded stems.
Index = dict[str, list[str]]


class LabelFiles:
    """A label file lies in a usual place; or else in a folder without images, beside the images' own if possible.

    Args:
        root: the split's folder, which may have such a folder beside it too.
        files: all that are below it.
    """

    def __init__(
        self, images: Iterable[str], finder: Finder, root: Path | None = None, files: Iterable[str] = ()
    ) -> None:
        self._finder, self._root = finder, root and os.path.abspath(root)
        self._files = [os.path.abspath(file) for file in files if not is_image(file)]
        self._images: dict[str, list[str]] = defaultdict(list)
        for image in images:
            self._images[os.path.abspath(os.path.dirname(image))].append(image)
        self._paired: dict[str, dict[str, str]] = {}
        self._image_stems: dict[str, set[str]] = {}
        self._suffixes: dict[str, set[str]] = {}
        self._children: dict[str, dict[str, list[str]]] = {}
        self._beside: dict[tuple[str, tuple[str, ...]], Index] = {}

    def paired(self, suffix: str) -> dict[str, str]:
        """By image, the files with this suffix. Images that have none are left out."""
        if suffix not in self._paired:
            usual, unusual = dict[str, str](), list[str]()
            for folder, images in self._images.items():
                places = [place for place in self._usual_places(folder, suffix) if suffix in self._suffixes_in(place)]
                found = {image: file for image in images if places and (file := self._first(places, image, suffix))}
                usual |= found
                unusual += [] if found else [folder]
            near = usual | self._guess(unusual, suffix, self._indices_beside, set(usual.values()))
            self._paired[suffix] = near or self._guess(unusual, suffix, lambda _: [self._anywhere], set())
        return self._paired[suffix]

    def any_paired(self) -> Iterator[str]:
        """Files of any kind that are named like an image, but for images."""
        for folder, images in self._images.items():
            stems = {stem for image in images for stem in _stems(image)}
            for name in self._finder.listing(folder).values():
                if _stem(name) in stems and os.path.splitext(name)[1] and not is_image(name):
                    yield os.path.join(folder, name)
            for index in filter(None, (*self._indices_beside(folder), self._anywhere)):
                yield from (file for stem in sorted(stems) for file in index.get(stem, ())[:3] if _agree(folder, file))

    def _usual_places(self, folder: str, suffix: str) -> list[str]:
        names = ("labels",) if suffix == ".txt" else ("Annotations", "labels")
        places = [place for name in names for place in usual_places(folder, name, self._finder)]
        if camera := re.fullmatch(r"(?i)image_(\d+)", os.path.basename(folder)):  # KITTI's
            places.append(os.path.join(os.path.dirname(folder), f"label_{camera[1]}"))
        return list(dict.fromkeys(places))

    def _first(self, places: list[str], image: str, suffix: str) -> str | None:
        for place in places:
            listing = self._finder.listing(place)
            for wanted in (os.path.splitext(os.path.basename(image))[0] + suffix, os.path.basename(image) + suffix):
                if name := listing.get(fold(wanted)):
                    is_twin = name != wanted and os.path.exists(os.path.join(place, wanted))  # A.txt and a.txt
                    return os.path.join(place, wanted if is_twin else name)
        return None

    def _guess(
        self, folders: list[str], suffix: str, indices: Callable[[str], Iterable[Index]], taken: set[str]
    ) -> dict[str, str]:
        """For each folder's images, the files of their names in its first index that has any."""
        takers = defaultdict(list)
        for folder in folders:
            found = (
                dict(self._fitting(folder, suffix, index, taken))
                for index in indices(folder)
                if self._may_fit(folder, index)
            )
            for image, file in next(filter(None, found), {}).items():
                takers[file].append(image)
        return {_likeliest(file, images, f"{file} fits several images"): file for file, images in takers.items()}

    def _may_fit(self, folder: str, index: Index) -> bool:
        if index and folder not in self._image_stems:
            self._image_stems[folder] = {stem for image in self._images[folder] for stem in _stems(image)}
        return bool(index) and not self._image_stems[folder].isdisjoint(index)

    def _fitting(self, folder: str, suffix: str, index: Index, taken: set[str]) -> Iterator[tuple[str, str]]:
        chosen: list[str] = []  # Its other images are looked for there first, so that the choice is made once.
        for image in self._images[folder]:
            if not (file := self._first(chosen, image, suffix)):
                named = (own for stem in _stems(image) for own in index.get(stem, ()) if own.lower().endswith(suffix))
                files = [own for own in named if _agree(folder, own)]
                if not files or not taken.isdisjoint(files):
                    continue
                file = _likeliest(image, files, f"{image} has several label files")
                chosen = [os.path.dirname(file)]
            yield image, file

    @cached_property
    def _anywhere(self) -> Index:
        """The files in every folder without images below the root."""
        index = defaultdict(list)
        for file in self._files:
            if os.path.dirname(file) not in self._images and os.path.splitext(file)[1]:
                index[_stem(os.path.basename(file))].append(file)
        return index

    def _indices_beside(self, folder: str) -> Iterator[Index]:
        """For `images/train`, the files in `images/train/*`, `images/*`, `*/train`, `*` and then `images/*/train`."""
        parts = Path(folder).parts
        named = [depth for depth in range(1, len(parts)) if is_image_folder(parts[depth])][-1:]
        if self._root and Path(folder).is_relative_to(self._root):
            named.append(len(Path(self._root).parts) - 1)
        split_parent = [len(parts) - 2] if split_named(parts[-1]) else []
        for depth in sorted({len(parts), len(parts) - 1, *named, *split_parent} - {0, -1}, reverse=True):
            parent, tail = os.path.join(*parts[:depth]), parts[depth + 1 :]
            yield self._index(parent, tail)
            if tail and all(map(split_named, tail)):
                yield self._index(parent, ())
        yield self._index(os.path.dirname(folder), parts[-1:])

    def _index(self, parent: str, tail: tuple[str, ...]) -> Index:
        """By stem, the files in `parent/*/tail`. A folder with images is left out: its labels are their own."""
        if (parent, tail) not in self._beside:
            index = self._beside[parent, tail] = defaultdict(list)
            for place in self._without_images(parent).get(fold(tail[0]) if tail else "", ()):
                place = (self._finder.find(place, "/".join(tail)) or "") if tail else place
                names = self._finder.listing(place).values()
                for name in () if any(map(is_image, names)) else names:
                    if os.path.splitext(name)[1]:
                        index[_stem(name)].append(os.path.join(place, name))
        return self._beside[parent, tail]

    def _without_images(self, parent: str) -> dict[str, list[str]]:
        """Its folders that have no images of their own: all under "", and under each name that they hold."""
        if parent not in self._children:
            holders = self._children[parent] = defaultdict(list)
            for name in self._finder.listing(parent).values():
                child = os.path.join(parent, name)
                if not name.startswith((".", "__MACOSX")) and not is_image(name) and os.path.isdir(child):
                    entries = self._finder.listing(child)
                    for entry in () if any(map(is_image, entries)) else ("", *entries):
                        holders[entry].append(child)
        return self._children[parent]

    def _suffixes_in(self, folder: str) -> set[str]:
        if folder not in self._suffixes:
            self._suffixes[folder] = {os.path.splitext(name)[1] for name in self._finder.listing(folder)}
        return self._suffixes[folder]


def usual_places(folder: str, name: str, finder: Finder) -> list[str]:
    """For images in `folder`: the same place with `name` for `images`, the folder itself, and `name` within it."""
    parts = Path(os.path.abspath(folder)).parts
    depth = next((at for at in reversed(range(len(parts))) if parts[at].lower() in ("images", "jpegimages")), None)
    mirrored = depth and finder.find(os.path.join(*parts[:depth]), "/".join([name, *parts[depth + 1 :]]))
    return [place for place in (mirrored, folder, finder.find(folder, name)) if place]


def _stem(name: str) -> str:
    return fold(os.path.splitext(name)[0])


def _stems(image: str) -> tuple[str, str]:
    """`a.jpg` may be labelled by `a.xml` or by `a.jpg.xml`."""
    return _stem(os.path.basename(image)), fold(os.path.basename(image))


def _differing(first: str, second: str) -> tuple[str, str]:
    """Two paths without the folders that they start with alike."""
    shared = os.path.commonpath([first, second])
    return first[len(shared) :], second[len(shared) :]


def _agree(folder: str, file: str) -> bool:
    """`val_xml` does not label the images in `train`."""
    ours, theirs = map(splits_mentioned, _differing(folder, os.path.dirname(file)))
    return not ours or not theirs or ours == theirs


def _likeliest(own: str, others: list[str], problem: str) -> str:
    """The one whose folder is named most like that of `own`: `day_xml` for `day`."""

    def likeness(other: str) -> tuple[int, bool]:
        ours, theirs = _differing(*(os.path.dirname(os.path.abspath(path)) for path in (own, other)))
        words = [{*words_of(side), "".join(filter(str.isdecimal, side))} - {""} for side in (ours, theirs)]
        return len(words[0] & words[1]), bool(re.search(r"(?i)im(age|g)|label|annot", theirs))

    if len(set(map(os.path.dirname, others))) == 1:
        return others[0]
    first, second, *_ = sorted(others, key=likeness, reverse=True)
    if likeness(first) == likeness(second):
        raise UserError(
            f"{problem}: {first} and {second}. Name the right folders `images` and `labels`, or move the other away."
        )
    return first
