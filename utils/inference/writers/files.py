"""Creating result files: none replaces an existing file, and a failure names the file and its cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from models.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}.") from error


def create_file(path: Path, content: bytes | memoryview = b"") -> None:
    """Write a new file and its folders. A file that cannot be completed is removed."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        try:
            path.write_bytes(content)
        except OSError:
            path.unlink()
            raise


class LineFile:
    """A new UTF-8 text file that holds only whole lines at any time, so it can be read while a run goes on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        create_file(path)
        self._file = path.open("ab", buffering=0)
        self._size = 0

    def add(self, lines: str) -> None:
        """Append text that ends in a line break. If the disk fills up, none of it is kept."""
        data = lines.encode(errors="backslashreplace")
        with writing(self._path):
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(self._size)
                raise
        self._size = self._file.tell()

    def close(self) -> None:
        with writing(self._path):
            self._file.close()
