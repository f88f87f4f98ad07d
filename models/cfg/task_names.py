"""Checks the names of tasks, and picks tasks by name."""

import unicodedata
from collections.abc import Iterable, Sequence

from models.errors import UserError, did_you_mean

DEFAULT_TASK = "default"


def plain_spaces(name: str) -> str:
    """Replace every kind of space with a plain one. Editors and web pages put in no-break ones, which look alike."""
    return name if name.isascii() else "".join(" " if unicodedata.category(char) == "Zs" else char for char in name)


def check_task_name(name: str) -> str:
    """Return a task's name with plain spaces, or refuse one that a cfg's `task=` line could not hold."""
    name = plain_spaces(name)
    if not name or name != name.strip() or "#" in name or not name.isprintable():
        raise UserError(f"{name!r} cannot name a task: a name is printable text without '#' or outer spaces.")
    return name


def choose_tasks(wanted: Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """The `wanted` tasks in the order of `known`, or all of them for None. An unknown name is refused."""
    if wanted is None:
        return list(known)
    chosen = [wanted] if isinstance(wanted, str) else list(wanted)
    by_plain = {plain_spaces(task): task for task in known}
    chosen = [task if task in known else by_plain.get(plain_spaces(task), task) for task in chosen]
    for task in chosen:
        if task not in known:
            raise UserError(f"The model has no task '{task}'; it has {', '.join(known)}.{did_you_mean(task, known)}")
    return [task for task in known if task in chosen]
