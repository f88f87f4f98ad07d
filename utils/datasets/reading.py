"""Reading one task's label files and sorting their records into splits, before any image is opened."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from models.class_names import class_keys
from models.errors import UserError
from models.heads.targets import Labels
from models.structures.fields import FIELDS
from utils.datasets.discovery.class_lists import without_gaps
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.split import Split
from utils.datasets.discovery.stated_keys import refuse_unused_keys
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.formats.readers import FORMATS, read_source, unknown_format
from utils.datasets.records import ANY_CLASS, Listing, RawBox, Record
from utils.datasets.report import Report
from utils.labels.label_type import LABEL_TYPES, Task

SCORED_SPLITS = ("val", "test", "train")


@dataclass
class Reading:
    """One task's records.

    Attributes:
        val: the split that is scored. None if images are to be held out of `train`.
        listings: what the readers returned.
        names: the classes in the label files, which a label type may have replaced in `task`.
    """

    spec: TaskSpec
    task: Task
    train: list[Record]
    val: list[Record] | None
    listings: list[Listing]
    names: list[str]


def read_task(
    spec: TaskSpec,
    scored: str | None,
    head: tuple[str, int] | None,
    known: Collection[Sequence[str]],
    finder: Finder,
    report: Report,
) -> Reading:
    """Read a task's training and validation splits, or only the split that `scored` names.

    Args:
        head: the label type and number of classes of the head that it is for, if that is known.
        known: a model's lists of classes. Spellings that one of them keeps apart are not joined.
    """
    if not spec.train and scored in (None, "train"):
        raise UserError(f"Task '{spec.name}' has no training split, only {spec.first_split}.")
    if not spec.train and not spec.val and scored == "val":
        raise UserError(f"Task '{spec.name}' has only a test split. Score it with --split test.")
    val_paths = getattr(spec, scored or "val")
    train_paths = spec.train if scored is None or not val_paths else []
    if scored == "test" and spec.test_problem:
        raise UserError(spec.test_problem)
    train = [_read_split(path, "train", spec, finder, report) for path in train_paths]
    val = [_read_split(path, scored or "val", spec, finder, report) for path in val_paths]
    listings = train + val
    if not any(listing.format or any(record.origin for record in listing.records) for listing in listings):
        raise unknown_format(Split((train_paths + val_paths)[0], spec, finder, report))
    own_type = next((listing.label_type for listing in listings if listing.label_type), "")
    if own_type:  # A split without any labels is no mixture.
        train, val = ([listing for listing in part if listing.format] for part in (train, val))
        listings = train + val
    if len({(listing.classifies, listing.label_type) for listing in listings}) > 1:
        other = LABEL_TYPES.pick(own_type).title if own_type else "whole-image labels"
        raise UserError(f"Task '{spec.name}' mixes boxes and {other}. Make them two tasks.")

    formats = tuple(dict.fromkeys(listing.format for listing in listings if listing.format))
    if formats and FORMATS.keys() >= set(formats):  # A plugin's reader may use any key.
        # A split that is scored alone may lack a field that the others have.
        fields: Collection[str] = FIELDS if scored else {name for listing in listings for name in listing.metadata}
        fields = {*fields, *(name for name, kind in FIELDS.items() if not kind.needs_metadata)}
        refuse_unused_keys(spec, formats, fields)
    has_boxes = not listings[0].classifies
    wanted = head and LABEL_TYPES.pick(head[0])
    if not head or not wanted or own_type or wanted.has_reader or wanted.reads_boxes != has_boxes:
        head = (own_type or (Labels.BOXES if has_boxes else Labels.CLASS), 0)
    labels, classes = head
    names = (None if own_type else spec.names or spec.listed_names) or _class_names(listings, known)
    task = Task(spec.name, list(names), str(labels), spec.weight, formats=formats)
    texts = [record.attribute for listing in listings for record in listing.records if record.attribute is not None]
    if not task.label_type.has_classes:
        task.names = list(map(str, range(classes)))
    task.label_type.prepare(task, texts)
    is_guessed = formats == ("folders",) and not (scored or spec.format or spec.names)
    if is_guessed and labels == Labels.CLASS and len(task.names) == 1:
        problem = f"all images lie in one folder, '{task.names[0]}', and one class makes no classifier"
        raise unknown_format(Split(train_paths[0], spec, finder, report), problem)
    for name, count in Counter(task.names).items():
        if count > 1:
            report.note("class name listed twice; its ids count as the first", name)
    for listing in val or train:
        task.category_ids |= listing.category_ids
    splits = _splits(spec, scored, _named_records(train, report), _named_records(val, report))
    return Reading(spec, task, *splits, listings, names)


def _read_split(path: Path, split: str, spec: TaskSpec, finder: Finder, report: Report) -> Listing:
    """Read one path of a split. A file that is named for several splits, and marks its subsets, gives each its own."""
    listing = read_source(path, spec, finder, report)
    is_shared = sum(path in paths for paths in (spec.train, spec.val, spec.test)) > 1
    if is_shared and any(record.subset == split for record in listing.records):
        listing.records = [record for record in listing.records if (record.subset or "train") == split]
    return listing


def _splits(
    spec: TaskSpec, scored: str | None, train: list[Record], val: list[Record]
) -> tuple[list[Record], list[Record] | None]:
    """Return a `Reading`'s `train` and `val`. A dataset of one path may mark subsets, or else is scored whole."""
    if (spec.val and scored != "test") or (spec.test and scored == "test"):
        return train, val
    whole = train or val
    subsets = {name: list[Record]() for name in SCORED_SPLITS}
    for record in whole:
        subsets[record.subset or "train"].append(record)
    if scored == "test" and not subsets["test"]:
        raise UserError(f"Task '{spec.name}' has no test split. Name one with `test:` in a data yaml.")
    if scored:
        return [], subsets[scored] or subsets["train"] or whole
    return (subsets["train"], subsets["val"] or None) if subsets["train"] else (whole, None)


def _named_records(listings: Sequence[Listing], report: Report) -> list[Record]:
    """Return the listings' records, with class ids replaced by names. An id without a name is an error."""
    for listing in listings:
        for record in listing.records if listing.names and listing.format != "coco" else ():
            record.boxes = list(_named_boxes(record, listing.names or (), report))
    return [record for listing in listings for record in listing.records]


def _named_boxes(record: Record, id_names: Sequence[str], report: Report) -> Iterator[RawBox]:
    for box in record.boxes:
        if not _is_id(box.label):
            yield box
        elif box.label < len(id_names) and id_names[box.label]:
            yield box._replace(label=id_names[box.label])
        else:
            report.errors.append(
                f"{box.where or record.origin}: class id {box.label} has no name. Add it to the names."
            )


def _is_id(label: str | int) -> TypeGuard[int]:
    return isinstance(label, int) and label != ANY_CLASS


def _class_names(listings: Sequence[Listing], known: Collection[Sequence[str]]) -> list[str]:
    """Return the declared classes in order, then those that only the labels name, each in its commonest spelling."""
    names = without_gaps(next((listing.names for listing in listings if listing.names), None)) or []
    names += dict.fromkeys(name for listing in listings for name in listing.names or () if name and name not in names)
    records = [record for listing in listings if not listing.names for record in listing.records]
    labels = Counter(box.label for record in records for box in record.boxes)
    labels.update(record.attribute for record in records if record.attribute is not None)
    class_key = class_keys(names, *known)
    spellings = {class_key(label): label for label, _ in reversed(labels.most_common()) if isinstance(label, str)}
    declared = set(map(class_key, names))
    numbered = [str(number) for number in range(max(filter(_is_id, labels), default=-1) + 1)]
    return names + numbered + [spellings[key] for key in sorted(spellings) if key not in declared]
