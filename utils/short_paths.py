"""Naming files in results that are shared, without telling where they lie on this machine."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path


def short_paths(paths: Iterable[str], folders: Iterable[Path]) -> dict[str, str]:
    """Name each file by its path within the first of `folders` that holds it, with forward slashes.

    A file outside them all gets the shortest ending of its path that no other has. Links are not followed.
    """
    # A path within the root, or within a folder above the user's home, is as telling as an absolute one.
    too_wide = Path(os.path.expanduser("~")).parents
    roots = [Path(os.path.abspath(folder)) for folder in folders]
    prefixes = [f"{root}{os.sep}" for root in roots if root != root.parent and root not in too_wide]
    absolute = {path: os.path.abspath(path) for path in paths}
    names = {}
    for path in absolute.values():
        if prefix := next(filter(path.startswith, prefixes), None):
            names[path] = path.removeprefix(prefix).replace(os.sep, "/")
    names |= _shortest_endings(set(absolute.values()) - names.keys(), set(names.values()))
    return {path: names[absolute[path]] for path in absolute}


def dataset_folders(arguments: Sequence[Path], splits: Sequence[Path]) -> list[Path]:
    """List the folders that may be a dataset's: those of `--data`, deepest first, then the one that has its splits."""
    given = sorted(map(_folder_of, arguments), key=lambda folder: -len(folder.parts))
    first, *others = map(_folder_of, splits)
    common = [folder for folder in (first, *first.parents) if all(other.is_relative_to(folder) for other in others)]
    return given + common[:1]


def _folder_of(path: Path) -> Path:
    return Path(os.path.abspath(path if path.is_dir() else path.parent))


def _shortest_endings(paths: set[str], taken: set[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    lengths = count(1)
    while unnamed := paths - names.keys():
        length = next(lengths)
        endings = {path: "/".join(path.split(os.sep)[-length:]) for path in unnamed}
        uses = Counter(endings.values())
        names |= {path: ending for path, ending in endings.items() if uses[ending] == 1 and ending not in taken}
    return names
