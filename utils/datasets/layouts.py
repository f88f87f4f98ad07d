"""A dataset as it was exported: where its splits and class names are."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from models.errors import UserError
from models.files import read_names, read_text
from utils.datasets.formats.attribute_table import TABLE_SUFFIXES
from utils.datasets.paths import Finder
from utils.datasets.records import parse_number
from utils.plain_yaml import YamlMap, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
_PARTS = ("images", "test", *SPLIT_WORDS["train"], *SPLIT_WORDS["val"])


@dataclass
class TaskSpec:
    """Where a task's labels are.

    Attributes:
        id_names: what the class ids of YOLO txt files mean.
        names: the classes that the user picked, in order.
        column: the CSV column, if it is not named like the task.
        format: the name of its reader, if that is not to be told from the files.
    """

    name: str
    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    id_names: list[str] | None = None
    names: list[str] | None = None
    weight: float = 1.0
    column: str | None = None
    format: str | None = None


def describe_dataset(name: str, path: Path, finder: Finder) -> TaskSpec:
    """`path` is a data.yaml, a Darknet .data file, a folder, or a single split."""
    if path.is_dir():
        return _describe_folder(name, path, finder)
    if path.suffix.lower() in YAML_SUFFIXES:
        return describe_mapping(name, read_yaml(path).folded(), finder)
    if path.suffix.lower() == ".data":
        return describe_mapping(name, _read_darknet_data(path), finder)
    return TaskSpec(name, [path], id_names=find_names([path]))


def describe_mapping(name: str, entries: YamlMap, finder: Finder) -> TaskSpec:
    """From the keys `train`, `val`, `path`, `names` and `nc`. The names are taken as `id_names`."""
    here = entries.path.absolute().parent
    folders = [here]
    if isinstance(entries.get("path"), str):
        root = finder.search([here, here.parent, Path.cwd()], entries["path"], tails=False)
        folders.insert(0, Path(root) if root else here / entries["path"])
    if entries.path.suffix.lower() == ".data":  # Darknet resolves paths from wherever it is run.
        folders += [here.parent, Path.cwd()]

    def resolve(key: str) -> list[Path]:
        written = entries[key] if isinstance(entries[key], list) else [entries[key]]
        if not all(isinstance(item, str) for item in written):
            raise entries.error(key, f"`{key}` must be a path or a list of paths.")
        return [finder.require(folders, item, f"{entries.path}:{entries.lines.get(key, 1)}") for item in written]

    train, val = ([path for key in words if key in entries for path in resolve(key)] for words in SPLIT_WORDS.values())
    if not train and not val:
        raise entries.error("train", "expected `train:` and `val:`, each a folder, an image list, COCO json or CSV.")
    names = read_names(resolve("names")[0]) if isinstance(entries.get("names"), str) else parse_names(entries)
    if "nc" in entries and names and not _is_count(entries["nc"], len(names)):
        raise entries.error("nc", f"the class count is {entries['nc']}, but there are {len(names)} names.")
    return TaskSpec(name, train, val, names or find_names(train + val))


def parse_names(entries: YamlMap) -> list[str] | None:
    """`names` as a list, or as a map from id to name."""
    names = entries.get("names")
    if isinstance(names, dict):
        by_id = {int(key): name for key, name in names.items() if key.isdecimal() and len(key) < 10}
        if sorted(by_id) != list(range(len(names))):
            raise entries.error("names", f"the ids in `names` must run from 0 to {len(names) - 1} without gaps.")
        names = [by_id[index] for index in range(len(by_id))]
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) and name for name in names)):
        raise entries.error("names", "`names` must be a list of class names, such as [cat, dog].")
    return names and [name.strip() for name in names]


def find_names(splits: Iterable[Path]) -> list[str] | None:
    """The class list that a labelling tool left in or just above these splits, or that their export's data.yaml has."""
    for split in splits:
        folder = split.absolute() if split.is_dir() else split.absolute().parent
        inner = takewhile(lambda place: split_word(place.name) in _PARTS, (folder, *folder.parents))
        above = [place.parent for place in inner]
        for place in filter(Path.is_dir, (sub for root in (folder, *above) for sub in (root, root / "labels"))):
            found = [file for file in _files(place, ".names", ".txt", ".labels") if _is_class_list(file)]
            if len(found) == 1:
                return read_names(found[0])
            entries = read_yaml(place / "data.yaml").folded() if (place / "data.yaml").is_file() else YamlMap(place)
            if isinstance(entries.get("names"), list | dict):
                return parse_names(entries)
    return None


def coco_files(folder: Path) -> list[Path]:
    """The json files in a folder that list `annotations`."""
    found = [file for file in _files(folder, ".json") if not file.name.startswith(("captions_", "person_keypoints_"))]
    return [file for file in found if re.search(r'(?i)"annotations"\s*:', read_text(file))]


def _describe_folder(name: str, folder: Path, finder: Finder) -> TaskSpec:
    descriptions = [file for file in _files(folder, *YAML_SUFFIXES, ".data") if _describes_splits(file)]
    descriptions = [file for file in descriptions if file.stem.lower() in ("data", "dataset")] or descriptions
    if len(descriptions) > 1:
        raise UserError(f"{folder} has several descriptions ({', '.join(f.name for f in descriptions)}). Name one.")
    if descriptions:
        return describe_dataset(name, descriptions[0], finder)

    def inside(child: str) -> list[Path]:
        found = finder.find(folder, child)
        return sorted(Path(found).iterdir()) if found and Path(found).is_dir() else []

    if inside("ImageSets/Main"):
        lists = {file.stem.lower(): [file] for file in inside("ImageSets/Main")}
        if "train" in lists or "trainval" in lists:
            val = lists.get("val") if "train" in lists else None
            return TaskSpec(name, lists.get("train") or lists["trainval"], val or lists.get("test", []))
    annotations = inside("annotations")
    files = [file for file in annotations if file.name.lower().startswith("instances_")] or coco_files(folder)
    files = files or (coco_files(annotations[0].parent) if annotations else [])
    places = (
        files,
        _files(folder, *TABLE_SUFFIXES),
        [child for child in inside("") if child.is_dir()],
        [child for child in inside("images") if child.is_dir()],
        [file for file in _files(folder, ".txt") if file.stem.lower() in ("train", "val", "valid")],
    )
    for candidates in places:
        train, val = ([path for path in candidates if _is_split(path, words)] for words in SPLIT_WORDS.values())
        if len(train) > 1 or len(val) > 1:
            listed = ", ".join(path.name for path in train + val)
            raise UserError(f"{folder} has several splits ({listed}). Name the right ones in a data yaml.")
        if train or val:
            return TaskSpec(name, train, val, find_names([folder, *train]))
    return TaskSpec(name, files if len(files) == 1 else [folder], id_names=find_names([folder]))


def _read_darknet_data(path: Path) -> YamlMap:
    entries = YamlMap(path)
    for number, raw_line in enumerate(read_text(path).split("\n"), start=1):
        key, equals, value = (part.strip() for part in re.sub(r"(^|\s)#.*|^\s*;.*", "", raw_line).partition("="))
        if key and not equals:
            raise UserError(f"{path}:{number}: expected `key = value`, found '{key[:60]}'.")
        key = "nc" if key.lower() == "classes" else key.lower()
        if value and key not in entries:
            entries[key], entries.lines[key] = value, number
    return entries


def _describes_splits(file: Path) -> bool:
    return file.suffix.lower() == ".data" or bool(re.search(r"(?im)^\W*(train|val)\w*\W*:", read_text(file)))


def _files(folder: Path, *suffixes: str) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in suffixes and file.name[0] != ".")


def _is_class_list(file: Path) -> bool:
    return file.suffix.lower() in (".names", ".labels") or file.name.lower() == "classes.txt"


def split_word(folder_name: str) -> str:
    """A folder's name as it is compared with `SPLIT_WORDS`: `Train2017` gives `train`."""
    return folder_name.lower().rstrip("0123456789")


def _is_split(path: Path, words: tuple[str, ...]) -> bool:
    if path.is_dir():
        return split_word(path.name) in words
    return bool(set(re.findall("[a-z]+", path.stem.lower())) & set(words))


def _is_count(text: object, count: int) -> bool:
    try:
        return parse_number(text) == count
    except ValueError:
        return False
