"""Noting every file and folder that a job looks at, to tell later whether its result still holds."""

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
# In the place of a size.
_MISSING, _FOLDER = -1, -2
# What comes and goes in a working folder, where a dataset may lie too.
_LEFT_BY_RUNS = re.compile(r"runs|(train|val|detect|export|check)-\d+|.*\.(log|out|err|md|sh|py|pyc|pt|onnx)")


@dataclass
class Watch:
    """By path, as each was before it was read: a file's size and times, and a checksum of a folder's names."""

    files: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    folders: dict[tuple[str, bool], int | None] = field(default_factory=dict)
    started: int = field(default_factory=time.time_ns)

    @property
    def is_settled(self) -> bool:
        """Whether no file has changed since just before the job began."""
        first, last = self.started - SETTLING_NANOSECONDS, time.time_ns() + SETTLING_NANOSECONDS
        return not any(first < written < last or first < moved < last for _, written, moved in self.files.values())

    @property
    def still_holds(self) -> bool:
        return all(_names_in(*folder) == names for folder, names in self.folders.items()) and all(
            _state_of(path) == state for path, state in self.files.items()
        )


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    token = _WATCH.set(watch)
    try:
        yield
    finally:
        _WATCH.reset(token)


def note_file(path: str | Path) -> None:
    """It need not exist. Of a folder, only that it is one counts."""
    if (watch := _WATCH.get()) and (name := os.fspath(path)) not in watch.files:
        watch.files[name] = _state_of(name)


def note_listing(folder: str | Path, is_searched: bool = False) -> None:
    """A folder that `is_searched` for some name, and not read whole, may gain what runs leave behind."""
    if (watch := _WATCH.get()) and (key := (os.fspath(folder), is_searched)) not in watch.folders:
        watch.folders[key] = _names_in(*key)


def _state_of(path: str) -> tuple[int, int, int]:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return _MISSING, 0, 0
    if stat.S_ISDIR(found.st_mode):  # Which one, since a link may come to lead to another.
        return _FOLDER, 0, found.st_ino
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _names_in(folder: str, is_searched: bool) -> int | None:
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return None
    kept = (name for name in names if not (is_searched and _LEFT_BY_RUNS.fullmatch(name)))
    return zlib.crc32(os.fsencode("/".join(sorted(kept))))
