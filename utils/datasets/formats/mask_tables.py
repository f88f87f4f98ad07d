"""What a semantic dataset says about its classes: their names, and the value or colour that stands for each."""

import csv
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from models.class_names import class_key
from models.errors import UserError
from models.files import read_text
from utils.datasets.discovery.naming import is_structural
from utils.datasets.discovery.split import Split
from utils.plain_yaml import YamlMap

# Roboflow's, CVAT's, LabelMe's and those that Kaggle's datasets have.
TABLE_FILES = (
    "_classes.csv",
    "class_dict.csv",
    "class_dict_seg.csv",
    "label_class_dict.csv",
    "labels_class_dict.csv",
    "classes.csv",
    "labelmap.txt",
    "label_colors.txt",
    "label_colours.txt",
    "label_color.txt",
    "class_names.txt",
)
_VOID = ("void", "ignore", "ignorelabel")
_VOC = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor"""
# The 19 classes that Cityscapes scores, by their ids in its `labelIds` files.
_CITYSCAPES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_CITYSCAPES_IDS = 34


class ClassTable(NamedTuple):
    """A dataset's classes, which may be none. In the two maps, an empty name means that those pixels are ignored.

    Attributes:
        by_number: the class of each palette index or grey level.
        by_colour: the class of each colour, as 0xRRGGBB.
        is_explicit: whether the dataset states those numbers. Otherwise they only count the names from 0.
        source: what messages call the table.
    """

    names: list[str]
    by_number: dict[int, str]
    by_colour: Mapping[int, str] = MappingProxyType({})
    is_explicit: bool = False
    source: str = "the dataset's names"


def find_class_table(split: Split, image: str, mask: str, highest: int) -> ClassTable:
    """Return the classes of a task that has this image and mask, and whose masks hold indices up to `highest`.

    A yaml's `label_mapping` comes first, then a table's file, the yaml's names, and those of Cityscapes and VOC.
    """
    names = split.task.id_names or []
    for entries in split.task.descriptions:
        if "label_mapping" in entries:
            return _mapped(entries, names)
    for folder in _folders_above(image, mask):
        if path := next(filter(None, (split.finder.find(folder, name) for name in TABLE_FILES)), None):
            return read_class_table(Path(path))
    if re.search(r"_gt(Fine|Coarse)_labelIds\.", mask) and len(names) < _CITYSCAPES_IDS:
        ignored = dict.fromkeys(range(_CITYSCAPES_IDS), "")
        return ClassTable(list(_CITYSCAPES.values()), ignored | _CITYSCAPES, is_explicit=True, source="Cityscapes' ids")
    if not names and re.search(r"_gt(Fine|Coarse)_labelTrainIds\.", mask):
        names = list(_CITYSCAPES.values())
    elif not names and re.search(r"VOC20\d\d.SegmentationClass", mask) and highest == len(_VOC.split()) - 1:
        names = _VOC.split()
    return _numbered(names)


def read_class_table(path: Path) -> ClassTable:
    """Read a file with a row for each class: its name, and perhaps its value, its colour or both, in any order."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), start=1)]
    rows = [
        (number, *_split_row(line)) for number, line in lines if line.strip(",; ") and not re.match(r"#\W|#$", line)
    ]
    if not any(numbers for _, _, numbers in rows):
        return _numbered([name for _, name, _ in rows])._replace(source=str(path))
    while not rows[0][2]:  # A title or a header.
        del rows[0]
    by_number, by_colour = {}, {}
    for position, (line, name, numbers) in enumerate(rows):
        if not name and len(numbers) in (2, 4):  # The class is named by a number.
            name = str(numbers.pop(1 if len(numbers) == 2 else 0))
        if not name or len(numbers) not in (1, 3, 4) or (len(numbers) > 1 and max(numbers[-3:]) > 255):
            raise UserError(f"{path}:{line}: a row has a class's name with its value, or its red, green and blue.")
        by_number[position if len(numbers) == 3 else numbers[0]] = _unless_void(name)
        if len(numbers) > 1:
            by_colour[numbers[-3] << 16 | numbers[-2] << 8 | numbers[-1]] = _unless_void(name)
    names = list(dict.fromkeys(filter(None, by_number.values())))
    return ClassTable(names, by_number, by_colour, len(rows[0][2]) != 3, str(path))


def _split_row(line: str) -> tuple[str, list[int]]:
    """Return a row's name and its numbers. A colour such as #804080 gives three."""
    line = re.sub(r"#([0-9a-fA-F]{6})\b", lambda match: ",".join(map(str, bytes.fromhex(match[1]))), line)
    if spaced := re.fullmatch(r"(\d+)\s+(\d+)\s+(\d+)\s+(.+)", line):
        return spaced[4], list(map(int, spaced.groups()[:3]))
    cells = [cell.strip(" ()[]'\"") for cell in next(csv.reader([re.sub(r"[;:\t]", ",", line)], skipinitialspace=True))]
    cells = [
        part for cell in cells for part in (re.split(r"[,\s]+", cell) if re.fullmatch(r"[\d,\s]+", cell) else [cell])
    ]
    name = next((cell for cell in cells if cell and not cell.isdecimal()), "")
    return name, [int(cell) for cell in cells if cell.isdecimal()]


def _numbered(names: list[str]) -> ClassTable:
    by_number = {number: _unless_void(name) for number, name in enumerate(names) if name}
    return ClassTable(list(dict.fromkeys(filter(None, by_number.values()))), by_number)


def _mapped(entries: YamlMap, names: list[str]) -> ClassTable:
    """Apply Ultralytics' `label_mapping`, from a value in the masks to a class id or to `ignore_label`."""
    table, mapping = _numbered(names), entries["label_mapping"]
    if not isinstance(mapping, YamlMap) or not names:
        raise entries.error("label_mapping", "`label_mapping` needs `names`, and maps values to ids, as in {7: 0}.")
    by_number = dict(table.by_number)
    for value, target in mapping.items():
        is_ignored = class_key(str(target)) in _VOID or (target == "255" and len(names) <= 255)
        is_class = str(target).isdecimal() and int(target) in table.by_number
        if not re.fullmatch(r"-?\d{1,6}", value) or not (is_ignored or is_class):
            raise mapping.error(
                value, f"`label_mapping` maps a value to a class's id or ignore_label, not to {target}."
            )
        by_number[int(value)] = "" if is_ignored else table.by_number[int(target)]
    return table._replace(by_number=by_number, is_explicit=True, source=f"the names in {entries.path}")


def _unless_void(name: str) -> str:
    return "" if class_key(name) in _VOID else name


def _folders_above(image: str, mask: str) -> Iterator[str]:
    """Yield the mask's folder and those above it, up to the dataset's own."""
    root = Path(os.path.commonpath([os.path.abspath(image), os.path.abspath(mask)]))
    while is_structural(root.name):
        root = root.parent
    return (str(folder) for folder in Path(os.path.abspath(mask)).parents if folder.is_relative_to(root))
