"""Showing the log on a terminal or in a notebook, and the commands' exit statuses."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

USER_ERROR = 2
INTERRUPTED = 130


class _Console(logging.Handler):
    """A log handler that prints warnings to stderr and the rest to stdout, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        prefix = "Warning: " if is_warning else ""
        with suppress(OSError):  # A closed terminal or pipe must not keep a run from saving.
            tqdm.write(prefix + record.getMessage(), stream)
            stream.flush()


def start_log(quiet: bool = False) -> None:
    """Send the log to the console, for a command. `quiet` shows only errors."""
    log = logging.getLogger("multiyolo")
    log.handlers = [_Console()]
    log.propagate = False
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # It warns of odd EXIF data, and of sizes that are allowed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name must not end a run on an ASCII terminal.


@contextmanager
def shown_log() -> Iterator[None]:
    """Show the log during a call from Python, unless the caller has given the logger a handler or a level."""
    log = logging.getLogger("multiyolo")
    before = log.handlers, log.propagate, log.level
    if not log.handlers:
        log.handlers = [_Console()]
        log.propagate = False
    log.setLevel(log.level or logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)
