"""The `attributes` field of `Instances`: how they are read, flipped, collated, scored, steadied and written."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from models.class_names import class_key
from models.errors import UserError
from models.heads.attributes.schema import YES_OR_NO, Definition, ObjectAttributes, Schema, Value, schema_of_labels
from models.structures.fields import Choices, Field, built_in_field
from models.structures.instances import Instances

log = logging.getLogger("multiyolo")

ATTRIBUTES = "attributes"
# What tools and spreadsheets write where there is no value, as `class_key` gives it.
_MISSING = ("", "-", "?", "unspecified", "undefined", "n/a", "nan", "null")


@built_in_field(ATTRIBUTES)
class Attributes(Field):
    """An (n,) object array. A row is None, or an `ObjectAttributes`, which may lack any attribute."""

    flag = "object-attributes"
    metric = "attribute"
    blank = None
    relative_to_box = self_describing = True
    yaml_keys = (ATTRIBUTES,)
    stored_types = ("ObjectAttributes", "Schema", "Definition")
    source_hint = (
        "They come from CVAT's XML and COCO json, VOC's `pose` and `truncated`, LabelMe's flags, or a CSV's further "
        "columns. One that has the same value everywhere is not learnt."
    )

    # ---- Reading ----

    def describe(self, task: str, stated: Sequence[Any], yamls: Sequence[Any]) -> Schema | None:
        """Return the attributes that a yaml picks, as yet without values."""
        for entries in (entries for entries in yamls if ATTRIBUTES in entries):
            names = [entries[ATTRIBUTES]] if isinstance(entries[ATTRIBUTES], str) else entries[ATTRIBUTES]
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise entries.error(ATTRIBUTES, "`attributes` lists those to learn by name, as in [colour, helmet].")
            return Schema(tuple(Definition(name, ()) for name in names))
        return None

    def describe_labels(
        self, task: str, values: np.ndarray, classes: np.ndarray, metadata: Schema | None
    ) -> Schema | None:
        schema = schema_of_labels(task, zip(values, classes.tolist(), strict=True))
        for name in () if metadata is None else metadata.names:
            if class_key(name) not in map(class_key, schema.names):
                raise UserError(f"Task '{task}' lists the attribute '{name}', which no training labels vary in.")
        if schema:
            listed = (
                f"{name} ({', '.join(values[:6])}{', ...' * (len(values) > 6)})"
                for name, values, _ in schema.attributes
            )
            log.info("Task %s has the attributes %s.", task, ", ".join(listed))
        return schema or None

    def from_options(self, options: Mapping[str, Any]) -> Schema:
        return Schema.from_json(options[ATTRIBUTES], options["classes"])

    def read(
        self, written: Mapping[str, Any], frame: tuple[float, float], orientation: int, metadata: Schema | None
    ) -> ObjectAttributes | None:
        """Read a map from names to values, each a text, a number or a bool."""
        if not isinstance(written, Mapping):
            raise ValueError("they must map names to values")
        return _label(tuple((str(name).strip(), _text(value)) for name, value in written.items()), metadata)

    def stack(self, rows: Sequence[Any]) -> np.ndarray:
        return np.fromiter(rows, object, len(rows))

    def present(self, values: np.ndarray) -> np.ndarray:
        return np.array([row is not None for row in values], bool)

    def to_bytes(self, values: np.ndarray) -> bytes:
        return repr([row.schema.columns for row in values if row is not None]).encode()

    # ---- Warping and collating ----

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        if matrix[0, 0] * matrix[1, 1] >= matrix[0, 1] * matrix[1, 0]:
            return values
        return self.stack([None if row is None else row.flipped() for row in values])

    def collate(self, values: np.ndarray, metadata: Schema | None) -> np.ndarray:
        """Return (n, columns) float32: 1 for each labelled value. A flip has swapped left and right."""
        if metadata is None:
            return values
        labels = np.zeros((len(values), len(metadata)), np.float32)
        for label, row in zip(labels, values, strict=True):
            for name, value in row.schema.columns:
                if (column := metadata.column_of(name, value)) is not None:
                    label[metadata.mirrored[column] if row.is_flipped else column] = 1
        return labels

    def from_collated(self, collated: np.ndarray, metadata: Schema | None) -> ObjectAttributes | None:
        return ObjectAttributes.label(metadata.columns[at] for at in np.flatnonzero(collated)) if metadata else None

    def from_torchvision(self, given: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Take the rows that `collate` would give."""
        if given.ndim != 2 or len(given) != len(boxes):
            raise ValueError(f"({len(boxes)}, values of all attributes)")
        return given.astype(np.float32)

    # ---- Scoring and tracking ----

    def choices(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Choices]:
        """Score each attribute that both sides have. A labelled value that the model lacks is never right."""
        names: dict[str, list[str]] = {}
        rows: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for position, (label, prediction) in enumerate(zip(labels, predictions, strict=True)):
            if label is None or prediction is None:
                continue
            schema, stated = prediction.schema, {class_key(name): value for name, (value, _) in label.best().items()}
            for name, (chosen, _) in prediction.best().items():
                if (value := stated.get(class_key(name))) is not None:
                    values = names.setdefault(name, list(schema.attributes[schema.names.index(name)].values))
                    value = value if (column := schema.column_of(name, value)) is None else schema.columns[column][1]
                    values += [each for each in dict.fromkeys([value, chosen]) if each not in values]
                    rows[name].append((position, values.index(value), values.index(chosen)))
        return {name: Choices(values, *np.transpose(rows[name])) for name, values in sorted(names.items())}

    def blend(self, earlier: ObjectAttributes, row: ObjectAttributes, share: float) -> ObjectAttributes:
        before, now = np.asarray(earlier.probabilities), np.asarray(row.probabilities)
        return replace(row, probabilities=np.where(np.isnan(before), now, before + share * (now - before)))

    # ---- Drawing and writing ----

    def to_label(self, values: np.ndarray) -> np.ndarray:
        best = (row and [(name, value.label) for name, value in row.best().items()] for row in values)
        return self.stack([ObjectAttributes.label(pairs) if pairs else None for pairs in best])

    def caption(self, value: ObjectAttributes) -> str:
        """Give each value. Of yes and no, give the attribute's name if it is true."""
        words = (_word(name, label) for name, (label, _) in value.best().items())
        return ", ".join(filter(None, words))

    def cell_names(self, metadata: Schema) -> list[str]:
        return [column for name in metadata.names for column in (name, f"{name}_score")]

    def to_cells(self, value: ObjectAttributes) -> dict[str, object]:
        best = value.best().items()
        return {name: label for name, (label, _) in best} | {f"{name}_score": round(x, 5) for name, (_, x) in best}

    def to_json(self, value: ObjectAttributes) -> dict[str, Any]:
        return {
            name: {"label": label} | ({} if math.isnan(score) else {"score": round(score, 5)})
            for name, (label, score) in value.best().items()
        }

    def to_coco(self, row: ObjectAttributes | None, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        """Return `attributes` as CVAT writes them."""
        truths = dict(zip(YES_OR_NO, (False, True), strict=True))
        return {ATTRIBUTES: {name: truths.get(text, text) for name, (text, _) in row.best().items()}} if row else {}

    def to_supervision(self, objects: Instances, size: tuple[int, int]) -> dict[str, Any]:
        """Return an array of labels for each attribute, with empty texts for the objects that lack it."""
        rows: list[dict[str, Value]] = [row.best() if row else {} for row in objects.attributes]
        names = dict.fromkeys(name for row in rows for name in row)
        return {"data": {name: np.array([row[name].label if name in row else "" for row in rows]) for name in names}}


def _text(value: object) -> str:
    """Return a json value, a cell or an XML text as a label. It is empty if there is none."""
    if isinstance(value, bool):
        return YES_OR_NO[value]
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _word(name: str, label: str) -> str:
    if label.lower() in (*YES_OR_NO, "yes", "no"):
        return name if label.lower() in ("true", "yes") else ""
    return f"{name} {label}" if label[0].isdigit() else label


@lru_cache(maxsize=4096)
def _label(pairs: tuple[tuple[str, str], ...], picked: Schema | None) -> ObjectAttributes | None:
    """Return the label of these names and texts. Objects with equal ones share it."""
    wanted = picked is not None and set(map(class_key, picked.names))
    kept = [
        (name, text)
        for name, text in pairs
        if name and class_key(text) not in _MISSING and (not wanted or class_key(name) in wanted)
    ]
    return ObjectAttributes.label(kept) if kept else None
