"""Parsing `--data`, which takes a yaml of tasks, one dataset, or `NAME=DATASET ...`."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from models.cfg.task_names import check_task_name, plain_spaces
from models.errors import UserError, did_you_mean
from models.file_watch import note_file
from models.parsing import parse_number
from models.structures.fields import FIELDS
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.stated_paths import StatedPaths
from utils.datasets.discovery.tables import TABLE_SUFFIXES, read_table
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.formats.box_table import is_box_table, may_hold_boxes, unclear_columns
from utils.datasets.formats.readers import READERS, choose_layout
from utils.datasets.layouts import (
    SPLIT_KEYS,
    YAML_SUFFIXES,
    describe_dataset,
    describe_mapping,
    find_description,
    find_names,
    override_description,
    unwrap_dataset,
)
from utils.plain_yaml import YamlMap, read_yaml

DataPath = str | os.PathLike[str]
DataArgument = DataPath | Sequence[DataPath] | Mapping[str, DataPath]

_TASK_KEYS = (*SPLIT_KEYS, "path", "names", "nc", "weight", "column", "format", "masks_dir", "label_mapping")

log = logging.getLogger("multiyolo")


@dataclass
class DataSpec:
    """The tasks that `--data` describes. Those in `unnamed` got no name from the user, and have their dataset's."""

    tasks: list[TaskSpec] = field(default_factory=list)
    overlaps: set[frozenset[str]] = field(default_factory=set)
    unnamed: set[str] = field(default_factory=set)


def parse_data_arguments(arguments: Sequence[str | Path], finder: Finder) -> DataSpec:
    spec = DataSpec()
    for name, path in map(split_argument, arguments):
        note_file(path)
        if not path.exists():
            raise UserError(f"{path}: no such dataset. --data takes a yaml, a .data file, a folder, or NAME=DATASET.")
        entries = read_yaml(path).folded() if path.is_file() and path.suffix.lower() in YAML_SUFFIXES else None
        if entries is not None and "tasks" in entries:
            spec.tasks += (choose_layout(task, finder) for task in _describe_tasks(entries, finder, name))
            spec.overlaps |= _parse_overlaps(entries)
            continue
        task = choose_layout(_describe_with_format(name or _default_name(path), path, finder), finder)
        if not name and (columns := _attribute_columns(task)):
            spec.tasks += [replace(task, name=column) for column in columns]
        else:
            spec.tasks.append(task)
            if not name:
                spec.unnamed.add(task.name)
    for task in spec.tasks:
        task.name = check_task_name(task.name)
    spec.unnamed = set(map(check_task_name, spec.unnamed))
    names = [task.name for task in spec.tasks]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two datasets are named '{name}'. Name each: --data first=PATH second=PATH.")
    spec.overlaps = {pair for pair in spec.overlaps if pair.issubset(names)}
    return spec


def as_arguments(data: DataArgument) -> list[str]:
    """Turn one dataset, a list of them, or a map from each task to its dataset into arguments for `--data`."""
    if isinstance(data, Mapping):
        for name, path in data.items():
            if "=" in check_task_name(name) or not isinstance(path, str | os.PathLike):
                raise UserError(f"`data` maps names without '=' to paths, not {name!r} to {path!r}. Use a data yaml.")
        return [f"{name}={os.fspath(path)}" for name, path in data.items()]
    return [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]


def split_argument(argument: str | Path) -> tuple[str, Path]:
    """Split `NAME=DATASET` into the task's name, which may be empty, and the dataset's path."""
    name, equals, path = str(argument).partition("=")
    if not equals or os.path.exists(argument):
        return "", Path(argument).expanduser()
    return name, Path(path).expanduser()


def _default_name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    is_generic = path.is_file() and path.stem.lower() in ("data", "dataset", "obj", "train", "_annotations.coco")
    return (path.parent.name if is_generic else path.name if path.is_dir() else path.stem).replace("#", "").strip()


def _attribute_columns(task: TaskSpec) -> list[str]:
    """Return the label columns of a dataset that is a table of image-level labels. Other datasets have none."""
    path = task.first_split
    if task.format not in (None, "attributes") or path.suffix.lower() not in TABLE_SUFFIXES:
        return []
    if task.format is None and is_box_table(path):
        return []
    table = read_table(path)
    if task.format is None and may_hold_boxes(table.header):
        raise unclear_columns(path, table.header)
    return [task.column] if task.column else table.columns


def _describe_with_format(name: str, path: Path, finder: Finder) -> TaskSpec:
    """Describe a dataset, with its own yaml's `format` and `column`. An unknown `format` may be another tool's."""
    task, description = describe_dataset(name, path, finder), find_description(unwrap_dataset(path))
    if description and description.suffix.lower() in YAML_SUFFIXES:
        entries = read_yaml(description).folded()
        _refuse_task_keys(entries)
        if "column" in entries:
            task.column = str(entries["column"])
            task.stated_keys["column"] = entries.where("column")
        if (stated := str(entries.get("format", "")).lower()) in READERS:
            task.format = stated
        elif stated:
            problem = f"no plugin reads '{entries['format']}', so the files tell the format."
            hint = did_you_mean(stated, READERS) or f" There are: {', '.join(READERS)}."
            log.warning(entries.error("format", problem + hint))
    return task


def _refuse_task_keys(entries: YamlMap) -> None:
    """Refuse the keys of a yaml of tasks in a dataset's own yaml. A `weight` that is no number is another tool's."""
    if isinstance(entries.get("overlaps"), list):
        raise entries.error("overlaps", "`overlaps` has no effect here. State it in a yaml of `tasks`.")
    if re.fullmatch(r"[\d.,]+", str(entries.get("weight"))):
        raise entries.error("weight", "`weight` has no effect here. State it under the task, in a yaml of `tasks`.")


def _describe_tasks(document: YamlMap, finder: Finder, only: str) -> Iterator[TaskSpec]:
    """Describe the tasks of a yaml of tasks, or just the one that `only` names."""
    _check_keys(document, ("tasks", "overlaps"))
    tasks = document["tasks"]
    if not isinstance(tasks, YamlMap) or not tasks:
        raise document.error("tasks", "`tasks` must map each task's name to its dataset.")
    chosen = {name: entry for name, entry in tasks.items() if not only or plain_spaces(name) == plain_spaces(only)}
    if not chosen:
        raise UserError(f"{document.path} names its own tasks: {', '.join(tasks)}. Pass it without '{only}='.")
    for name, entry in chosen.items():
        if isinstance(entry, YamlMap):
            yield _describe_task(name, entry.folded(), finder)
        elif isinstance(entry, str) and entry:
            yield _describe_with_format(name, StatedPaths(tasks, finder).resolve(name)[0], finder)
        else:
            raise tasks.error(name, f"task '{name}' needs a dataset's path, or `train:` and `val:`.")


def _parse_overlaps(document: YamlMap) -> set[frozenset[str]]:
    tasks, pairs = document["tasks"], document.get("overlaps", [])
    if isinstance(pairs, list) and pairs and all(isinstance(item, str) for item in pairs):
        pairs = [pairs]
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) > 1 for pair in pairs):
        raise document.error("overlaps", "`overlaps` must be a list of pairs of tasks, such as [[pets, animals]].")
    for pair in pairs:
        for name in map(str, pair):
            if name not in tasks:
                raise document.error("overlaps", f"there is no task '{name}'.{did_you_mean(name, tasks)}")
    return {frozenset(two) for pair in pairs for two in combinations(set(map(check_task_name, pair)), 2)}


def _describe_task(name: str, entries: YamlMap, finder: Finder) -> TaskSpec:
    """Describe one entry of `tasks`. Its `names` picks classes, and names YOLO ids only if the dataset does not."""
    _check_keys(entries, [*_TASK_KEYS, *(key for kind in FIELDS.values() for key in kind.yaml_keys)])
    if "nc" in entries and "names" not in entries:
        raise entries.error("nc", "`nc` has no effect without `names`, whose count it checks. Remove it.")
    paths = StatedPaths(entries, finder)
    dataset = paths.resolve("path")
    if len(dataset) > 1:
        raise entries.error("path", "`path` is one dataset. `train` and `val` take lists.")
    if dataset:
        folder = dataset[0] if dataset[0].is_dir() else dataset[0].parent
        paths = StatedPaths(entries, finder, folder)
    if dataset and not entries.keys() & set(SPLIT_KEYS) - {"test"}:
        task = _describe_with_format(name, dataset[0], finder)
        override_description(task, entries, paths)
    elif dataset and not dataset[0].is_dir():
        raise entries.error("path", "beside `train` or `val`, `path` is the folder that they start from, not a file.")
    else:
        task = describe_mapping(name, entries, paths)
        task.names = task.listed_names
        task.id_names = find_names(task.train + task.val + task.test) or task.id_names
    task.stated_keys |= {key: entries.where(key) for key in entries}
    task.column = str(entries["column"]) if "column" in entries else task.column
    if "format" in entries:
        task.format = str(entries["format"]).lower()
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


def _check_keys(entries: YamlMap, known: Sequence[str]) -> None:
    for key in entries:
        if key not in known:
            raise entries.error(key, f"unknown key '{key}'.{did_you_mean(key, known) or ' Use: ' + ', '.join(known)}")
