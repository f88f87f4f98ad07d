"""Finding the files that a dataset names, though it was written on another machine."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from models.errors import UserError
from models.file_watch import note_file, note_listing
from utils.images import is_image


class Finder:
    """Looks paths up whatever their separators, letter case and Unicode form. Folders are listed once.

    A reader may tell `expect` of its images early, so that they are checked while it reads their labels.
    """

    def __init__(self, expect: Callable[[Iterable[str]], object] = lambda images: None) -> None:
        self.expect = expect
        self._listings: dict[str, dict[str, str]] = {}
        self._stems: dict[str, dict[str, str]] = {}

    def find(self, folder: str | Path, written: str) -> str | None:
        """The existing path that `written` means relative to `folder`, or None."""
        cleaned = os.path.expanduser(written.strip().strip('"').replace("\\", "/"))
        for path in (os.path.join(folder, written), os.path.join(folder, cleaned)):
            note_file(path)
            if os.path.exists(path):
                return path
        current = "/" if cleaned.startswith("/") else str(folder)
        for part in filter(None, cleaned.split("/")):
            name = part if part in (".", "..") else self.listing(current).get(fold(part))
            if name is None:
                return None
            current = os.path.join(current, name)
        note_file(current)
        return current if os.path.exists(current) else None

    def search(self, folders: Iterable[str | Path], written: str, tails: bool = True) -> str | None:
        """The first path that `find` gives from any folder. With `tails`, leading parts are dropped until one fits."""
        folders = list(folders)
        for candidate in _tails(written) if tails else [written]:
            for folder in folders:
                if path := self.find(folder, candidate):
                    return path
        return None

    def require(self, folders: Iterable[Path], written: str, where: str) -> Path:
        """Search the folders for a path that a data yaml names, or raise an error at `where` that lists those tried."""
        folders = list(dict.fromkeys(folders))
        # `valid/images` must not end up as some other `images`, nor a file that its folder lacks as one above it.
        candidates = list(_tails(written))
        may_stand_alone = os.path.splitext(written)[1] and not self.find(folders[0], folder_and_name(written)[0])
        candidates = candidates[:-1] if len(candidates) > 1 and not may_stand_alone else candidates
        candidates.insert(1, re.sub(r"^(\.\.?[/\\])+", "", written))
        for candidate in candidates:
            if match := self.search(folders, candidate, tails=False):
                normalised = os.path.normpath(match)
                return Path(normalised if os.path.exists(normalised) else match)
        tried = dict.fromkeys(os.path.normpath(folder / candidate) for candidate in candidates for folder in folders)
        raise UserError(f"{where}: '{written}' was not found. Tried:\n" + "\n".join(f"  {path}" for path in tried))

    def image_by_stem(self, folder: str, stem: str) -> str | None:
        """The image in a folder that has this name before its suffix, or None."""
        if folder not in self._stems:
            names = filter(is_image, self.listing(folder).values())
            self._stems[folder] = {fold(os.path.splitext(name)[0]): name for name in names}
        name = self._stems[folder].get(fold(stem))
        return name and os.path.join(folder, name)

    def listing(self, folder: str) -> dict[str, str]:
        """The names in a folder, keyed by `fold` of each. Empty for what is not a folder."""
        if folder not in self._listings:
            note_listing(folder, is_searched=True)
            try:
                self._listings[folder] = {fold(name): name for name in sorted(os.listdir(folder))}
            except (OSError, ValueError):
                self._listings[folder] = {}
        return self._listings[folder]


def real_paths() -> Callable[[str], str]:
    """Make a cached `os.path.realpath`, which is quick for many files in few folders."""
    of_folder = cache(os.path.realpath)

    @cache
    def real(path: str) -> str:
        note_file(path)
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(of_folder(folder), name)

    return real


def _tails(written: str) -> Iterator[str]:
    """A path and then each shorter ending of it: `a/b/c`, `b/c`, `c`."""
    yield written
    parts = [part for part in re.split(r"[/\\]", written.strip()) if part]
    yield from ("/".join(parts[start:]) for start in range(1, len(parts)))


def fold(name: str) -> str:
    """Normalise a file name's letter case and Unicode form, for comparison."""
    return unicodedata.normalize("NFC", name).casefold()


def folder_and_name(written: str) -> tuple[str, str]:
    """Split a path that was written on any system into its folder, with forward slashes, and its file name."""
    folder, slash, name = written.strip().strip('"').replace("\\", "/").rpartition("/")
    return folder or slash, name
