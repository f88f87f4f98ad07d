"""Finding a dataset's splits and class names, from its data yaml or from how its folders are laid out."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from models.errors import UserError
from models.file_watch import watched_by_result
from models.files import read_names, read_text
from models.parsing import parse_number
from utils.datasets.discovery.class_lists import parse_names, without_gaps
from utils.datasets.discovery.naming import (
    SPLIT_WORDS,
    is_image_folder,
    is_split,
    is_structural,
    split_named,
    splits_mentioned,
)
from utils.datasets.discovery.neighbours import structural_folders
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.stated_paths import DatasetPaths, StatedPaths
from utils.datasets.discovery.tables import TABLE_SUFFIXES
from utils.datasets.discovery.task_spec import TaskSpec, parse_keypoint_shape
from utils.datasets.formats.box_table import box_tables
from utils.datasets.formats.coco import coco_files
from utils.datasets.formats.cvat import cvat_files
from utils.datasets.formats.ndjson import ndjson_files
from utils.folders import entries_of, files_in, is_folder
from utils.plain_yaml import YamlMap, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_KEYS = (*SPLIT_WORDS["train"], *SPLIT_WORDS["val"], "test")
# A yaml with one of these needs no splits: it says how to read the folder that it is in.
_READING_KEYS = {"format", "column", "attributes", "label_mapping", "masks_dir"}

_BESIDE_A_DATASET = re.compile(r"(?i)(\.|__MACOSX|readme|licen[cs]e).*|.*\.(zip|tar|gz|tgz)")


def describe_dataset(name: str, path: Path, finder: Finder) -> TaskSpec:
    """Find the splits and class names at `path`: a data yaml, a Darknet .data file, a folder or a split."""
    path = unwrap_dataset(path)
    description = find_description(path)
    if description is None:
        task = _describe_folder(name, path, finder) if path.is_dir() else TaskSpec(name, [path])
        return _with_nearby_metadata(task, [path, *task.train])
    if description.suffix.lower() == ".data":
        entries = _read_darknet_data(description)
        task = describe_mapping(name, entries, DatasetPaths(entries, finder))
        task.takes_first_format = True  # Darknet's txt files are often made from XML that stays beside them.
        return task
    entries = read_yaml(description).folded()
    return describe_mapping(name, entries, DatasetPaths(entries, finder))


@watched_by_result
def unwrap_dataset(path: Path) -> Path:
    """Descend through the folders that unpacking an archive put around a dataset, such as `VOCdevkit`."""
    while path.is_dir():
        entries = [entry for entry in entries_of(path) if not _BESIDE_A_DATASET.fullmatch(entry.name)]
        if len(entries) != 1 or not entries[0].is_dir() or entries[0].is_symlink() or is_structural(entries[0].name):
            break
        if not any(map(_is_part_of_a_dataset, entries_of(entries[0]))):
            break
        path = entries[0]
    return path


def find_description(path: Path) -> Path | None:
    """The data yaml or .data file that `path` is or that the folder holds, or None."""
    if not path.is_dir():
        return path if path.suffix.lower() in (*YAML_SUFFIXES, ".data") else None
    files = [file for file in files_in(path, *YAML_SUFFIXES, ".data") if _is_description(file)]
    files = [file for file in files if file.stem.lower() in ("data", "dataset")] or files
    if len(files) > 1:
        raise UserError(f"{path} has several descriptions ({', '.join(file.name for file in files)}). Name one.")
    return files[0] if files else None


def describe_mapping(name: str, entries: YamlMap, paths: StatedPaths) -> TaskSpec:
    """Make a task from a data yaml's splits, `names`, `nc` and `kpt_shape`. `names` become its `id_names`."""
    task = TaskSpec(name, paths.resolve(*SPLIT_WORDS["train"]), paths.resolve(*SPLIT_WORDS["val"]))
    _add_test_split(task, paths)
    if entries.keys() & _READING_KEYS and not entries.keys() & SPLIT_KEYS:
        task = _describe_folder(name, paths.folder, paths.finder)
    elif not task.train and not task.val and not task.test:
        raise entries.error("train", "expected `train:` and `val:`, each a folder, an image list or a file of labels.")
    task.id_names = _stated_names(entries, paths)
    task.listed_names = without_gaps(task.id_names)
    task.keypoint_shape = parse_keypoint_shape(entries)
    task.descriptions = [entries]
    return _with_nearby_metadata(task, task.train + task.val + task.test)


def override_description(task: TaskSpec, entries: YamlMap, paths: StatedPaths) -> None:
    """Let a task's entry in a yaml of tasks outrank its dataset's own yaml, such as its `names` and `kpt_shape`."""
    if "test" in entries:
        _add_test_split(task, paths)
        task.other_layouts = [
            replace(other, test=task.test, test_problem=task.test_problem) for other in task.other_layouts
        ]
    id_names = _stated_names(entries, paths)
    task.names = without_gaps(id_names)
    task.id_names = task.id_names or id_names
    task.keypoint_shape = parse_keypoint_shape(entries) or task.keypoint_shape
    task.descriptions.insert(0, entries)


def _add_test_split(task: TaskSpec, paths: StatedPaths) -> None:
    try:
        task.test = paths.resolve("test")
        task.test_problem = ""
    except UserError as error:  # Exports often name a test split that they lack.
        task.test_problem = str(error)


def _stated_names(entries: YamlMap, paths: StatedPaths) -> list[str] | None:
    """The class names by id that `names` holds, or that the file which it names does. They must agree with `nc`."""
    names = read_names(paths.resolve("names")[0]) if isinstance(entries.get("names"), str) else parse_names(entries)
    count = len(without_gaps(names) or ())
    # Where ids have gaps, some tools count the names and others the ids.
    if "nc" in entries and names and not _is_count(entries["nc"], (count, len(names))):
        raise entries.error("nc", f"the class count is {entries['nc']}, but there are {count} names.")
    return names


def find_names(splits: Iterable[Path]) -> list[str] | None:
    """The class names from a labelling tool's class list or an export's data.yaml, in or just above these splits."""
    for folder in _folders_around(splits):
        files = [file for file in files_in(folder, ".names", ".labels", "classes.txt") if _is_class_list(file)]
        if len({tuple(read_text(file).split()) for file in files}) == 1:  # Tools leave copies under other names.
            return read_names(files[0])
        if isinstance((entries := _export_yaml(folder)).get("names"), list | dict):
            return parse_names(entries)
    return None


def _with_nearby_metadata(task: TaskSpec, splits: list[Path]) -> TaskSpec:
    """Fill in the class names and `kpt_shape` that the task lacks from the files around these splits, and return it."""
    task.id_names = task.id_names or find_names(splits)
    exports = (entries for entries in map(_export_yaml, _folders_around(splits)) if "kpt_shape" in entries)
    if not task.keypoint_shape and (entries := next(exports, None)):
        task.keypoint_shape = parse_keypoint_shape(entries)
        task.descriptions.append(entries)
    return task


def _folders_around(splits: Iterable[Path]) -> Iterator[Path]:
    """Each split's folder, those above it up to the dataset's root, and the `labels` folder in each of them."""
    for split in splits:
        folder = split.absolute() if split.is_dir() else split.absolute().parent
        above = [inner.parent for inner in takewhile(lambda p: is_structural(p.name), (folder, *folder.parents))]
        yield from filter(is_folder, (nearby for root in (folder, *above) for nearby in (root, root / "labels")))


def _export_yaml(folder: Path) -> YamlMap:
    """The entries of a folder's data.yaml, which are empty if it has none."""
    files = [file for file in files_in(folder, *YAML_SUFFIXES) if file.stem.lower() == "data" and file.is_file()]
    return read_yaml(files[0]).folded() if files else YamlMap(folder)


def _describe_folder(name: str, folder: Path, finder: Finder) -> TaskSpec:
    """Find the splits of a folder without a data yaml, from its whole-split label files and its image folders.

    The likeliest layout is returned, with the rest in its `other_layouts` for `choose_layout` to pick from.
    """

    def inside(child: str) -> list[Path]:
        path = finder.find(folder, child)
        return entries_of(Path(path)) if path and Path(path).is_dir() else []

    coco, boxes, cvat, ndjson = _whole_split_files(folder, finder)
    tables = [file for file in files_in(folder, *TABLE_SUFFIXES) if file not in boxes]
    by_files = [layout for files in (coco, tables, boxes, cvat, ndjson) if (layout := _layout_by_names(name, files))]
    single_files = (files for files in (coco, boxes, cvat, ndjson) if len(files) == 1)
    alone = [TaskSpec(name, files) for files in single_files if not _layout_by_names(name, files)]

    children = list(map(Path, structural_folders(str(folder))))
    image_folders = [child for child in children if is_image_folder(child.name)]
    image_folders.sort(key=lambda child: child.name.lower() != "images")
    folders = [children, *(list(map(Path, structural_folders(str(parent)))) for parent in image_folders)]
    lists = [file for file in files_in(folder, ".txt") if split_named(file.stem)]
    by_images = [layout for paths in (*folders, lists) if (layout := _layout_by_names(name, paths))]
    by_images.sort(key=lambda layout: not (layout.train and layout.val))
    by_images[:0] = segmented = list(filter(None, [_layout_by_image_sets(name, inside("ImageSets/Segmentation"))]))
    if listed := _layout_by_image_sets(name, inside("ImageSets/Main") or inside("ImageSets")):
        first, *others = [listed, *by_files, *alone, *segmented]
    else:
        unsplit = [] if by_images else [TaskSpec(name, [folder])]
        first, *others = [*by_files, *by_images[:1], *alone, *unsplit]
    if len(first.train) > 1 or len(first.val) > 1:
        listed_paths = ", ".join(path.name for path in first.train + first.val)
        raise UserError(f"{folder} has several splits ({listed_paths}). Name the right ones in a data yaml.")
    first.other_layouts = [layout for layout in others if len(layout.train) < 2 and len(layout.val) < 2]
    near = [*files_in(folder, ".txt", ".json", *TABLE_SUFFIXES), *inside("ImageSets/Main")]
    first.unused_val = next((file for file in near if is_split(file, "val")), None)
    return first


def _is_part_of_a_dataset(entry: Path) -> bool:
    return entry.suffix.lower() in (*YAML_SUFFIXES, ".data") or entry.is_dir()


def _whole_split_files(folder: Path, finder: Finder) -> tuple[list[Path], ...]:
    """The files in a dataset that each label a whole split: COCO files, CSVs of boxes, CVAT files and NDJSON files."""
    paths = {name: finder.find(folder, name) for name in ("annotations", "images", "data")}
    inner = {name: Path(path) for name, path in paths.items() if path and Path(path).is_dir()}
    coco = coco_files(folder)
    if annotations := inner.get("annotations"):
        instances = [file for file in files_in(annotations, ".json") if file.name.lower().startswith("instances_")]
        coco = instances or coco or coco_files(annotations)
    if boxes := next(filter(None, map(box_tables, (folder, *inner.values()))), []):
        # The table of another split belongs with them even if it is faulty, and reading it will say why.
        present = set().union(*(splits_mentioned(file.stem) for file in boxes))
        beside = files_in(boxes[0].parent, *TABLE_SUFFIXES) if present else []
        boxes += [file for file in beside if splits_mentioned(file.stem) - present]
    return coco, boxes, cvat_files(folder), ndjson_files(folder)


def _layout_by_names(name: str, candidates: list[Path]) -> TaskSpec | None:
    """A task made of the candidates that are named as splits, or None. A folder `train` outranks `train_images`."""

    def paths_of(split: str) -> list[Path]:
        paths = [path for path in candidates if is_split(path, split)]
        return [path for path in paths if path.is_dir() and split_named(path.name)] or paths

    task = TaskSpec(name, paths_of("train"), paths_of("val"), test=paths_of("test"))
    if len(task.test) > 1:
        task.test_problem = f"{task.test[0].parent} has several test splits. Name one with `test:` in a data yaml."
    return task if task.train or task.val else None


def _layout_by_image_sets(name: str, files: list[Path]) -> TaskSpec | None:
    """A task made of the image lists in VOC's or KITTI's ImageSets, or None if none is for training.

    Without a validation list that is disjoint from the training list, the test list is used for validation.
    """
    by_length = sorted(files, key=lambda file: len(file.name), reverse=True)
    lists = {split_named(file.stem) or file.stem.lower(): [file] for file in by_length if file.is_file()}
    if not lists.keys() & {"train", "trainval"}:
        return None
    val = lists.get("val") if "train" in lists else None
    test = lists.get("test", [])
    return TaskSpec(name, lists.get("train") or lists["trainval"], val or test, test=test)


def _read_darknet_data(path: Path) -> YamlMap:
    """Read the `key = value` lines of a Darknet .data file as a data yaml's entries. `classes` becomes `nc`."""
    entries = YamlMap(path)
    for number, raw_line in enumerate(read_text(path).split("\n"), start=1):
        key, equals, value = (part.strip() for part in re.sub(r"(^|\s)#.*|^\s*;.*", "", raw_line).partition("="))
        if key and not equals:
            raise UserError(f"{path}:{number}: expected `key = value`, found '{key[:60]}'.")
        key = "nc" if key.lower() == "classes" else key.lower()
        if value and key not in entries:
            entries[key] = value.strip("\"'")
            entries.lines[key] = number
    return entries


def _is_description(file: Path) -> bool:
    """Whether a yaml or .data file describes a dataset."""
    keys = "|".join([r"(train|val)\w*", *(_READING_KEYS if file.stem.lower() in ("data", "dataset") else ())])
    return file.suffix.lower() == ".data" or bool(re.search(rf"(?im)^\W*({keys})\W*:", read_text(file)))


def _is_class_list(file: Path) -> bool:
    return file.suffix.lower() in (".names", ".labels") or file.name.lower() == "classes.txt"


def _is_count(text: object, counts: tuple[int, ...]) -> bool:
    try:
        return parse_number(text) in counts
    except ValueError:
        return False
