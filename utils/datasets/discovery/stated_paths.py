"""Finding the files and folders that a data yaml, a Darknet .data file or a yaml of tasks names.

A dataset moves as a whole, so paths that start alike start from one folder. A path that is not there is missing,
whatever file or folder of its name lies elsewhere.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from models.errors import UserError
from models.files import read_bytes
from utils.datasets.discovery.naming import SPLIT_WORDS, is_structural
from utils.datasets.discovery.paths import Finder, fold, is_foreign, parts_of
from utils.plain_yaml import YamlMap

# Leading parts that do not say which dataset is meant. Roboflow writes `../` before its paths, and CVAT `data/`.
_GENERIC_PARTS = ("..", "data", "dataset", "datasets")


class _Root(NamedTuple):
    """The real `folder` that written paths start from, once the `dropped` leading parts are taken off them."""

    folder: Path
    dropped: tuple[str, ...] = ()

    def relative(self, written: str) -> str:
        parts = parts_of(written)
        count = len(self.dropped)
        return "/".join(parts[count:]) if count and parts[:count] == self.dropped else written


class StatedPaths:
    """Resolves the paths under a yaml's keys as they are written, from `folder` or else from the yaml's own."""

    def __init__(self, entries: YamlMap, finder: Finder, folder: Path | None = None) -> None:
        self.entries = entries
        self.finder = finder
        self.folder = folder or entries.path.absolute().parent

    def resolve(self, *keys: str) -> list[Path]:
        """The existing paths under these keys. A key that the yaml lacks gives none, and a missing path is an error."""
        return [self._resolve(key, written) for key in keys for written in self._written(key)]

    def _written(self, *keys: str) -> list[str]:
        paths: list[str] = []
        for key in filter(self.entries.__contains__, keys):
            listed = self.entries[key] if isinstance(self.entries[key], list) else [self.entries[key]]
            if not all(isinstance(item, str) for item in listed):
                raise self.entries.error(key, f"`{key}` must be a path or a list of paths.")
            paths += listed
        return paths

    def _resolve(self, key: str, written: str) -> Path:
        root = _Root(self.folder)
        if path := self._find(root, written):
            return path
        raise self._not_found(key, written, [root])

    def _find(self, root: _Root, written: str) -> Path | None:
        if match := self.finder.find(root.folder, root.relative(written)):
            normalised = os.path.normpath(match)
            return Path(normalised if os.path.exists(normalised) else match)
        return None

    def _not_found(self, key: str, written: str, roots: Sequence[_Root]) -> UserError:
        tried = dict.fromkeys(os.path.normpath(root.folder / root.relative(written)) for root in roots)
        return self.entries.error(key, f"'{written}' was not found. Tried:" + "".join(f"\n  {path}" for path in tried))


class DatasetPaths(StatedPaths):
    """Resolves the paths of a dataset's own description, which another tool may have written on another machine."""

    def __init__(self, entries: YamlMap, finder: Finder) -> None:
        super().__init__(entries, finder)
        self._splits = self._written(*SPLIT_WORDS["train"], *SPLIT_WORDS["val"])
        self._roots: dict[tuple[bool, tuple[str, ...]], _Root] = {}
        is_darknet = entries.path.suffix.lower() == ".data"
        # Darknet resolves paths from wherever it is run.
        self._working_folders = [self.folder.parent, Path.cwd()] if is_darknet else []
        if "path" in entries:
            self.folder = self._dataset_folder(entries["path"])

    def _dataset_folder(self, written: object) -> Path:
        """The folder that `path` means. It often says where the dataset once lay, and then it is the yaml's own."""
        if not isinstance(written, str):
            raise self.entries.error("path", "`path` must be the dataset's folder.")
        here = self.folder
        stated = self._find(_Root(here), written)
        if stated and stated not in here.parents:
            return stated
        guesses = [self._find(_Root(folder), written) for folder in (here.parent, Path.cwd())]
        roots = [_Root(folder) for folder in ([stated] if stated else guesses) if folder] + [_Root(here)]
        if not self._splits:
            return roots[0].folder
        if stated and self._find(roots[0], self._splits[0]):
            return stated
        return (self._only_root("path", self._splits[0], roots) or roots[-1]).folder

    def _resolve(self, key: str, written: str) -> Path:
        # A file of names need not have moved with the splits.
        is_apart = key == "names" and is_foreign(written)
        folders = parts_of(written)[:-1]
        start = is_foreign(written), folders if is_apart else folders[:1]
        roots = [self._roots[start]] if start in self._roots else self._possible_roots(written, is_apart)
        if (root := self._only_root(key, written, roots)) and (path := self._find(root, written)):
            self._roots[start] = root
            return path
        raise self._not_found(key, written, roots)

    def _possible_roots(self, written: str, is_apart: bool) -> list[_Root]:
        stated = _Root(self.folder)
        if parts_of(written)[:1] != ("..",) and self._find(stated, written):
            return [stated]
        homes = [self.folder, *self._working_folders[:1]] if is_foreign(written) else [self.folder]
        moved = [root for home in homes for root in self._moved_roots(home, written, [] if is_apart else self._splits)]
        # Once the folder that should hold the path is there, a shorter path is some other file.
        holding = (root for root in moved if self._find(root, written) or self._has_parent(root, written))
        nearest = next(holding, None)
        return [stated, *map(_Root, self._working_folders), *([nearest] if nearest else moved)]

    def _moved_roots(self, folder: Path, written: str, others: Sequence[str]) -> list[_Root]:
        """The roots that a path may have if its dataset was moved to `folder`, with fewest parts dropped first.

        What is dropped is generic, or ends in the folder's own name, or is another machine's and starts `others` too.
        """
        parts = parts_of(written)
        own_name = fold(folder.name)
        roots = []
        for count in range(1, len(parts)):
            dropped = parts[:count]
            names = [fold(part) for part in dropped if part.lower() not in _GENERIC_PARTS]
            is_shared = all(parts_of(other)[:count] == dropped for other in others)
            is_elsewhere = is_foreign(written) and is_shared and own_name not in names
            # Without its `valid`, `valid/images` would be some other `images`.
            loses_split = is_structural(dropped[-1]) and is_structural(parts[count])
            if not names or own_name in (names[-1], fold(dropped[-1])) or (is_elsewhere and not loses_split):
                roots.append(_Root(folder, dropped))
        return roots

    def _has_parent(self, root: _Root, written: str) -> bool:
        parent = root.relative(written).rpartition("/")[0]
        return bool(parent.strip("./") and self.finder.find(root.folder, parent))

    def _only_root(self, key: str, written: str, roots: Sequence[_Root]) -> _Root | None:
        """The root that has a written path, or None. It is an error if two roots have different things there."""
        matches: dict[str, _Root] = {}
        for root in roots:
            if path := self._find(root, written):
                matches.setdefault(os.path.realpath(path), root)
        if len(matches) > 1 and len({read_bytes(path) if os.path.isfile(path) else path for path in matches}) > 1:
            listed = "".join(f"\n  {path}" for path in matches)
            raise self.entries.error(key, f"'{written}' may mean any of these. Write the right one in full.{listed}")
        # Of equal files, such as Darknet's two copies of coco.names, the last is the one beside the description.
        return next(reversed(matches.values()), None)
