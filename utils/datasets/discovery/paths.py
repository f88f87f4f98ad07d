"""Finding the files that a dataset names, though it was written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from models.file_watch import note_file, note_listing, watched_by_result
from utils.images import is_image

# A folder in which more names than this are looked up is listed once, and watched whole.
_SINGLE_LOOKUPS = 32


class Finder:
    """Looks paths up whatever their separators, letter case and Unicode form. Folders are listed once.

    A reader may tell `expect` of its images early, so that they are checked while it reads their labels.
    """

    def __init__(self, expect: Callable[[Iterable[str]], object] = lambda images: None) -> None:
        self.expect = expect
        self._listings: dict[str, dict[str, str]] = {}
        self._stems: dict[str, dict[str, str]] = {}
        self._spellings: dict[str, dict[str, str | None]] = defaultdict(dict)

    def find(self, folder: str | Path, written: str) -> str | None:
        """The existing path that `written` means relative to `folder`, or None."""
        cleaned = os.path.expanduser(written.strip().strip('"').replace("\\", "/"))
        for path in (os.path.join(folder, written), os.path.join(folder, cleaned)):
            note_file(path)
            if os.path.exists(path):
                return path
        current = "/" if cleaned.startswith("/") else str(folder)
        for part in filter(None, cleaned.split("/")):
            name = part if part in (".", "..") else self._spelling(current, fold(part))
            if name is None:
                return None
            current = os.path.join(current, name)
        note_file(current)
        return current if os.path.exists(current) else None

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
            note_listing(folder)
            self._listings[folder] = _folded_listing(folder)
        return self._listings[folder]

    def _spelling(self, folder: str, folded: str) -> str | None:
        """How a folder spells a name. Where it can, it leaves the folder's other names unwatched."""
        spellings = self._spellings[folder]
        if folder in self._listings or len(spellings) >= _SINGLE_LOOKUPS:
            return self.listing(folder).get(folded)
        if folded not in spellings:
            spellings[folded] = _name_in(folder, folded)
        return spellings[folded]


@watched_by_result
def _name_in(folder: str, folded: str) -> str | None:
    return _folded_listing(folder).get(folded)


def _folded_listing(folder: str) -> dict[str, str]:
    try:
        return {fold(name): name for name in sorted(os.listdir(folder))}
    except (OSError, ValueError):
        return {}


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


def parts_of(written: str) -> tuple[str, ...]:
    """The folders and the name in a path that was written on any system."""
    return tuple(part for part in re.split(r"[/\\]", written.strip().strip('"')) if part not in ("", "."))


def is_foreign(written: str) -> bool:
    """Whether a written path is absolute or leaves its folder, and so says where the dataset once lay."""
    return bool(re.match(r"[/\\~]|\.\.|\w+:", written.strip().strip('"')))


def stem_of(path: str) -> str:
    """A file's name without its suffix, as `fold` normalises it."""
    return fold(os.path.splitext(os.path.basename(path))[0])


def fold(name: str) -> str:
    """Normalise a file name's letter case and Unicode form, for comparison."""
    return unicodedata.normalize("NFC", name).casefold()


def folder_and_name(written: str) -> tuple[str, str]:
    """Split a path that was written on any system into its folder, with forward slashes, and its file name."""
    folder, slash, name = written.strip().strip('"').replace("\\", "/").rpartition("/")
    return folder or slash, name
