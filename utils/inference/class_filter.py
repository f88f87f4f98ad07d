"""Per-class score thresholds for each task, from `--classes` and `--thresholds`."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from models.class_names import class_key
from models.errors import UserError, did_you_mean
from utils.plain_yaml import read_yaml

log = logging.getLogger("multiyolo")

ClassThresholds = str | os.PathLike[str] | Mapping[str, Mapping[str, float]]


class ClassFilter:
    """The score threshold of every class, which is infinite for those that `classes` leaves out.

    `class_names` has the names of each of a model's tasks with boxes. `classes` picks from the `running` tasks only,
    while `thresholds` may list any task.
    """

    def __init__(
        self,
        class_names: Mapping[str, Sequence[str]],
        running: Sequence[str],
        classes: str | Sequence[str] | None = None,
        thresholds: ClassThresholds | None = None,
    ) -> None:
        self.is_active = classes is not None or thresholds is not None
        stated = _read_thresholds(thresholds, class_names) if thresholds is not None else {}
        self._thresholds = {task: stated.get(task, np.full(len(class_names[task]), np.nan)) for task in running}
        if classes is not None:
            names = {task: class_names[task] for task in running}
            listed = classes if isinstance(classes, list | tuple | set) else [classes]
            picked = {pair for text in listed for pair in _pick(str(text), names)}
            for task, scores in self._thresholds.items():
                scores[[(task, label) not in picked for label in range(len(scores))]] = np.inf

    def floors(self, task: str, default: float) -> np.ndarray:
        """Return the (classes,) scores to exceed: `default` where none is given, infinite for a class left out."""
        return np.where(np.isnan(self._thresholds[task]), default, self._thresholds[task])

    def lowest(self, default: float) -> float:
        """Return the lowest threshold of any class of any task, and at most 1."""
        return min([1.0, *(float(self.floors(task, default).min()) for task in self._thresholds)])


def format_thresholds(thresholds: Mapping[str, Mapping[str, float]]) -> str:
    """Format thresholds by task and class as the YAML that `--thresholds` reads."""
    about = (
        "# By the model's task and class, the score from 0 to 1 above which F1 is best. For detect.py --thresholds.\n"
    )
    return about + yaml.safe_dump(dict(thresholds), allow_unicode=True, sort_keys=False)


def _pick(text: str, class_names: Mapping[str, Sequence[str]]) -> list[tuple[str, int]]:
    """Return the (task, class index) pairs that `[TASK/]NAME` means. A name may itself have a slash."""
    everywhere = [(task, label) for task, names in class_names.items() for label in _find(text, names)]
    qualified = [
        (task, label)
        for task, names in class_names.items()
        if text.startswith(f"{task}/")
        for label in _find(text[len(task) + 1 :], names)
    ]
    if qualified or everywhere:
        return qualified or everywhere
    known = [f"{task}/{name}" if "/" in text else name for task, names in class_names.items() for name in names]
    listing = "; ".join(
        f"{task} has {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}" for task, names in class_names.items()
    )
    if "," in text:
        hint = " Put spaces between the names."
    else:
        hint = did_you_mean(text, known) or f" It takes names of classes with boxes: {listing or 'there are none'}."
    raise UserError(f"--classes: there is no class '{text}'.{hint}")


def _find(text: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the classes with exactly this name, or else of those with another spelling of it."""
    exact = [label for label, name in enumerate(names) if name == text]
    return exact or [label for label, name in enumerate(names) if class_key(name) == class_key(text)]


def _read_thresholds(given: ClassThresholds, class_names: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Read a YAML file or a mapping into (classes,) thresholds by task, with NaN for a class that is not listed."""
    if isinstance(given, float) or (str(given).replace(".", "", 1).isdecimal() and not os.path.exists(str(given))):
        raise UserError("--thresholds takes a file with a score for each class. For one score, use --conf-thres.")
    try:
        document: Any = read_yaml(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else given
        if not isinstance(document, Mapping):
            raise UserError(f"it takes a file such as val.py's thresholds.yaml, not {given!r}.")
        if not document:
            log.warning("--thresholds: %s lists no class, so all have --conf-thres.", given)
        return {task: _task_thresholds(document, task, class_names) for task in document}
    except UserError as error:
        raise UserError(f"--thresholds: {error}") from error


def _task_thresholds(document: Mapping[str, Any], task: str, class_names: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Check one task's entries, and return its (classes,) thresholds."""
    if task not in class_names:
        hint = did_you_mean(str(task), class_names) or f" Its tasks with boxes are {', '.join(class_names)}."
        raise _error(document, task, f"the model has no task '{task}'.{hint}")
    entries = document[task] or {}
    names = class_names[task]
    if not isinstance(entries, Mapping):
        raise _error(document, task, f"task '{task}' must map each of its classes to a score.")
    thresholds = np.full(len(names), np.nan)
    for name, value in entries.items():
        if not (labels := _find(str(name), names)):
            raise _error(entries, name, f"task '{task}' has no class '{name}'.{did_you_mean(str(name), names)}")
        try:
            score = float(str(value).replace(",", "."))
        except ValueError:
            score = math.nan
        if not 0 <= score <= 1:
            raise _error(entries, name, f"the threshold of '{name}' must be a number from 0 to 1, not '{value}'.")
        thresholds[labels] = score
    return thresholds


def _error(entries: Any, key: str, message: str) -> UserError:
    """Make the error for an entry, with its file and line if it was read from a file."""
    return entries.error(key, message) if hasattr(entries, "error") else UserError(message)
