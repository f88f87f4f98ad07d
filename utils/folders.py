"""Walking users' folders, and making folders and names for results."""

import os
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import count
from pathlib import Path

from models.errors import UserError
from models.file_watch import note_file, note_listing, watched_by_result
from models.files import refuse_existing


def walk_files(folder: str | Path) -> Iterator[str]:
    """Yield every file below a folder in sorted order, following links and skipping hidden folders."""
    visited = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        note_listing(root)
        real = os.path.realpath(root)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")) and real not in visited)
        if real not in visited:
            yield from (os.path.join(root, name) for name in sorted(names) if not name.startswith("._"))
        visited.add(real)


def entries_of(folder: Path) -> list[Path]:
    """List a folder's files and folders in sorted order, and note the listing for any active `Watch`."""
    note_listing(folder)
    return sorted(folder.iterdir())


def is_folder(path: Path) -> bool:
    """Whether a path is a folder. The path is noted for any active `Watch`."""
    note_file(path)
    return path.is_dir()


@watched_by_result
def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """List the files directly in a folder that have one of these suffixes and are not hidden, in sorted order."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(suffixes) and name[0] != ".")
    return [folder / name for name in sorted(names)]


def make_output_folder(out: Path | None, command: str, files: Iterable[str | Path] = ()) -> Path:
    """Create and return `out`, which must hold none of `files` yet, or a new runs/COMMAND-N if `out` is None."""
    try:
        if out is not None:
            # A path such as new/../photos leads nowhere until it has been made.
            existing = Path(os.path.realpath(out)) if ".." in out.parts else out
            refuse_existing(*(existing / file for file in files))
            out.mkdir(parents=True, exist_ok=True)
            return out
        Path("runs").mkdir(exist_ok=True)
        return next(filter(_claim, (Path("runs", f"{command}-{number}") for number in count(1))))
    except OSError as error:
        raise UserError(
            f"{out or 'runs'}: the folder cannot be made: {error.strerror}. Choose another --out."
        ) from error


def safe_filename(name: str) -> str:
    """Escape a task's or a class's name into a file name for any system. Different names stay different."""
    escaped = "".join(char if char.isalnum() or char in "-_ " else f"%{ord(char):02X}" for char in name)
    if len(escaped.encode()) > 150:
        return f"{escaped[:30]}-{sha256(escaped.encode()).hexdigest()[:12]}"
    return escaped


def _claim(folder: Path) -> bool:
    """Create a folder, and return False if it exists. Two runs that start together cannot both get it."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
