"""Keeping the scored images apart from the training images: holding some out, and leaving out copies."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.file_watch import note_file
from utils.datasets.discovery.naming import is_image_folder, is_split
from utils.datasets.discovery.paths import Finder
from utils.datasets.image_hashes import image_hash
from utils.datasets.reading import Reading, read_task
from utils.datasets.records import Data, Record
from utils.datasets.report import Report, progress

HELD_OUT_SHARE = 0.15


class Holdout:
    """Gives each task's `Reading` a `val` of images that no task trains on.

    Args:
        reports: by task.
        avoided: the hashes of images that are held out only if there are too few others.

    Attributes:
        held: after `hold_out`, the real paths that it took for the tasks without a validation split.
    """

    def __init__(
        self,
        readings: Sequence[Reading],
        reports: Mapping[str, Report],
        real_path: Callable[[str], str],
        avoided: Set[bytes],
    ) -> None:
        self.held: set[str] = set()
        self._avoided = avoided
        self._readings, self._reports, self._real_path = readings, reports, real_path
        self._keys = {key: cache(key) for key in FILE_KEYS}

    def image_hash(self, path: str) -> bytes:
        """Return a file's hash, which the search for copies may have found already."""
        return self._keys[image_hash](path)

    def split_for_training(self) -> None:
        """Give each task a validation split without training images or their copies."""
        self._settle_overlapping_splits()
        self.hold_out()
        self._leave_out_copies()

    def split_for_scoring(self, split: str, known: Collection[Sequence[str]], scores_whole: bool) -> None:
        """Do the same for readings of `split` alone, whose training splits are read only for this.

        With `scores_whole`, a task without a validation split holds nothing out. `known` is as for `read_task`.
        """
        for reading in self._readings:
            reading.train = _training_records(reading, known)
        if split == "val":
            self._settle_overlapping_splits()
            for reading in (reading for reading in self._readings if reading.val is None):
                if scores_whole:
                    reading.train, reading.val = [], reading.train
                else:
                    self._reports[reading.spec.name].note("only held-out images are scored; --split train scores all")
            self.hold_out()
        self._leave_out_copies()
        for reading in self._readings:
            reading.train = []

    def _settle_overlapping_splits(self) -> None:
        """Settle each validation split that has nothing but its task's training images.

        One that names up to half of those very files, as a folder within the training folder does, is taken out of
        the training split. Any other is treated as missing.
        """
        for reading in self._readings:
            scored, trained = self._names(reading.val).keys(), self._names(reading.train).keys()
            if scored and scored <= trained and 2 * len(scored) <= len(trained):
                reading.train = [record for record in reading.train if self._real_path(record.image) not in scored]
                for path in scored:
                    self._reports[reading.spec.name].note("validation image taken out of the training split", path)
            if scored and scored == self._originals([reading]).keys():
                reading.val = None

    def hold_out(self, keeps_labels: bool = False) -> None:
        """Give the tasks without a validation split a share of their training images.

        A task that has a split loses such an image, or with `keeps_labels` gets it as a validation image.
        """
        split = [reading for reading in self._readings if reading.val is not None]
        trained = {path for reading in split for path in self._names(reading.train)}
        validated = {path for reading in split for path in self._names(reading.val)}
        unsplit = [self._names(reading.train) for reading in self._readings if reading.val is None]
        avoided = {path for path in chain(*unsplit) if self._avoided and self.image_hash(path) in self._avoided}
        held = choose_held_out(unsplit, trained, validated, avoided)
        self.held = held.intersection(chain(*unsplit))
        for reading in self._readings:
            report = self._reports[reading.spec.name]
            leaving = held if reading.val is None else held - validated
            removed = [record for record in reading.train if self._real_path(record.image) in leaving]
            reading.train = [record for record in reading.train if self._real_path(record.image) not in leaving]
            if reading.val is not None:
                for record in removed:
                    report.note("training image left out, since another task holds it out", record.image)
                reading.val += removed if keeps_labels else []
                continue
            reading.val = removed
            report.note(f"no validation split: {len(self._names(removed))} images held out, the same in every run")
            if unused := reading.spec.unused_val:
                report.note("file named as a validation split not used; a data yaml can name splits", str(unused))
            elif tests := reading.spec.test:
                report.note("test split not used; a data yaml can name it as `val:`", str(tests[0]))

    def _leave_out_copies(self) -> None:
        """Drop each scored image whose file is, or equals, a training image of any task."""
        originals = self._originals(self._readings)
        for reading in self._readings:
            for path in filter(originals.__contains__, self._names(reading.val)):
                example = path if originals[path] == path else f"{path} = {originals[path]}"
                self._reports[reading.spec.name].note("image not scored, since it is a training image too", example)
            reading.val = [record for record in reading.val or () if self._real_path(record.image) not in originals]

    def _originals(self, readings: Sequence[Reading]) -> dict[str, str]:
        """Return, for each scored image that has the bytes of a training image, that training image."""
        scored = {path for reading in readings for path in self._names(reading.val)}
        trained = {path for reading in readings for path in self._names(reading.train)}
        return find_copies(scored, trained, self._keys.values())

    def _names(self, records: Iterable[Record] | None) -> dict[str, str]:
        """Return the images' file names by their real paths."""
        return {self._real_path(record.image): os.path.basename(record.image) for record in records or ()}


def leave_out_trained(data: Data, trained_on: Set[bytes], reports: Mapping[str, Report], needs_scores: bool) -> None:
    """Drop the scored images that have these hashes. With `needs_scores`, a task that has none left is an error."""
    seen = [sample for sample in data.val if sample.image_hash in trained_on]
    data.val = [sample for sample in data.val if sample.image_hash not in trained_on]
    for index, task in enumerate(data.tasks):
        report, paths = reports[task.name], [sample.path for sample in seen if sample.is_labelled(index)]
        for path in paths:
            report.note("image not scored, since the model was trained on it", path)
        if paths and needs_scores and not any(sample.is_labelled(index) for sample in data.val):
            report.errors.append(
                f"Task '{task.name}' has only images that the model was trained on. --split train scores those."
            )


def _training_records(reading: Reading, known: Collection[Sequence[str]]) -> list[Record]:
    """Read the training split of a task that is only scored. It is empty if it is absent or cannot be read."""
    spec = reading.spec
    if not spec.val and all(map(_is_named_for_scoring, spec.train)):
        return []
    with suppress(UserError):
        return read_task(spec, "train", None, known, Finder(), Report()).val or []
    return []


def _is_named_for_scoring(path: Path) -> bool:
    """Whether a path is a validation or test split by its name, as `val.json` and `test/images` are."""
    places = [path, path.parent] if path.is_file() or is_image_folder(path.name) else [path]
    return any(is_split(place, split) for place in places for split in ("val", "test"))


def choose_held_out(
    unsplit: Iterable[Mapping[str, str]], trained: Set[str], validated: Set[str], avoided: Set[str]
) -> set[str]:
    """Return the real paths of the images that no task trains on. An image is held out for every task or for none.

    They are chosen by a hash of each file's name, so moving a dataset keeps the choice.

    Args:
        unsplit: for each task without a validation split, its images' names by their real paths.
        trained, validated: the real paths in the other tasks' splits.
        avoided: the real paths that are chosen last.
    """
    held, decided = set(validated), set(trained | validated)
    for names in sorted(unsplit, key=len):  # A small task chooses first, or a large one might leave it none.
        by_hash = defaultdict(set)
        for path, name in names.items():
            by_hash[hashlib.sha256(os.fsencode(name)).digest()].add(path)
        ranked = [by_hash[key] for key in sorted(by_hash)]
        ranked.sort(key=lambda paths: not paths.isdisjoint(avoided))
        wanted = min(max(round(len(ranked) * HELD_OUT_SHARE), 1), len(ranked) - 1)
        present = sum(not paths.isdisjoint(held) for paths in ranked)
        free = [paths for paths in ranked if paths.isdisjoint(decided)]
        candidates = free if free or present else ranked
        held.update(*candidates[: max(wanted - present, 0)])
        decided.update(names)
    return held


def _size(path: str) -> int:
    note_file(path)
    return os.path.getsize(path)


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


# What two equal files agree in, the cheapest first.
FILE_KEYS: tuple[Callable[[str], Any], ...] = _size, image_hash, _digest


def find_copies(
    files: Set[str], originals: Set[str], keys: Iterable[Callable[[str], object]] = FILE_KEYS
) -> dict[str, str]:
    """Return, for each of the `files` that is or equals one of the `originals`, that original. All are real paths."""
    groups = [sorted(files | originals)] if files - originals else []
    for key in keys:
        alike = defaultdict(list)
        numbered = [(number, path) for number, group in enumerate(groups) for path in group]
        for number, path in progress(numbered, "Looking for copies of images"):
            with suppress(OSError):  # Reported where the image is opened.
                alike[number, key(path)].append(path)
        groups = [group for group in alike.values() if len({path in originals for path in group}) == 2]
    copies = {path: path for path in files & originals}
    for group in groups:
        original = next(path for path in group if path in originals)
        copies |= {path: original for path in group if path not in originals}
    return copies
