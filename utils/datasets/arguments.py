"""What `--data` takes: a yaml of tasks, one dataset, or `NAME=DATASET ...`."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from models.cfg.task_names import check_task_name
from models.errors import UserError, did_you_mean
from utils.datasets.formats.attribute_table import TABLE_SUFFIXES, read_table
from utils.datasets.formats.readers import READERS
from utils.datasets.layouts import (
    SPLIT_WORDS,
    YAML_SUFFIXES,
    TaskSpec,
    describe_dataset,
    describe_mapping,
    find_names,
    parse_names,
)
from utils.datasets.paths import Finder
from utils.datasets.records import parse_number
from utils.plain_yaml import YamlMap, read_yaml

DataPath = str | os.PathLike[str]
DataArgument = DataPath | Sequence[DataPath] | Mapping[str, DataPath]

_TASK_KEYS = (*SPLIT_WORDS["train"], *SPLIT_WORDS["val"], "test", "path", "names", "nc", "weight", "column", "format")

log = logging.getLogger("multiyolo")


@dataclass
class DataSpec:
    """`unnamed` holds the tasks that were named after their dataset, for want of a name from the user."""

    tasks: list[TaskSpec] = field(default_factory=list)
    overlaps: set[frozenset[str]] = field(default_factory=set)
    unnamed: set[str] = field(default_factory=set)


def parse_data_arguments(arguments: Sequence[str | Path], finder: Finder) -> DataSpec:
    spec = DataSpec()
    for name, path in map(split_argument, arguments):
        if not path.exists():
            raise UserError(f"{path}: no such dataset. --data takes a yaml, a .data file, a folder, or NAME=DATASET.")
        entries = read_yaml(path).folded() if path.is_file() and path.suffix.lower() in YAML_SUFFIXES else None
        if entries is not None and "tasks" in entries:
            if name:
                raise UserError(f"{path} names its own tasks. Pass it without '{name}='.")
            _add_tasks(spec, entries, finder)
            continue
        task = describe_dataset(name or _default_name(path), path, finder)
        if entries is not None and "format" in entries:
            _take_format(task, entries)
        first = (task.train + task.val)[0]
        if not name and task.format in (None, "attributes") and first.suffix.lower() in TABLE_SUFFIXES:
            spec.tasks += [replace(task, name=column) for column in read_table(first).columns]
        else:
            spec.tasks.append(task)
            spec.unnamed |= set() if name else {task.name}
    names = [check_task_name(task.name) for task in spec.tasks]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two datasets are named '{name}'. Name each: --data first=PATH second=PATH.")
    return spec


def as_arguments(data: DataArgument) -> list[str]:
    """What `--data` would take, from one dataset, a list of them, or a map from each task to its dataset."""
    if isinstance(data, Mapping):
        for name, path in data.items():
            if "=" in check_task_name(name) or not isinstance(path, str | os.PathLike):
                raise UserError(f"`data` maps names without '=' to paths, not {name!r} to {path!r}. Use a data yaml.")
        return [f"{name}={os.fspath(path)}" for name, path in data.items()]
    return [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]


def split_argument(argument: str | Path) -> tuple[str, Path]:
    """The task's name, which may be empty, and the dataset's path."""
    name, equals, path = str(argument).partition("=")
    if not equals or os.path.exists(argument):
        return "", Path(argument).expanduser()
    return name, Path(path).expanduser()


def _default_name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    is_generic = path.is_file() and path.stem.lower() in ("data", "dataset", "obj", "train", "_annotations.coco")
    return (path.parent.name if is_generic else path.name if path.is_dir() else path.stem).replace("#", "").strip()


def _add_tasks(spec: DataSpec, document: YamlMap, finder: Finder) -> None:
    _check_keys(document, ("tasks", "overlaps"))
    tasks = document["tasks"]
    if not isinstance(tasks, YamlMap) or not tasks:
        raise document.error("tasks", "`tasks` must map each task's name to its dataset.")
    for name, entry in tasks.items():
        if isinstance(entry, YamlMap):
            spec.tasks.append(_describe_task(name, entry.folded(), finder))
        elif isinstance(entry, str) and entry:
            path = finder.require([document.path.absolute().parent], entry, f"{document.path}:{tasks.lines.get(name)}")
            spec.tasks.append(describe_dataset(name, path, finder))
        else:
            raise tasks.error(name, f"task '{name}' needs a dataset's path, or `train:` and `val:`.")

    pairs = document.get("overlaps", [])
    if isinstance(pairs, list) and pairs and all(isinstance(item, str) for item in pairs):
        pairs = [pairs]
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) > 1 for pair in pairs):
        raise document.error("overlaps", "`overlaps` must be a list of pairs of tasks, such as [[pets, animals]].")
    for pair in pairs:
        for name in map(str, pair):
            if name not in tasks:
                raise document.error("overlaps", f"there is no task '{name}'.{did_you_mean(name, tasks)}")
        spec.overlaps |= {frozenset((first, second)) for first in pair for second in pair if first != second}


def _describe_task(name: str, entries: YamlMap, finder: Finder) -> TaskSpec:
    """Here `names` picks classes. It gives YOLO ids their meaning only if the dataset itself does not."""
    _check_keys(entries, _TASK_KEYS)
    if isinstance(entries.get("path"), str) and not any(
        key in entries for keys in SPLIT_WORDS.values() for key in keys
    ):
        where = f"{entries.path}:{entries.lines.get('path')}"
        task = describe_dataset(name, finder.require([entries.path.absolute().parent], entries["path"], where), finder)
        task.names = parse_names(entries)
    else:
        task = describe_mapping(name, entries, finder)
        task.names = task.id_names if "names" in entries else None
        task.id_names = find_names(task.train + task.val)
    task.id_names = task.id_names or task.names
    task.column = str(entries["column"]) if "column" in entries else None
    if "format" in entries:
        task.format = str(entries["format"])
        try:
            READERS.pick(task.format)
        except UserError as error:
            raise entries.error("format", str(error)) from None
    try:
        task.weight = parse_number(entries.get("weight", 1))
    except ValueError:
        task.weight = 0
    if task.weight <= 0:
        raise entries.error("weight", f"weight must be a number above 0, not '{entries['weight']}'.")
    return task


def _take_format(task: TaskSpec, entries: YamlMap) -> None:
    """In a dataset's own yaml, `format` may be another tool's word."""
    if str(entries["format"]).lower() in READERS.added:
        task.format = entries["format"]
    else:
        log.warning(entries.error("format", f"no plugin reads '{entries['format']}', so the files tell the format."))


def _check_keys(entries: YamlMap, known: Sequence[str]) -> None:
    for key in entries:
        if key not in known:
            raise entries.error(key, f"unknown key '{key}'.{did_you_mean(key, known) or ' Use: ' + ', '.join(known)}")
