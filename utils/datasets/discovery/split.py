"""What a reader is given: one split, and the files that lie in and around it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path

from models.errors import UserError
from models.files import read_start, read_text
from utils.datasets.discovery.image_paths import locate_images
from utils.datasets.discovery.label_files import LabelFiles
from utils.datasets.discovery.naming import is_image_folder, is_structural, split_named
from utils.datasets.discovery.paths import Finder, fold
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.report import Report
from utils.folders import walk_files
from utils.images import IMAGE_SUFFIXES, is_image

# How many label files are looked into, to tell the format of all.
SNIFFED_FILES = 50

_WHOLE_SPLIT_SUFFIXES = (".json", ".xml", ".csv", ".tsv")
_LABEL_SUFFIXES = (
    *_WHOLE_SPLIT_SUFFIXES,
    ".txt",
    ".jsonl",
    ".ndjson",
    ".geojson",
    ".odgt",
    ".manifest",
    ".mat",
    ".xlsx",
    ".record",
    ".tfrecord",
)
_NOT_LABELS = re.compile(r"(?i)\.|readme|licen[cs]e|copying|classes\.txt")
_IMAGE_NAME = re.compile("(?i)" + "|".join(map(re.escape, IMAGE_SUFFIXES)))
_BOXES = re.compile(
    r"(?i)bbox|b(ou)?nd(ing)?_?box|x_?min|xtl|points|polygon|coordinates|regions|(?:[ ,;\t\n\[]+[\d.]+){4}"
)


@dataclass
class Split:
    """One path of one split, with its task, a way to find files, and a place for notes."""

    path: Path
    task: TaskSpec
    finder: Finder
    report: Report

    def images(self) -> list[str]:
        """The image files below the path, or those that it lists."""
        if not self.found_images:
            raise UserError(f"{self.path}: no images found.")
        if self.path.is_dir() and self._holds_splits():
            self.report.note(
                "folder with training and validation or test images, all read as one split", str(self.path)
            )
        for file in self._files:
            inner = Path(file).relative_to(self.path).parts if file.endswith(("data.yaml", "train.txt")) else ()
            if len(inner) > 1 and (inner[-1] == "data.yaml" or "ImageSets" in inner[1:]):
                self.report.note("dataset within the folder, whose own splits and names are not used", file)
        return self.found_images

    @cached_property
    def found_images(self) -> list[str]:
        """The same, without a complaint or a note."""
        if self.path.is_dir():
            return list(filter(is_image, self._files))
        return [] if self.path.suffix.lower() in _WHOLE_SPLIT_SUFFIXES else _read_image_list(self.path, self.finder)

    @cached_property
    def label_files(self) -> LabelFiles:
        return LabelFiles(self.found_images, self.finder, self.path if self.path.is_dir() else None, self._files)

    def sniffed(self, suffix: str) -> Iterator[tuple[str, str]]:
        """The first few of the images' own label files that are not empty, each with how it starts."""
        starts = ((file, read_start(file)) for file in self.label_files.paired(suffix).values())
        filled = ((file, text) for file, text in starts if text.strip())
        return (pair for _, pair in zip(range(SNIFFED_FILES), filled, strict=False))

    def whole_files(self, find: Callable[[Path], list[Path]], is_own: Callable[[Path], bool]) -> list[Path]:
        """Files that label the whole split: the path if it `is_own`, or what `find` gives for its folders."""
        if not self.path.is_dir():
            return [self.path] if is_own(self.path) else []
        inner = self.finder.find(self.path, "annotations")
        return find(self.path) or (find(Path(inner)) if inner and os.path.isdir(inner) else [])

    def one_file(self, found: list[Path], what: str) -> Path:
        """The path itself, or the only file `found` in it."""
        if self.path.is_dir() and len(found) != 1:
            listed = (
                f"several {what} files ({', '.join(file.name for file in found[:5])})"
                if found
                else f"no {what} file at its top"
            )
            raise UserError(f"{self.path} holds {listed}. Name each split's file in a data yaml.")
        return found[0] if self.path.is_dir() else self.path

    def label_like(self) -> list[str]:
        """Files that may hold labels: the images' own, then those in the split's folder, then those just above it."""
        if not self.found_images and not self.path.is_dir():
            return [str(self.path)]
        folder = Path(os.path.abspath(self.path))
        above = [inner.parent for inner in takewhile(lambda p: is_structural(p.name), (folder, *folder.parents))]
        near = [place / name for place in above for name in self.finder.listing(str(place)).values()]
        near += [inner / name for inner in near if not is_structural(inner.name) for name in self._imageless(inner)]
        others = filter(_is_label_like, chain(map(os.path.abspath, self._files), map(str, near)))
        return list(dict.fromkeys(chain(self.label_files.any_paired(), others)))

    def object_labels(self) -> str | None:
        """A file that shows that the images' objects are labelled: one for each image, or one of names and boxes."""
        inside = [file for file in self._files if _is_label_like(file)]
        is_one_each = len(inside) > 1 and 2 * len(inside) >= len(self.found_images)
        listing_boxes = (file for file in self.label_like()[:SNIFFED_FILES] if _lists_boxes(file))
        return next(chain(self.label_files.any_paired(), inside * is_one_each, listing_boxes), None)

    def unread(self, read: Iterable[str]) -> list[str]:
        """Label-like files among or beside those that were `read`, other than the labels of another split's images."""
        read = set(map(os.path.abspath, read))
        places = set(map(os.path.dirname, read))
        folders = {os.path.abspath(os.path.dirname(image)) for image in self.found_images}
        for parent in {os.path.dirname(folder) for folder in folders if split_named(os.path.basename(folder))}:
            folders |= {os.path.join(parent, name) for name in self.finder.listing(parent).values()}
        elsewhere = {_stem(name) for folder in folders for name in self.finder.listing(folder) if is_image(name)}
        elsewhere -= set(map(_stem, self.found_images))
        beside = (os.path.join(place, name) for place in sorted(places) for name in self.finder.listing(place).values())
        files = dict.fromkeys(chain(self.label_files.any_paired(), beside, map(os.path.abspath, self._files)))
        own = os.path.abspath(self.path)
        return [f for f in files if _is_label_like(f) and f != own and f not in read and _stem(f) not in elsewhere]

    @cached_property
    def _files(self) -> list[str]:
        return list(walk_files(self.path))

    def _imageless(self, folder: Path) -> list[str]:
        names = list(self.finder.listing(str(folder)).values())
        return [] if any(map(is_image, names)) else names

    def _holds_splits(self) -> bool:
        folders = set(map(os.path.dirname, self.found_images))
        splits = {split_named(name) for folder in folders for name in Path(folder).relative_to(self.path).parts}
        return "train" in splits and bool(splits & {"val", "test"})


def _stem(path: str) -> str:
    return fold(os.path.splitext(os.path.basename(path))[0])


def _is_label_like(path: str) -> bool:
    name = os.path.basename(path)
    return name.lower().endswith(_LABEL_SUFFIXES) and not _NOT_LABELS.match(name)


def _lists_boxes(file: str) -> bool:
    text = read_start(file)
    return bool(_IMAGE_NAME.search(text) and _BOXES.search(text))


def _read_image_list(path: Path, finder: Finder) -> list[str]:
    """Lines are paths, or in VOC's and KITTI's ImageSets bare names."""
    parents = path.absolute().parents
    lines = [line.strip().strip('"') for line in read_text(path).split("\n")]
    lines = [line for line in lines if line and not line.startswith("#")]
    lines = [re.sub(r"(?i)\s+\S+\.xml$", "", line) for line in lines]  # PaddleDetection's also name the label file.
    written = list(filter(is_image, lines))
    located = dict(zip(written, locate_images(written, [*parents[:2], Path.cwd(), *parents[2:3]], finder), strict=True))
    part = "testing" if split_named(path.stem) == "test" else "training"  # KITTI numbers each from 0.
    roots = [str(root) for parent in parents[:3] for root in (parent, parent / part)]
    by_stem = [
        os.path.join(root, name) for root in roots for name in filter(is_image_folder, finder.listing(root).values())
    ]

    def find(stem: str) -> str:
        found = (finder.image_by_stem(folder, stem) for folder in by_stem)
        return next(filter(None, found), None) or os.path.join(path.parent, stem)

    return [located.get(line) or find(line) for line in lines]
