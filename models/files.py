"""Reading text however it was saved, and writing files whole or not at all."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from models.errors import UserError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error


def read_text(path: str | Path) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, source: str | Path) -> str:
    """Decode UTF-8, -16 or -32, or else Windows-1252. Every line end becomes LF."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{source}: this is not a text file")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_names(path: str | Path) -> list[str]:
    """A .names file: line k names class k."""
    names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if "" in names:
        raise UserError(
            f"{path}:{names.index('') + 1}: a blank line would count as a class and shift the ones below it. "
            "Delete it, or name the class."
        )
    return names


def format_names(names: Iterable[str]) -> str:
    return "".join(" ".join(name.split()) + "\n" for name in names)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a crash or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}. Any earlier version is unchanged.") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists and is left as it is. Choose another --out.")


def cache_folder() -> Path:
    """Where downloads and cached exports go: $MULTIYOLO_CACHE, or the platform's cache for this user."""
    if chosen := os.environ.get("MULTIYOLO_CACHE"):
        return Path(chosen)
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache") / "multiyolo"
