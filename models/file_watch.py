"""Recording every file and folder that a job reads, to tell later whether its cached result still holds."""

import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

# Some file systems count time this coarsely, so a second edit so soon after the first may leave no trace.
SETTLING_NANOSECONDS = 2 * 10**9
# Markers that stand in for a file's size.
_MISSING, _FOLDER = -1, -2
# Names that come and go in a working folder, which may also hold a dataset.
_LEFT_BY_RUNS = re.compile(r"runs|(train|val|detect|export|check)-\d+|.*\.(log|out|err|md|sh|py|pyc|pt|onnx)")


@dataclass
class Watch:
    """The state of the files and folders that a job has read, each from just before it was read.

    Attributes:
        files: by path, the size, and the modification and change times in nanoseconds.
        folders: by path and `is_searched`, a checksum of the names in it; None if it cannot be listed.
    """

    files: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    folders: dict[tuple[str, bool], int | None] = field(default_factory=dict)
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
        """Whether every recorded file and folder is as it was."""
        return all(_listing_checksum(*folder) == names for folder, names in self.folders.items()) and all(
            _state_of(path) == state for path, state in self.files.items()
        )


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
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


def note_listing(folder: str | Path, is_searched: bool = False) -> None:
    """Record a folder's names in the active watch, if any.

    If the folder `is_searched` for some name, and not read whole, what runs leave behind in it does not count.
    """
    if (watch := _WATCH.get()) and (key := (os.fspath(folder), is_searched)) not in watch.folders:
        watch.folders[key] = _listing_checksum(*key)


def _state_of(path: str) -> tuple[int, int, int]:
    """Return a file's size, modification time and change time, or a marker for a folder or a missing path."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _MISSING, 0, 0
    if stat.S_ISDIR(status.st_mode):  # With its inode, since a link may be pointed at another folder.
        return _FOLDER, 0, status.st_ino
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _listing_checksum(folder: str, is_searched: bool) -> int | None:
    """Return a checksum of the names in a folder, or None if it cannot be listed."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return None
    kept = (name for name in names if not (is_searched and _LEFT_BY_RUNS.fullmatch(name)))
    return zlib.crc32(os.fsencode("/".join(sorted(kept))))
