"""Which attributes a task has, with their values; and one object's attributes."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from models.class_names import class_key, opposites

log = logging.getLogger("multiyolo")

YES_OR_NO = ("false", "true")
_SPELLINGS = {"false": ("0", "0.0", "0,0", "no", "n"), "true": ("1", "1.0", "1,0", "yes", "y")}
# An attribute with more values is a text, a measurement or an id.
MAX_VALUES = 100


class Definition(NamedTuple):
    """One attribute: its name, its values, and the ids of the classes that have it. None means all."""

    name: str
    values: tuple[str, ...]
    classes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Schema:
    """A task's attributes, as the `Metadata` of the field. Its columns are all their values, in turn."""

    attributes: tuple[Definition, ...]
    classes: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    @classmethod
    def from_json(cls, attributes: Iterable[Sequence[Any]], classes: Sequence[int] = ()) -> "Schema":
        listed = (
            Definition(name, tuple(values), None if ids is None else tuple(ids)) for name, values, ids in attributes
        )
        return cls(tuple(listed), tuple(classes))

    @property
    def names(self) -> list[str]:
        return [attribute.name for attribute in self.attributes]

    @cached_property
    def spans(self) -> list[slice]:
        """Each attribute's columns."""
        starts = accumulate((len(attribute.values) for attribute in self.attributes), initial=0)
        return [slice(*ends) for ends in pairwise(starts)]

    @cached_property
    def columns(self) -> list[tuple[str, str]]:
        """Each column's attribute and value."""
        return [(name, value) for name, values, _ in self.attributes for value in values]

    @cached_property
    def mirrored(self) -> list[int]:
        """The column that each becomes in a left-right flip."""
        return opposites([f"{name} = {value}" for name, value in self.columns], initials=True) or [*range(len(self))]

    def column_of(self, name: str, value: str) -> int | None:
        """Return the column of an attribute's value in any spelling, or None if there is none."""
        if (name, value) not in self._lookup:
            self._lookup[name, value] = self._by_key.get((class_key(name), class_key(value)))
        return self._lookup[name, value]

    def order_in(self, other: "Schema") -> list[int] | None:
        order = [other.column_of(*column) for column in self.columns]
        return None if None in order else order  # type: ignore[return-value]

    @cached_property
    def _lookup(self) -> dict[tuple[str, str], int | None]:
        return {column: index for index, column in enumerate(self.columns)}

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], int]:
        return {
            (class_key(name), class_key(spelling)): span.start + position
            for (name, values, _), span in zip(self.attributes, self.spans, strict=True)
            for position, value in enumerate(values)
            for spelling in (value, *(_SPELLINGS[value] if values == YES_OR_NO else ()))
        }


class Value(NamedTuple):
    """An attribute's likeliest value and its probability. That is NaN for a label."""

    label: str
    score: float = math.nan


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class ObjectAttributes(Mapping[str, Value]):
    """One object's attributes, by name: `detection.attributes["colour"].label`.

    Attributes:
        schema: the model's. A label has one of its own, with just the values that it states.
        probabilities: (columns,), with NaN for the attributes that the object's class lacks. None for a label.
        is_flipped: for a label, whether its image has been mirrored.
    """

    schema: Schema
    probabilities: np.ndarray | None = None
    is_flipped: bool = False

    @classmethod
    def label(cls, pairs: Iterable[tuple[str, str]]) -> "ObjectAttributes":
        return cls(Schema(tuple(Definition(name, (value,)) for name, value in pairs)))

    def __getitem__(self, name: str) -> Value:
        return self.best()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.best())

    def __len__(self) -> int:
        return len(self.best())

    def __repr__(self) -> str:
        return repr(self.best())

    def flipped(self) -> "ObjectAttributes":
        return replace(self, is_flipped=not self.is_flipped)

    def best(self) -> dict[str, Value]:
        """Return all of them as a dict."""
        if self.probabilities is None:
            return {name: Value(value) for name, value in self.schema.columns}
        probabilities, best = self.probabilities.tolist(), {}
        for (name, values, _), span in zip(self.schema.attributes, self.schema.spans, strict=True):
            if not math.isnan(score := max(scores := probabilities[span])):
                best[name] = Value(values[scores.index(score)], score)
        return best


def schema_of_labels(task: str, labels: Iterable[tuple[ObjectAttributes, int]]) -> Schema:
    """Return the attributes that can be learnt from objects with their class ids. Names and values are sorted."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    values: dict[str, Counter[str]] = defaultdict(Counter)
    classes: dict[str, set[int]] = defaultdict(set)
    for (columns, label), count in Counter((tuple(row.schema.columns), label) for row, label in labels).items():
        for name, value in columns:
            spellings[key := class_key(name)][name] += count
            values[key][value] += count
            classes[key].add(label)

    attributes = []
    for key in sorted(spellings):
        name, distinct = spellings[key].most_common(1)[0][0], _distinct(values[key])
        if len(distinct) > MAX_VALUES or all(re.fullmatch(r"[-+]?\d*[.,]\d+", value) for value in distinct):
            log.info("Task %s: the attribute '%s' is not learnt, since it is a text or a measurement.", task, name)
        elif len(distinct) > 1:
            attributes.append(Definition(name, distinct, tuple(sorted(classes[key]))))
    return Schema(tuple(attributes))


def _distinct(counts: Counter[str]) -> tuple[str, ...]:
    """Return an attribute's values, each in its commonest spelling. Any form of yes and no becomes true and false."""
    by_key = {class_key(value): value for value, _ in reversed(counts.most_common())}
    truths = {spelling: value for value, others in _SPELLINGS.items() for spelling in (value, *others)}
    if by_key.keys() <= truths.keys():
        return tuple(sorted({truths[key] for key in by_key}))
    return tuple(by_key[key] for key in sorted(by_key))
