"""The [attributes] section: its keys, loss and decoding."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout
from models.heads.attributes.decode import decode_attributes
from models.heads.attributes.field import ATTRIBUTES
from models.heads.attributes.schema import YES_OR_NO, Definition, Schema
from models.heads.branch import BranchKind
from models.heads.distillation import TeacherOutput
from models.heads.targets import BranchMatches, LossTerm
from models.heads.towers import MapPlan
from models.layers.kind import built_in
from models.structures.instances import Instances

# What a section has until a dataset or a teacher says otherwise.
PLACEHOLDER = Definition("attribute", YES_OR_NO)


@built_in(ATTRIBUTES)
class AttributesKind(BranchKind):
    keys = "names values attribute_classes"
    module = "AttributeLayer"
    default_tower = "64x1,dw5,64x1"

    def sizes(self, section: Section, maps: MapPlan | None) -> tuple[int, dict[str, Any]]:
        if maps:
            raise section.error("has no maps. Leave out maps=.", "maps")
        values = len(read_schema(section))
        return values, {"values": values}

    def fit(self, section: Section, metadata: Schema, is_written: bool) -> dict[str, object]:
        """Take the dataset's attributes. Each stays with the classes that had it before."""
        before = {attribute.name: attribute.classes or () for attribute in read_schema(section).attributes}
        return write_schema(
            Definition(name, values, None if ids is None else tuple(sorted({*ids, *before.get(name, ())})))
            for name, values, ids in metadata.attributes
        )

    def renumber(self, section: Section, new_ids: Mapping[int, int]) -> dict[str, object]:
        return write_schema(
            Definition(name, values, ids and tuple(sorted(new_ids[old] for old in ids if old in new_ids)))
            for name, values, ids in read_schema(section).attributes
        )

    def options(self, section: Section, layout: Layout) -> dict[str, Any]:
        return super().options(section, layout) | {ATTRIBUTES: read_schema(section).attributes}

    def loss_terms(self, settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
        from models.heads.attributes.loss import attribute_loss

        term = partial(attribute_loss, schema=Schema.from_json(options[ATTRIBUTES]))
        return {"attribute": LossTerm(term, settings.attribute_gain)}

    def soft_labels(self, teacher: TeacherOutput, matches: BranchMatches, options: Mapping[str, Any]) -> Any:
        from models.heads.attributes.loss import soft_labels

        return soft_labels(teacher.branches[ATTRIBUTES], matches, Schema.from_json(options[ATTRIBUTES]))

    def decode(self, objects: Instances, values: np.ndarray, maps: Any, options: Mapping[str, Any]) -> np.ndarray:
        return decode_attributes(values, objects.classes, _shared(Schema.from_json(options[ATTRIBUTES])))


def read_schema(section: Section) -> Schema:
    """Read `names=colour,helmet` with `values=black|white,false|true` and `attribute_classes=all,0|3`."""
    if "names" not in section.options:
        return Schema((PLACEHOLDER,))
    names, values = section.items("names"), [text.split("|") for text in section.items("values")]
    classes = section.items("attribute_classes") if "attribute_classes" in section.options else ["all"] * len(names)
    if not len(set(names)) == len(names) == len(values) == len(classes) or min(map(len, map(set, values))) < 2:
        raise section.error(
            "needs two or more values for each name, as in names=a,b and values=x|y,false|true.", "values"
        )
    if not all(re.fullmatch(r"all|none|\d{1,6}( *\| *\d{1,6})*", text) for text in classes):
        raise section.error(
            "attribute_classes has all, none or class numbers for each name: all,0|3.", "attribute_classes"
        )
    return Schema.from_json(
        (unquote(name), [unquote(value.strip()) for value in choices], None if ids == "all" else _numbers(ids))
        for name, choices, ids in zip(names, values, classes, strict=True)
    )


def write_schema(attributes: Iterable[Definition]) -> dict[str, object]:
    """Return the cfg keys that `read_schema` reads."""
    names, values, classes = zip(*attributes, strict=True)
    return {
        "names": ",".join(map(_escaped, names)),
        "values": ",".join("|".join(map(_escaped, choices)) for choices in values),
        "attribute_classes": ",".join("all" if ids is None else "|".join(map(str, ids)) or "none" for ids in classes),
    }


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _escaped(text: str) -> str:
    return re.sub(r"[%,#;|\r\n]", lambda match: quote(match[0]), text)


@lru_cache(maxsize=64)
def _shared(schema: Schema) -> Schema:
    """Return the first schema that was equal to this one, so that all frames use what it has cached."""
    return schema
