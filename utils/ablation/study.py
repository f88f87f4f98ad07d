"""Reading a study's yaml: its arms, its seeds, and the options of train.py that each arm has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from models.errors import UserError, did_you_mean
from utils.cli import FIELD_FLAGS
from utils.plain_yaml import YamlMap, read_yaml
from utils.training.settings import TRUTH, Settings, checked_settings, read_hyp

ALONE = "each_task_alone"
# train.py's flags that are no settings, by what they take: one word, several, or several as `[TASK=]VALUE`.
WORDS = ("weights", "cfg", "weights_cfg", "names", "keep_base", "tile", "device", "parallel")
LISTS = ("plugins", "callbacks")
BY_TASK = ("data", "branch_at", "teachers", "unlabelled", "background")
# These take tasks' names, or nothing for all. Each maps to its field.
FIELD_KEYS = {flag.replace("-", "_"): name for name, (flag, _) in FIELD_FLAGS.items()}
SWITCHES = ("add_classes", ALONE)
STUDY_KEYS = ("arms", "seeds", "scores")


@dataclass(frozen=True)
class Arm:
    """One way to train.

    Attributes:
        flags: train.py's flags that are no settings, by keyword, each with the words that follow it.
        settings: those that the study gives.
        is_alone: whether each task gets a model of its own.
    """

    name: str
    flags: dict[str, list[str]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    is_alone: bool = False


@dataclass(frozen=True)
class Study:
    """`scores` are the table's columns as metrics.csv names them. Empty means each task's main ones."""

    arms: list[Arm]
    seeds: list[int]
    scores: list[str]


def read_study(path: Path) -> Study:
    """Read a study. The paths in it start from the working folder."""
    document = read_yaml(path)
    shared = _options(document, STUDY_KEYS)
    document = document.folded()
    entries = document.get("arms")
    if not isinstance(entries, YamlMap) or not entries:
        raise document.error("arms", "`arms` must map each arm's name to what it changes, such as `slow: {lr: 0.001}`.")
    arms: list[Arm] = []
    for name, changes in entries.items():
        if not isinstance(changes, YamlMap) and changes not in ("", "~", "null"):
            raise entries.error(name, f"arm '{name}' needs keys and values, such as `{ALONE}: true`, or nothing.")
        arm = _arm(name, shared | (_options(changes) if isinstance(changes, YamlMap) else {}))
        if not name.strip() or name.casefold() in (other.name.casefold() for other in arms):
            raise entries.error(name, "each arm needs a name of its own, which differs in more than its case.")
        arms.append(arm)
    if not isinstance(document.get("seeds", []), list):  # `seeds: 3` could mean one seed or three.
        raise document.error("seeds", "`seeds` is a list of the seeds themselves, such as `seeds: [0, 1]`.")
    try:
        seeds = [checked_settings({"seed": seed})["seed"] for seed in _words(document, "seeds")] or [0]
    except UserError as error:
        raise document.error("seeds", str(error)) from None
    return Study(arms, list(dict.fromkeys(seeds)), _words(document, "scores"))


def _options(entries: YamlMap, others: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the flags and settings among these entries. None turns a flag off. A `hyp` file's settings rank lowest."""
    options: dict[str, Any] = {}
    settings = [setting.name for setting in fields(Settings)]
    known = [*WORDS, *LISTS, *BY_TASK, *FIELD_KEYS, *SWITCHES, "hyp", *settings, *others]
    for written, value in entries.items():
        key = written.lower().lstrip("-").replace("-", "_")
        if key == "seed":
            raise entries.error(written, "every arm runs with the same seeds. List them once, as `seeds: [0, 1]`.")
        if key not in known:
            raise entries.error(written, f"unknown key '{written}'.{did_you_mean(key, known)}")
        if key in settings:
            try:
                options |= checked_settings({key: value})
            except UserError as error:
                hint = " To compare several values, give each an arm." if isinstance(value, list) else ""
                raise entries.error(written, f"{error}{hint}") from None
        elif key not in others:
            options[key] = _flag(entries, written, key)
    from_hyp = read_hyp(Path(hyp[0]).expanduser()) if (hyp := options.pop("hyp", None)) else {}
    return {name: value for name, value in from_hyp.items() if name != "seed"} | options


def _flag(entries: YamlMap, written: str, key: str) -> list[str] | None:
    """Return the words that follow a flag, or None if it is not given."""
    value = entries[written]
    if value in ("", "~", "null", [], {}):
        return None
    if key in (*SWITCHES, *FIELD_KEYS) and str(value).lower() in TRUTH:
        return [] if TRUTH[value.lower()] else None
    if key in SWITCHES:
        raise entries.error(written, f"{written} must be true or false.")
    if key in BY_TASK and isinstance(value, Mapping):
        if not all(isinstance(each, str) and each for each in value.values()):
            raise entries.error(written, f"{written} maps each task to one value. For more, name a yaml of tasks.")
        return [f"{task}={each}" for task, each in value.items()]
    words = _words(entries, written)
    if key == "device":
        return [",".join(words)]
    if key in (*WORDS, "hyp") and len(words) > 1:
        raise entries.error(written, f"{written} takes one value.")
    return words


def _words(entries: YamlMap, key: str) -> list[str]:
    value = entries.get(key, [])
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise entries.error(key, f"{key} takes a value, or a list of values.")
    return words


def _arm(name: str, options: Mapping[str, Any]) -> Arm:
    names = {setting.name for setting in fields(Settings)}
    flags = {key: words for key, words in options.items() if key not in names and words is not None}
    is_alone = flags.pop(ALONE, None) is not None
    return Arm(name, flags, {key: value for key, value in options.items() if key in names}, is_alone)
