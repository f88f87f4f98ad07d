"""Recording every file and folder that a job reads, to tell later whether its cached result still holds."""

import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

# Some file systems count time this coarsely, so a second edit so soon after the first may leave no trace.
SETTLING_NANOSECONDS = 2 * 10**9
# Markers that stand in for a file's size.
_MISSING, _FOLDER = -1, -2

Search = TypeVar("Search", bound=Callable[..., Any])
_SEARCHES: dict[str, Callable[..., Any]] = {}


@dataclass
class Watch:
    """The state of the files and folders that a job has read, each from just before it was read.

    Attributes:
        files: by path, the size, and the modification and change times in nanoseconds.
        folders: by path, a checksum of the names in it; None if it cannot be listed.
        searches: by the name and arguments of a function that is `watched_by_result`, a checksum of its result.
    """

    files: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    folders: dict[str, int | None] = field(default_factory=dict)
    searches: dict[tuple[str, tuple[Any, ...]], int] = field(default_factory=dict)
    started: int = field(default_factory=time.time_ns)

    @property
    def is_settled(self) -> bool:
        """Whether no file has changed since just before the job began."""
        first, last = self.started - SETTLING_NANOSECONDS, time.time_ns() + SETTLING_NANOSECONDS
        return not any(
            first < modified < last or first < changed < last for _, modified, changed in self.files.values()
        )

    @property
    def is_unchanged(self) -> bool:
        """Whether every recorded file and folder is as it was, and every search finds what it did."""
        with watching(None):
            return (
                all(_listing_checksum(folder) == names for folder, names in self.folders.items())
                and all(_state_of(path) == state for path, state in self.files.items())
                and all(_checksum(_SEARCHES[name](*args)) == result for (name, args), result in self.searches.items())
            )


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    """Record in `watch` what `note_file` and `note_listing` are told within the block."""
    token = _WATCH.set(watch)
    try:
        yield
    finally:
        _WATCH.reset(token)


def note_file(path: str | Path) -> None:
    """Record a path's state in the active watch, if any. It need not exist, and a folder's contents do not count."""
    if (watch := _WATCH.get()) and (name := os.fspath(path)) not in watch.files:
        watch.files[name] = _state_of(name)


def note_listing(folder: str | Path) -> None:
    """Record a folder's names in the active watch, if any."""
    if (watch := _WATCH.get()) and (name := os.fspath(folder)) not in watch.folders:
        watch.folders[name] = _listing_checksum(name)


def watched_by_result(search: Search) -> Search:
    """Make a watch record what a search of folders returns, rather than all that it looks at.

    The watch repeats the search to tell whether anything has changed. So its arguments must be plain, hashable values
    that are passed by position, and its result must have the same `repr` for the same files.
    """
    name = f"{search.__module__}.{search.__name__}"
    _SEARCHES[name] = search

    @wraps(search)
    def watched(*args: Any) -> Any:
        with watching(None):
            result = search(*args)
        if watch := _WATCH.get():
            watch.searches.setdefault((name, args), _checksum(result))
        return result

    return cast(Search, watched)


def _state_of(path: str) -> tuple[int, int, int]:
    """Return a file's size, modification time and change time, or a marker for a folder or a missing path."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _MISSING, 0, 0
    if stat.S_ISDIR(status.st_mode):  # With its inode, since a link may be pointed at another folder.
        return _FOLDER, 0, status.st_ino
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _listing_checksum(folder: str) -> int | None:
    """Return a checksum of the names in a folder, or None if it cannot be listed."""
    try:
        return zlib.crc32(os.fsencode("/".join(sorted(os.listdir(folder)))))
    except (OSError, ValueError):
        return None


def _checksum(result: object) -> int:
    return zlib.crc32(ascii(result).encode())
