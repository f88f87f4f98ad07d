"""`--classes` and `--thresholds`: the lowest score that each class of each task is shown at."""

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
    """`class_names` are those of a model's tasks with boxes. Only the `running` ones can be picked from."""

    def __init__(
        self,
        class_names: Mapping[str, Sequence[str]],
        running: Sequence[str],
        classes: str | Sequence[str] | None = None,
        thresholds: ClassThresholds | None = None,
    ) -> None:
        self.is_active = classes is not None or thresholds is not None
        stated = _read_thresholds(thresholds, class_names) if thresholds is not None else {}
        self._floors = {task: stated.get(task, np.full(len(class_names[task]), np.nan)) for task in running}
        if classes is not None:
            names = {task: class_names[task] for task in running}
            listed = classes if isinstance(classes, list | tuple | set) else [classes]
            picked = {pair for text in listed for pair in _pick(str(text), names)}
            for task, floors in self._floors.items():
                floors[[(task, label) not in picked for label in range(len(floors))]] = np.inf

    def floors(self, task: str, default: float) -> np.ndarray:
        """(classes,) scores to exceed. Infinite for a class that is left out."""
        return np.where(np.isnan(self._floors[task]), default, self._floors[task])

    def lowest(self, default: float) -> float:
        return min([1.0, *(float(self.floors(task, default).min()) for task in self._floors)])


def format_thresholds(thresholds: Mapping[str, Mapping[str, float]]) -> str:
    """Text that `--thresholds` reads."""
    about = "# By task and class, the score above which F1 is best. For detect.py --thresholds.\n"
    return about + yaml.safe_dump(dict(thresholds), allow_unicode=True, sort_keys=False)


def _pick(text: str, class_names: Mapping[str, Sequence[str]]) -> list[tuple[str, int]]:
    """The (task, class) pairs that `[TASK/]NAME` means. A name may itself have a slash."""
    everywhere = [(task, label) for task, names in class_names.items() for label in _find(text, names)]
    qualified = [
        (task, label)
        for task, names in class_names.items()
        if text.startswith(f"{task}/")
        for label in _find(text[len(task) + 1 :], names)
    ]
    if found := qualified or everywhere:
        return found
    known = [f"{task}/{name}" if "/" in text else name for task, names in class_names.items() for name in names]
    listing = "; ".join(
        f"{task} has {', '.join(own[:8])}{', ...' * (len(own) > 8)}" for task, own in class_names.items()
    )
    hint = did_you_mean(text, known) or f" It takes names of classes with boxes: {listing or 'there are none'}."
    hint = " Put spaces between the names." if "," in text else hint
    raise UserError(f"--classes: there is no class '{text}'.{hint}")


def _find(text: str, names: Sequence[str]) -> list[int]:
    exact = [label for label, name in enumerate(names) if name == text]
    return exact or [label for label, name in enumerate(names) if class_key(name) == class_key(text)]


def _read_thresholds(given: ClassThresholds, class_names: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """NaN for a class that is not listed."""
    if isinstance(given, float) or (str(given).replace(".", "", 1).isdecimal() and not os.path.exists(str(given))):
        raise UserError("--thresholds takes a file with a score for each class. For one score, use --conf-thres.")
    try:
        document: Any = read_yaml(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else given
        if not isinstance(document, Mapping):
            raise UserError(f"it takes a file such as val.py's thresholds.yaml, not {given!r}.")
        if not document:
            log.warning("--thresholds: %s lists no class, so all have --conf-thres.", given)
        return {task: _task_floors(document, task, class_names) for task in document}
    except UserError as error:
        raise UserError(f"--thresholds: {error}") from error


def _task_floors(document: Mapping[str, Any], task: str, class_names: Mapping[str, Sequence[str]]) -> np.ndarray:
    if task not in class_names:
        hint = did_you_mean(str(task), class_names) or f" Its tasks with boxes are {', '.join(class_names)}."
        raise _error(document, task, f"the model has no task '{task}'.{hint}")
    entries, names = document[task] or {}, class_names[task]
    if not isinstance(entries, Mapping):
        raise _error(document, task, f"task '{task}' must map each of its classes to a score.")
    floors = np.full(len(names), np.nan)
    for name, value in entries.items():
        if not (labels := _find(str(name), names)):
            raise _error(entries, name, f"task '{task}' has no class '{name}'.{did_you_mean(str(name), names)}")
        try:
            score = float(str(value).replace(",", "."))
        except ValueError:
            score = math.nan
        if not 0 <= score <= 1:
            raise _error(entries, name, f"the threshold of '{name}' must be a number from 0 to 1, not '{value}'.")
        floors[labels] = score
    return floors


def _error(entries: Any, key: str, message: str) -> UserError:
    """With the file and line, if there is one."""
    return entries.error(key, message) if hasattr(entries, "error") else UserError(message)
