"""What only all of a task's label files can tell, so that each split is read alike whichever splits are asked for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from models.errors import UserError
from utils.datasets.discovery.split import Split
from utils.datasets.report import Report

Item = TypeVar("Item")

# A task has one report for each time that it is read, so what is kept here never outlives a reading.
_GATHERED: WeakKeyDictionary[Report, dict[object, list[Any]]] = WeakKeyDictionary()


def gather(split: Split, find: Callable[[Split], Iterable[Item]]) -> list[Item]:
    """Return the distinct items that `find` gives for all splits of this split's task. Each is searched only once.

    Faults in the files are not reported here. Reading their own split does that.
    """
    gathered = _GATHERED.setdefault(split.report, {})
    if find not in gathered:
        gathered[find] = list(dict.fromkeys(_in_every_split(split, find)))
    return gathered[find]


def in_first_order(split: Split, items: Iterable[Item]) -> list[Item]:
    """Return these items in the order that an earlier split of the task gave them, if one had the same items."""
    listed = list(items)
    return _GATHERED.setdefault(split.report, {}).setdefault(frozenset(listed), listed)


def _in_every_split(split: Split, find: Callable[[Split], Iterable[Item]]) -> Iterator[Item]:
    for path in dict.fromkeys([*split.task.train, *split.task.val, *split.task.test, split.path]):
        with suppress(UserError):
            yield from find(replace(split, path=path, report=Report()))
