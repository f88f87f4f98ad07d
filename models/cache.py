"""The cache of what can be made again: dataset indexes, ONNX exports, background frames and TensorRT engines.

An *entry* is a file or folder named by a hash of what it was made from. Once the entries take more than the limit,
`trim_cache` deletes the least recently used. It spares those under a `Lease`, and every file that it does not know
by name: downloads, and whatever a user keeps in the same folder.
"""

import hashlib
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self
from uuid import uuid4

from platformdirs import user_cache_path

from models.errors import UserError
from models.files import write_text

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_GIGABYTES = 5
KEY_LENGTH = 32
# Each kind of entry, with the files that it consists of.
FILES = {
    "datasets": "{key}.index",
    "exports": "{key}.onnx",
    "background": "{key}/frame-[0-9]*[0-9].jpg",
    "engines": "{key}/TensorrtExecutionProvider_*",
}
_ANY_KEY = "[0-9a-f]" * KEY_LENGTH
_LOCK_SECONDS = 60


def cache_folder() -> Path:
    """Return the folder for entries and downloads: $MULTIYOLO_CACHE, or the platform's cache for this user."""
    return Path(os.environ.get("MULTIYOLO_CACHE") or user_cache_path("multiyolo", appauthor=False, opinion=False))


def entry_path(kind: str, *sources: object) -> Path:
    """Return the file or folder of an entry. The `repr` of `sources` holds all that decides its contents."""
    key = hashlib.sha256(repr(sources).encode(errors="backslashreplace")).hexdigest()[:KEY_LENGTH]
    return cache_folder() / kind / FILES[kind].format(key=key).partition("/")[0]


def can_write(entry: Path) -> bool:
    """Whether this user may make an entry."""
    return os.access(next(folder for folder in entry.parents if os.path.exists(folder)), os.W_OK)


def entry_files(entry: Path) -> list[Path]:
    """List the files that an entry has now, in sorted order."""
    return sorted(entry.parent.glob(FILES[entry.parent.name].format(key=entry.stem)))


def file_digest(path: str | Path) -> str:
    """Return the SHA-256 of a file of any size."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error


def seal(entry: Path) -> None:
    """Record the checksums of a finished entry's files. If that fails, the entry is made again next time."""
    with suppress(UserError):
        write_text(entry.with_suffix(".sha256"), _checksums(entry))


def is_intact(entry: Path) -> bool:
    """Whether an entry has exactly the files and bytes that were sealed."""
    try:
        return entry.with_suffix(".sha256").read_bytes() == _checksums(entry).encode()
    except (OSError, UserError):
        return False


def mark_used(entry: Path) -> None:
    """Make an entry the last to be deleted."""
    for file in entry_files(entry):
        with suppress(OSError):
            os.utime(file)


class Lease:
    """Keeps entries from being deleted by any process, until it is closed or collected or its process ends.

    It is a list of entries and a locked file, which the system unlocks even if the process is killed.
    """

    def __init__(self, *entries: Path) -> None:
        self._list = cache_folder() / "leases" / f"{uuid4().hex}.list"
        self._lock = _lock(self._list, seconds=0)
        self.close = weakref.finalize(self, _end_lease, self._lock, self._list)
        for entry in entries:
            self.add(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, entry: Path) -> None:
        """Keep one more entry, which need not exist yet, and mark it as used."""
        with suppress(OSError, NotImplementedError), _cache_lock():  # A read-only cache needs no leases.
            self._lock.acquire()
            with self._list.open("a") as file:
                print(f"{entry.parent.name}/{entry.stem}", file=file)
        mark_used(entry)


def trim_cache() -> None:
    """Delete the least recently used entries, until all take at most $MULTIYOLO_CACHE_GB or only leased ones remain."""
    limit = _limit_in_bytes()
    with suppress(OSError, NotImplementedError), _cache_lock():
        leased, entries = set(_leased_entries()), _scan()
        total = sum(status.st_size for files in entries.values() for status in files.values())
        last_used = {name: max(status.st_mtime_ns for status in files.values()) for name, files in entries.items()}
        for name in sorted(entries.keys() - leased, key=last_used.__getitem__):
            if total <= limit:
                break
            for file, status in entries[name].items():
                with suppress(OSError):  # It is another user's, or open on Windows.
                    file.unlink()
                    total -= status.st_size
            with suppress(OSError):
                (cache_folder() / name).rmdir()


def _limit_in_bytes() -> float:
    text = os.environ.get("MULTIYOLO_CACHE_GB") or str(DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"MULTIYOLO_CACHE_GB is a number of gigabytes, not '{text}'.")


def _scan() -> dict[str, dict[Path, os.stat_result]]:
    """Return each entry's files by `KIND/KEY`, with its checksums and what a killed `atomic_write` left."""
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for kind, template in FILES.items():
        folder = cache_folder() / kind
        finished = [PurePosixPath(template.format(key=_ANY_KEY)), PurePosixPath(f"{_ANY_KEY}.sha256")]
        for pattern in [*finished, *(path.with_name(f".{path.name}.*.partial") for path in finished)]:
            for file in folder.glob(str(pattern)):
                key = file.relative_to(folder).parts[0].lstrip(".")[:KEY_LENGTH]
                with suppress(FileNotFoundError):
                    status = file.lstat()
                    entries[f"{kind}/{key}"][file] = status
    return entries


def _leased_entries() -> Iterator[str]:
    """Yield the `KIND/KEY` of each entry under a lease, and clear away the leases of processes that have died."""
    for listed in (cache_folder() / "leases").glob(f"{_ANY_KEY}.list"):
        lock = _lock(listed, seconds=0)
        try:
            lock.acquire()
        except OSError:
            with suppress(FileNotFoundError):
                yield from listed.read_text().split()
        else:
            _end_lease(lock, listed)


def _end_lease(lock: "BaseFileLock", listed: Path) -> None:
    lock.release(force=True)
    for path in (listed, listed.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()


def _cache_lock() -> "BaseFileLock":
    """Return the lock that keeps a lease from being taken while entries are deleted."""
    return _lock(cache_folder() / "leases" / "cache", _LOCK_SECONDS)


def _lock(path: Path, seconds: float) -> "BaseFileLock":
    """Return the lock beside `path`, which waits so long for another holder."""
    from filelock import FileLock  # It is slow to import, and running an ONNX file does not need it.

    return FileLock(path.with_suffix(".lock"), timeout=seconds, thread_local=False)


def _checksums(entry: Path) -> str:
    return "".join(f"{file_digest(file)}  {file.name}\n" for file in entry_files(entry))
