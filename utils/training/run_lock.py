"""One process at a time in a run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from models.errors import UserError

LOCK_NAME = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock however its process ends. Where files cannot be locked, the run goes on without."""
    lock = FileLock(folder / LOCK_NAME, timeout=0, fallback_to_soft=False)
    try:
        if folder.is_dir():
            lock.acquire()
    except Timeout:
        raise UserError(f"{folder} is in use by a run that is still going. Stop that one first.") from None
    except (OSError, NotImplementedError):
        pass
    try:
        yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (folder / LOCK_NAME).unlink()
            lock.release()
