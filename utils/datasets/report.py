"""Everything that reading a dataset skipped, repaired or refused."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

from models.errors import UserError

Item = TypeVar("Item")

SECONDS_WITHOUT_A_BAR = 1


def progress(items: Iterable[Item], title: str, total: int | None = None) -> "tqdm[Item]":
    """With a bar on a terminal, once they have taken a while."""
    return tqdm(items, title, total, leave=False, disable=None, delay=SECONDS_WITHOUT_A_BAR, unit_scale=True, unit="")


class Report:
    """Notes are counted by kind, with examples. Errors are gathered so that they can be shown together."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)
        self.errors: list[str] = []

    def note(self, kind: str, example: str = "") -> None:
        self.counts[kind] += 1
        if example and len(self.examples[kind]) < 100 and example not in self.examples[kind]:
            self.examples[kind].append(example)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Keep a user's error, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.errors.append(str(error))

    def lines(self, examples: int) -> list[str]:
        lines = []
        for kind, count in self.counts.items():
            lines.append(f"{count} x {kind}")
            lines += [f"    {example}" for example in self.examples[kind][: 10 if "unreadable" in kind else examples]]
        return lines
