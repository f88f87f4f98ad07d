"""A CSV with a row for each box, whose header says what each column is."""

import re
from pathlib import Path
from typing import NamedTuple

from models.class_names import class_key
from models.errors import UserError, did_you_mean
from models.files import read_start
from models.parsing import parse_number
from models.structures.shapes import Corners, around_points
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.naming import split_named
from utils.datasets.discovery.split import Split
from utils.datasets.discovery.tables import TABLE_SUFFIXES, Table, read_table
from utils.datasets.formats.object_attributes import is_yes, learnable
from utils.datasets.records import Listing, RawBox, Record
from utils.folders import files_in

# For each role that a column can have, the pattern of its heading as `_normalised` gives it.
_HEADINGS = {
    "x1": "xmin|minx|x1|left|xleft|xtl|bboxx",
    "y1": "ymin|miny|y1|top|ytop|ytl|bboxy",
    "x2": "xmax|maxx|x2|right|xright|xbr",
    "y2": "ymax|maxy|y2|bottom|ybottom|ybr",
    "cx": "cx|xc|xcent(er|re)|cent(er|re)x",
    "cy": "cy|yc|ycent(er|re)|cent(er|re)y",
    "box width": "b?boxw(idth)?",
    "box height": "b?boxh(eight)?",
    "image width": "im(age|g)w(idth)?",
    "image height": "im(age|g)h(eight)?",
    "width": "w(idth)?",
    "height": "h(eight)?",
    "class name": "(class|label|category)name",
    "class": "class(es)?|labels?|category",
    "class id": "(class|label|category)id|name|object|type",
    "subset": "split|subset|set",
    "is valid": "isval(id)?",
    "ignore": "difficult|iscrowd|isgroupof|ignore",
}
# Headings of box coordinates that do not say which encoding they are in.
_VAGUE = re.compile(r"(b|bounding)box(es)?(string)?|regionshapeattributes|predictionstring|[xy][0-4]?|(min|max)[xy]")
_HEADER_LINES = 20


class BoxLayout(NamedTuple):
    """Which columns of a table hold a box.

    Attributes:
        encoding: what the four values are: two "corners", the top left "corner" and a size, or the "centre" and a size.
        box: the indices of those four columns.
        frame: the indices of the image's width and height, or empty.
    """

    encoding: str
    box: list[int]
    frame: list[int]


def is_box_table(file: Path) -> bool:
    """Whether a file is a CSV with a header of box coordinates among its first rows."""
    return any(map(_box_layout, _first_rows(file)))


def box_tables(folder: Path) -> list[Path]:
    """The CSVs of boxes in a folder."""
    return list(filter(is_box_table, files_in(folder, *TABLE_SUFFIXES)))


def may_hold_boxes(header: list[str]) -> bool:
    """Whether the columns hold positions in the image, even if they cannot be read as boxes."""
    roles = _roles(header)
    vague = [key for key in map(_normalised, header) if _VAGUE.fullmatch(key)]
    positions = len(roles.keys() & {"x1", "y1", "x2", "y2", "cx", "cy"}) + len({*vague} - {"x1", "y1", "x2", "y2"})
    has_size = bool(roles.keys() & {"width", "height", "box width", "box height"})
    return any(len(key) > 3 for key in vague) or positions >= (2 if has_size else 3)


def names_another_column(split: Split, header: list[str]) -> bool:
    """Whether the task asks for a whole-image label that a table of boxes has in addition to its class column."""
    roles = _roles(header)
    wanted = class_key(split.task.column or split.task.name)
    is_named = any(class_key(name) == wanted and index not in roles.values() for index, name in enumerate(header))
    return is_named and _class_column(roles) is not None


def claim(split: Split) -> str | None:
    """The split's first CSV of boxes, or None. One in which the task names a whole-image label does not count."""
    files = split.whole_files(box_tables, is_box_table)
    if files == [split.path] and any(names_another_column(split, row) for row in _first_rows(split.path)):
        return None
    return next(map(str, files), None)


def read(split: Split) -> Listing:
    """Read the split's CSV. Coordinates are pixels, or fractions of the image if all are below 2.

    Any further columns are the objects' attributes.
    """
    path = split.one_file(split.whole_files(box_tables, is_box_table) or _tables_in(split.path), "CSV")
    table = read_table(path, is_header=lambda row: bool(_box_layout(row)))
    if (layout := _box_layout(table.header)) is None:
        raise unclear_columns(path, table.header)
    roles = _roles(table.header)
    label_column = _label_column(split, path, table)
    taken = {*roles.values(), table.image_column, label_column}
    further = [(index, name) for index, name in enumerate(table.header) if name and index not in taken]
    further = [(index, name) for index, name in further if learnable({name: ""}) and not _is_index(name)]
    records: dict[str, Record] = {}
    sizes_are_boxes = True  # Some tables give each box's width and height beside its corners.
    for line, row in table.rows:
        if not (name := row[table.image_column]):
            split.report.note("row without an image skipped", f"{path}:{line}")
            continue
        record = records.setdefault(name, Record(name, frame=(0, 0), origin=f"{path}:{line}", states_size=False))
        record.subset = split_named(row[roles["subset"]]) if "subset" in roles else None
        if "is valid" in roles:
            record.subset = "val" if is_yes(row[roles["is valid"]]) else "train"
        if not any(row[index] for index in layout.box):
            split.report.note("row without a box, taken as background", f"{path}:{line}")
            continue
        with split.report.gathering():
            if not (label := "object" if label_column is None else row[label_column]):
                raise UserError(f"{path}:{line}: the box has no class.")
            ignore = "ignore" in roles and is_yes(row[roles["ignore"]])
            corners = _corners(layout.encoding, _numbers(table, row, layout.box, f"{path}:{line}"))
            attributes = {heading: row[index] for index, heading in further if row[index]}
            record.boxes.append(RawBox(label, corners, ignore).with_fields(attributes=attributes))
            if layout.frame and all(row[index] for index in layout.frame):
                width, height = _numbers(table, row, layout.frame, f"{path}:{line}")
                record.frame = width, height
                sizes_are_boxes &= abs(corners[2] - corners[0] - width) + abs(corners[3] - corners[1] - height) <= 2

    largest = max((max(box.corners) for record in records.values() for box in record.boxes), default=0)
    are_fractions = 0 < largest < 2
    if are_fractions:
        split.report.note("table whose boxes are read as fractions of the image", str(path))
    images = locate_images(list(records), image_folders(path), split.finder)
    for record, image in zip(records.values(), images, strict=True):
        record.image = image
        if are_fractions:
            record.frame = None
        elif sizes_are_boxes:
            record.frame = (0, 0)
    return Listing(list(records.values()))


def unclear_columns(path: Path, header: list[str]) -> UserError:
    """The error for a table whose header does not say how its boxes are encoded."""
    return UserError(
        f"{path}: the columns ({', '.join(header[:12])}) do not say where a box lies. "
        "Name them xmin, ymin, xmax, ymax; or left, top, width, height; or x_center, y_center, width, height. "
        "If they label the whole image, state `format: attributes` in a data yaml."
    )


def _is_index(heading: str) -> bool:
    """Whether a column numbers the rows or the images, as pandas' `Unnamed: 0` and an `image_id` do."""
    return bool(
        re.fullmatch(r"unnamed\d*|index|(image|img|file)(id|name|path)?|corner\d[xy]|.+score", _normalised(heading))
    )


def _tables_in(path: Path) -> list[Path]:
    return files_in(path, *TABLE_SUFFIXES) if path.is_dir() else []


def _first_rows(file: Path) -> list[list[str]]:
    """The cells of a CSV's first rows, split roughly, to find a header in. Empty for any other file."""
    lines = read_start(file).split("\n") if file.suffix.lower() in TABLE_SUFFIXES else []
    return [re.split(r"[,;\t|]", line.replace('"', "")) for line in list(filter(str.strip, lines))[:_HEADER_LINES]]


def _normalised(heading: str) -> str:
    """A heading in lower case, without its punctuation or a unit in brackets."""
    return re.sub(r"[(\[].*|[\W_]", "", heading.lower())


def _roles(header: list[str]) -> dict[str, int]:
    """The index of the first column of each role in `_HEADINGS` that the header has."""
    keys = list(map(_normalised, header))
    keys = [re.sub(r"^(b?box|bndbox|roi|rect)(?=[xy](min|max|[12])|left|top|right|bottom)", "", key) for key in keys]
    roles: dict[str, int] = {}
    for index, key in enumerate(keys):
        for role, pattern in _HEADINGS.items():
            if re.fullmatch(pattern, key):
                roles.setdefault(role, index)
    return roles


def _box_layout(header: list[str]) -> BoxLayout | None:
    """The columns of a box, or None. A bare `width` is the image's beside two corners, and the box's beside one."""
    roles = _roles(header)
    if any(_normalised(name) in ("x3", "x0") for name in header):
        return None
    for encoding, *names in (
        ("corners", "x1", "y1", "x2", "y2"),
        ("corner", "x1", "y1", "box width", "box height"),
        ("centre", "cx", "cy", "box width", "box height"),
        ("corner", "x1", "y1", "width", "height"),
        ("centre", "cx", "cy", "width", "height"),
    ):
        if roles.keys() >= set(names):
            frames = [("image width", "image height")]
            if "width" not in names:
                frames.append(("width", "height"))
            frame = next((pair for pair in frames if roles.keys() >= set(pair)), ())
            return BoxLayout(encoding, [roles[name] for name in names], [roles[name] for name in frame])
    return None


def _class_column(roles: dict[str, int]) -> int | None:
    return next((roles[role] for role in ("class name", "class", "class id") if role in roles), None)


def _label_column(split: Split, path: Path, table: Table) -> int | None:
    """The index of the column with the classes. None for a table of nothing but boxes, which are all of one class."""
    roles = {role: index for role, index in _roles(table.header).items() if index != table.image_column}
    by_key = {class_key(name): index for index, name in enumerate(table.header)}
    if column := split.task.column:
        if class_key(column) not in by_key:
            raise UserError(f"{path} has no column '{column}'.{did_you_mean(column, table.header)}")
        return by_key[class_key(column)]
    if (class_column := _class_column(roles)) is not None:
        return class_column
    others = [name for at, name in enumerate(table.header) if name and at not in (*roles.values(), table.image_column)]
    if class_key(split.task.name) in map(class_key, others):
        return by_key[class_key(split.task.name)]
    if others:
        raise UserError(
            f"{path}: no column is named `class` or `label`. Its others are {', '.join(others)}. "
            "Rename the one with the classes, or name it with `column:` in a data yaml."
        )
    split.report.note("table without a class column, whose boxes are all of the class 'object'", str(path))
    return None


def _numbers(table: Table, row: list[str], columns: list[int], where: str) -> list[float]:
    """Parse the cells of a row that are in these columns."""
    values = []
    for index in columns:
        heading, cell = table.header[index], row[index]
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise UserError(f"{where}: {heading} {cell} may be a fraction or thousands. Write it without the comma.")
        try:
            values.append(parse_number(cell))
        except ValueError:
            raise UserError(f"{where}: {heading} must be a number, not '{cell[:40]}'.") from None
    return values


def _corners(encoding: str, values: list[float]) -> Corners:
    """The corners of a box from its four values, in one of `BoxLayout`'s encodings."""
    if encoding == "corners":
        return around_points(values)
    x, y, width, height = values
    if encoding == "centre":
        x, y = x - width / 2, y - height / 2
    return around_points([x, y, x + width, y + height])
