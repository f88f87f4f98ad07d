"""The index: what was read from a large dataset, cached for as long as none of its files changes.

An index is a header, a pickle of plain records, and then the bytes of every array in one flat block. That block is
mapped and not copied, so the ranks and workers of a machine share it.
"""

import gc
import io
import logging
import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from models.cache import Lease, entry_path, mark_used, trim_cache
from models.errors import UserError
from models.file_watch import Watch
from models.files import atomic_write
from models.structures.fields import FIELDS
from utils.labels.label_type import LABEL_TYPES

log = logging.getLogger("multiyolo")

# A checksum of all that follows, the pickle's length, and the number of arrays, whose lengths come next.
_HEADER = struct.Struct("<QQQ")
_ALIGNMENT = 8
# All that a pickle may name, since a cache folder may be shared with other people.
_ALLOWED = {
    "builtins": "list",
    "collections": "Counter defaultdict",
    "pathlib": "PosixPath WindowsPath",
    "numpy": "dtype ndarray _frombuffer _reconstruct scalar",
}
_PROJECT_CLASSES = "Data DataSpec FieldReader Report Sample Task TaskSpec Watch YamlMap"


def index_path(request: object) -> Path:
    """Return the index file for a `request`, which holds all that decides the result other than the files."""
    return entry_path("datasets", request)


@contextmanager
def first_process_first(path: Path) -> Iterator[None]:
    """Let the first process to arrive run the block, and the others only after it, so that they find its index."""
    lock = FileLock(path.with_suffix(".lock"))
    with suppress(OSError, NotImplementedError):  # Without a lock, each reads for itself.
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with lock:
                pass
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would walk millions of new objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def save_index(path: Path, watch: Watch, contents: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    records = pickle.dumps((watch, contents), protocol=5, buffer_callback=buffers.append)
    arrays = [memoryview(buffer).tobytes() for buffer in buffers]
    parts = [np.array(list(map(len, arrays)), "<i8").tobytes(), records, *arrays]
    body = b"".join(part + bytes(-len(part) % _ALIGNMENT) for part in parts)
    try:
        with Lease(path):
            with atomic_write(path) as file:
                file.write(_HEADER.pack(zlib.crc32(body), len(records), len(arrays)))
                file.write(body)
            trim_cache()
    except UserError as error:
        log.warning("%s The datasets will be read again at the next start.", str(error).partition(". ")[0] + ".")


def load_index(path: Path) -> Any:
    """Return an index's contents, or None if it is missing, damaged or stale. Its arrays are copy-on-write."""
    mark_used(path)
    try:
        whole = np.memmap(path, mode="c").data
        checksum, length, count = _HEADER.unpack(whole[: _HEADER.size])
        if zlib.crc32(body := whole[_HEADER.size :]) != checksum:
            return None
        lengths = [8 * count, length, *np.frombuffer(body, "<i8", count).tolist()]
        starts = accumulate((size + -size % _ALIGNMENT for size in lengths), initial=0)
        _, records, *arrays = (body[start : start + size] for size, start in zip(lengths, starts, strict=False))
        watch, contents = _Unpickler(io.BytesIO(records), buffers=arrays).load()
        return contents if watch.is_unchanged else None
    except Exception:  # A foreign or broken pickle may raise anything.
        return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        is_in_project = package in {Watch.__module__.partition(".")[0], __name__.partition(".")[0]}
        kinds: list[Any] = [*FIELDS.values(), *LABEL_TYPES.values()]
        is_label = is_in_project and any(name in kind.stored_types for kind in kinds)
        allowed = _PROJECT_CLASSES if is_in_project else _ALLOWED.get(package, "")
        if not is_label and name not in allowed.split():
            raise pickle.UnpicklingError(f"{module}.{name} has no place in an index")
        return super().find_class(module, name)
