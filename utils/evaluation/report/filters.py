"""The report's filters by task, class and cause, and how many errors pass each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from utils.evaluation.report.mistakes import Case, Mark

ANY = -1


class Filter(NamedTuple):
    """A task's index, one of its classes, and a cause. Each may be ANY."""

    task: int
    label: int
    cause: int

    def __str__(self) -> str:
        """The page's key for it, such as `0//4`."""
        return "/".join("" if part == ANY else str(int(part)) for part in self)


@dataclass
class Total:
    """The number of errors that pass a filter, and the indices of the cases that have them."""

    errors: int = 0
    cases: list[int] = field(default_factory=list)


def exact_filters(task: int, marks: Iterable[Mark]) -> list[Filter]:
    """List the filters without ANY that the errors among these marks pass."""
    return sorted({Filter(task, label, mark.cause) for mark in marks if mark.cause >= 0 for label in mark.classes})


def filters_passed(task: int, error: Mark) -> Iterator[Filter]:
    """Yield every filter that an error passes. A wrong class passes those of both of its classes."""
    for cause in (ANY, error.cause):
        yield Filter(ANY, ANY, cause)
        yield from (Filter(task, label, cause) for label in (ANY, *error.classes))


def count_errors(cases: Iterable[Case]) -> dict[Filter, Total]:
    """Return the total of every filter that some error passes."""
    totals: dict[Filter, Total] = {}
    for index, case in enumerate(cases):
        for error in case.errors:
            for passed in filters_passed(case.task, error):
                total = totals.setdefault(passed, Total())
                total.errors += 1
                if total.cases[-1:] != [index]:
                    total.cases.append(index)
    return totals
