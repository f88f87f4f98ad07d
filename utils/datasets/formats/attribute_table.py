"""Whole-image labels: a CSV with a column for each task."""

from models.class_names import class_key
from models.errors import UserError, did_you_mean
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.split import Split
from utils.datasets.discovery.tables import TABLE_SUFFIXES, read_table
from utils.datasets.formats import box_table
from utils.datasets.records import Listing, Record
from utils.folders import files_in

_GENERIC_COLUMNS = ("label", "class", "category")


def claim(split: Split) -> str | None:
    """The split's path if it is a CSV without boxes, or None. Columns that may hold boxes are an error."""
    if not split.path.is_file() or split.path.suffix.lower() not in TABLE_SUFFIXES or box_table.claim(split):
        return None
    header = read_table(split.path).header
    if box_table.may_hold_boxes(header) and not box_table.names_another_column(split, header):
        raise box_table.unclear_columns(split.path, header)
    return str(split.path)


def read(split: Split) -> Listing:
    """Read the column that the task states, or else the one named like the task, or else one such as "label"."""
    path = split.one_file(files_in(split.path, *TABLE_SUFFIXES) if split.path.is_dir() else [], "CSV")
    column = split.task.column or split.task.name
    table = read_table(path)
    named = [name for name in table.columns if name == column]
    named = named or [name for name in table.columns if class_key(name) == class_key(column)]
    matches = named or [
        name for name in table.columns if name.lower() in _GENERIC_COLUMNS and split.task.column is None
    ]
    if len(matches) != 1:
        raise UserError(
            f"{path}: {len(matches) or 'no'} columns are named '{column}'. It has: {', '.join(table.columns)}. "
            f"Name the task like a column, or set `column:`.{did_you_mean(column, table.columns)}"
        )
    for name in () if named else table.columns:
        if name not in matches:
            split.report.note("column not used", name)
    index = table.header.index(matches[0])
    records = []
    for line, row in table.rows:
        if row[index] and not row[table.image_column]:
            split.report.note("row without an image skipped", f"{path}:{line}")
        elif row[index]:
            records.append(Record(row[table.image_column], attribute=row[index], origin=f"{path}:{line}"))
    images = locate_images([record.image for record in records], image_folders(path), split.finder)
    for record, image in zip(records, images, strict=True):
        record.image = image
    return Listing(records, classifies=True)
