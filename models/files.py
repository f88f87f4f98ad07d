"""Reading text however it was saved, and writing files whole or not at all."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from models.errors import UserError
from models.file_watch import note_file

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of every empty file.


def read_bytes(path: str | Path) -> bytes:
    """Read a file, and note it for any active `Watch`. A failure is a UserError."""
    note_file(path)
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error


def truncation_error(path: str | Path, size: int) -> UserError:
    """Return the error for a file that ends too soon, after `size` bytes."""
    state = f"is truncated: it ends after {size:,} bytes" if size else "is empty"
    return UserError(f"{path} {state}. A copy or download was cut short, or the disk was full. Get the file again.")


def read_text(path: str | Path) -> str:
    """Read a text file in any encoding that `decode_text` knows."""
    return decode_text(read_bytes(path), path)


def read_start(path: str | Path, size: int = 65536) -> str:
    """Return the text of a file's first bytes, to tell its format by. It is empty for what is not a text file."""
    note_file(path)
    try:
        with open(path, "rb") as file:
            return decode_text(file.read(size), path)
    except (OSError, UserError):
        return ""


def decode_text(data: bytes, source: str | Path, declared: Sequence[str] = ()) -> str:
    """Decode text in a `declared` encoding, else as UTF-8, -16 or -32, else as Windows-1252. Line ends become LF."""
    from bs4 import UnicodeDammit

    # A fixed order, since guessing misreads short files. Mac Roman has the five bytes that Windows-1252 lacks.
    encodings = [*declared, json.detect_encoding(data), "cp1252", "mac_roman"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise UserError(f"{source}: this is not a text file")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_names(path: str | Path) -> list[str]:
    """Read a .names file, in which line k names class k."""
    names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if "" in names:
        raise UserError(
            f"{path}:{names.index('') + 1}: a blank line would count as a class and shift the ones below it. "
            "Delete it, or name the class."
        )
    return names


def format_names(names: Iterable[str]) -> str:
    """Format class names as the text of a .names file."""
    return "".join(" ".join(name.split()) + "\n" for name in names)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file beside `path` and rename it on success, so that a crash or a full disk leaves the old file whole."""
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
    """Write a UTF-8 text file, whole or not at all."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def refuse_existing(*paths: Path) -> None:
    """Raise a UserError if any of these output paths exists."""
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists and is left as it is. Choose another --out.")
