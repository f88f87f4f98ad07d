"""What a reader is given: one split, and the files that lie in and around it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from pathlib import Path

from models.errors import UserError
from models.file_watch import watched_by_result
from models.files import read_start, read_text
from utils.datasets.discovery.image_paths import locate_images
from utils.datasets.discovery.label_files import LabelFiles
from utils.datasets.discovery.naming import is_image_folder, is_structural, split_named
from utils.datasets.discovery.neighbours import imageless_names, structural_folders, subfolders
from utils.datasets.discovery.paths import Finder, parts_of, stem_of
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.report import Report
from utils.folders import files_in, walk_files
from utils.images import IMAGE_SUFFIXES, is_image

# How many label files are looked into, to tell the format of all.
SNIFFED_FILES = 50

JSON_LINES_SUFFIXES = (".ndjson", ".jsonl")

_WHOLE_SPLIT_SUFFIXES = (".json", ".xml", ".csv", ".tsv", *JSON_LINES_SUFFIXES)
_LABEL_SUFFIXES = (
    *_WHOLE_SPLIT_SUFFIXES,
    ".txt",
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
    """What a reader reads: one path of one split, with its task, a `Finder` for paths, and a `Report` for notes."""

    path: Path
    task: TaskSpec
    finder: Finder
    report: Report

    def images(self) -> list[str]:
        """The image files below the path, or those that it lists. It is an error if there are none."""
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
        """The image files below the path or listed by it. Unlike `images`, it may be empty and makes no notes."""
        if self.path.is_dir():
            return list(filter(is_image, self._files))
        return [] if self.path.suffix.lower() in _WHOLE_SPLIT_SUFFIXES else _read_image_list(self.path, self.finder)

    @cached_property
    def label_files(self) -> LabelFiles:
        """The pairing of the split's images with their label files."""
        return LabelFiles(self.found_images, self.finder, self.path if self.path.is_dir() else None, self._files)

    def sniffed(self, suffix: str) -> Iterator[tuple[str, str]]:
        """A sample of the images' non-empty label files with this suffix, each with the start of its text."""
        starts = ((file, read_start(file)) for file in self.label_files.paired(suffix).values())
        filled = ((file, text) for file, text in starts if text.strip())
        return islice(filled, SNIFFED_FILES)

    def whole_files(self, find: Callable[[Path], list[Path]], is_format: Callable[[Path], bool]) -> list[Path]:
        """The files that label the whole split in one format.

        For a file, that is the path itself if it `is_format`. For a folder, it is what `find` lists in the folder, or
        else in its `annotations` folder.
        """
        if not self.path.is_dir():
            return [self.path] if is_format(self.path) else []
        inner = self.finder.find(self.path, "annotations")
        return find(self.path) or (find(Path(inner)) if inner and os.path.isdir(inner) else [])

    def one_file(self, files: list[Path], what: str) -> Path:
        """The split's label file: the path itself, or for a folder the only one of `files`. `what` names the format."""
        if self.path.is_dir() and len(files) != 1:
            listed = (
                f"several {what} files ({', '.join(file.name for file in files[:5])})"
                if files
                else f"no {what} file at its top"
            )
            raise UserError(f"{self.path} holds {listed}. Name each split's file in a data yaml.")
        return files[0] if self.path.is_dir() else self.path

    def label_like(self) -> list[str]:
        """The files that may hold labels: those named like an image, those in the split's folder, then those above."""
        if not self.found_images and not self.path.is_dir():
            return [str(self.path)]
        folder = Path(os.path.abspath(self.path))
        above = [inner.parent for inner in takewhile(lambda p: is_structural(p.name), (folder, *folder.parents))]
        others = chain(map(os.path.abspath, filter(_is_label_like, self._files)), _label_like_in(*map(str, above)))
        return list(dict.fromkeys(chain(self.label_files.any_paired(), others)))

    def object_labels(self) -> str | None:
        """A file that shows that the images' objects are labelled, in any format, or None.

        That is an image's own label file, or a single file of image names and boxes.
        """
        inside = [file for file in self._files if _is_label_like(file)]
        is_one_each = len(inside) > 1 and 2 * len(inside) >= len(self.found_images)
        listing_boxes = (file for file in self.label_like()[:SNIFFED_FILES] if _lists_boxes(file))
        return next(chain(self.label_files.any_paired(), inside if is_one_each else (), listing_boxes), None)

    def unread(self, read: Iterable[str]) -> list[str]:
        """The files among or beside those `read` that may hold labels too, except those of another split's images."""
        read = set(map(os.path.abspath, read))
        label_folders = sorted(set(map(os.path.dirname, read)))
        folders = {os.path.abspath(os.path.dirname(image)) for image in self.found_images}
        for parent in {os.path.dirname(folder) for folder in folders if split_named(os.path.basename(folder))}:
            folders.update(structural_folders(parent))
        elsewhere = {stem_of(name) for folder in folders for name in self.finder.listing(folder) if is_image(name)}
        elsewhere -= set(map(stem_of, self.found_images))
        beside = (os.path.join(path, name) for path in label_folders for name in self.finder.listing(path).values())
        files = dict.fromkeys(chain(self.label_files.any_paired(), beside, map(os.path.abspath, self._files)))
        read.add(os.path.abspath(self.path))
        return [file for file in files if _is_label_like(file) and file not in read and stem_of(file) not in elsewhere]

    @cached_property
    def _files(self) -> list[str]:
        return list(walk_files(self.path))

    def _holds_splits(self) -> bool:
        """Whether the images below the path lie in both a training folder and a validation or test folder."""
        folders = set(map(os.path.dirname, self.found_images))
        splits = {split_named(name) for folder in folders for name in Path(folder).relative_to(self.path).parts}
        return "train" in splits and bool(splits & {"val", "test"})


@watched_by_result
def _label_like_in(*parents: str) -> list[str]:
    """The files that may hold labels in these folders, and then in their subfolders that are not for images."""
    near = [str(file) for parent in parents for file in files_in(Path(parent), *_LABEL_SUFFIXES)]
    for folder in (folder for parent in parents for folder in subfolders(parent)):
        if not is_structural(os.path.basename(folder)):
            near += [os.path.join(folder, name) for name in sorted(imageless_names(folder))]
    return list(filter(_is_label_like, near))


def _is_label_like(path: str) -> bool:
    name = os.path.basename(path)
    return name.lower().endswith(_LABEL_SUFFIXES) and not _NOT_LABELS.match(name)


def _lists_boxes(file: str) -> bool:
    """Whether the start of a file has both an image's name and something like box coordinates."""
    text = read_start(file)
    return bool(_IMAGE_NAME.search(text) and _BOXES.search(text))


def _read_image_list(path: Path, finder: Finder) -> list[str]:
    """The images of a text file with one on each line: a path, or in VOC's and KITTI's ImageSets a bare name."""
    parents = path.absolute().parents
    lines = [line.strip().strip('"') for line in read_text(path).split("\n")]
    lines = [line for line in lines if line and not line.startswith("#")]
    lines = [re.sub(r"(?i)\s+\S+\.xml$", "", line) for line in lines]  # PaddleDetection's also name the label file.
    written = list(filter(is_image, lines))
    folders = [*parents[:2], Path.cwd(), *parents[2:3]]
    if _is_cvat_list(written, parents[0], finder):
        folders = folders[:1]
    located = dict(zip(written, locate_images(written, folders, finder), strict=True))
    part = "testing" if split_named(path.stem) == "test" else "training"  # KITTI numbers each from 0.
    image_folders = _nearest_image_folders(parents[:3], part) if len(written) < len(lines) else []

    def find(stem: str) -> str:
        images = (finder.image_by_stem(folder, stem) for folder in image_folders)
        return next(filter(None, images), None) or os.path.join(path.parent, stem)

    return [located.get(line) or find(line) for line in lines]


def _nearest_image_folders(parents: Iterable[Path], part: str) -> list[str]:
    """The image folders in the first of these folders that has any, directly or in its subfolder `part`."""
    for parent in parents:
        folders = structural_folders(str(parent)) + structural_folders(str(parent / part))
        if image_folders := [folder for folder in folders if is_image_folder(os.path.basename(folder))]:
            return image_folders
    return []


def _is_cvat_list(written: list[str], folder: Path, finder: Finder) -> bool:
    """Whether a list's `data/` stands for its own folder, as in CVAT's exports, rather than for some other `data`."""
    paths = list(map(parts_of, written))
    if not all(parts[0] == "data" for parts in paths):
        return False
    return any(finder.find(folder, "/".join(parts[1:])) for parts in paths[:SNIFFED_FILES])
