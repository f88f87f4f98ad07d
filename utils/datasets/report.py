"""The report of what reading a dataset skipped, repaired or refused, and the progress bar for reading it."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

from models.errors import UserError

Item = TypeVar("Item")

SECONDS_WITHOUT_A_BAR = 1


def progress(items: Iterable[Item], title: str, total: int | None = None) -> "tqdm[Item]":
    """Iterate with a progress bar, which shows only on a terminal and only once the loop has taken a while."""
    return tqdm(items, title, total, leave=False, disable=None, delay=SECONDS_WITHOUT_A_BAR, unit_scale=True, unit="")


@contextmanager
def stages(title: str, count: int) -> Iterator["tqdm[int]"]:
    """Show a bar over a job's stages, above their own. Its clock also runs through work that reports no progress."""
    has_ended, form = threading.Event(), "{desc}: {bar} {n}/{total} [{elapsed}]"

    def tick() -> None:
        while not has_ended.wait(SECONDS_WITHOUT_A_BAR):
            bar.refresh()

    with tqdm(range(count), title, leave=False, disable=None, bar_format=form) as bar:
        (clock := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield bar
        finally:
            has_ended.set()
            clock.join()


class Report:
    """One task's notes, counted by kind with examples, and its errors, gathered so that all can be shown at once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)
        self.errors: list[str] = []

    def note(self, kind: str, example: str = "") -> None:
        """Count one more note of this kind. `example` names where it arose; up to 100 are kept for each kind."""
        self.counts[kind] += 1
        if example and len(self.examples[kind]) < 100 and example not in self.examples[kind]:
            self.examples[kind].append(example)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Add a `UserError` that the block raises to `errors`, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.errors.append(str(error))

    def lines(self, examples: int) -> list[str]:
        """The notes as text: each kind with its count, then up to this many examples (10 for unreadable images)."""
        lines = []
        for kind, count in self.counts.items():
            lines.append(f"{count} x {kind}")
            lines += [f"    {example}" for example in self.examples[kind][: 10 if "unreadable" in kind else examples]]
        return lines
