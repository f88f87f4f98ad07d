"""Parsing COCO json. Polygons are most of such a file, and ten times as large as lists, so they are parsed lazily."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import read_text
from utils.datasets.discovery.documents import bad_entry, parse_json
from utils.datasets.report import progress

# One image, category or annotation, with its keys in lower case.
Entry = dict[str, Any]
# An image's or a category's id, as `id_key` normalises it.
Key = int | str
# What reading an entry raises if it lacks a key or has a value of the wrong kind.
ENTRY_ERRORS = (KeyError, TypeError, ValueError, AttributeError)

_POLYGONS = re.compile(r'"segmentation"\s*:\s*(\[\s*\[[^"]*\]\s*\])')
# An annotation's polygons are replaced by a string of this character and their offset. No text file holds one.
_PLACEHOLDER = "\0"


class CocoDocument(dict[str, Any]):
    """A COCO file's outermost object, with its keys in lower case and a placeholder for each annotation's polygons."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path)
        try:
            super().__init__(_parse_without_polygons(self._text, path))
        except UserError:
            super().__init__(parse_json(self._text, path))  # Placeholders shift the line and column of a fault.

    def segmentation(self, annotation: Entry) -> Any:
        """An annotation's `segmentation`: a function that parses its polygons, or any other value as it is written."""
        written = annotation.get("segmentation")
        is_placeholder = isinstance(written, str) and written.startswith(_PLACEHOLDER)
        return partial(self._parse_polygons, written) if is_placeholder else written

    def where(self, annotation: Entry) -> str:
        """Name an annotation for a message."""
        return f"{self.path}: annotation {annotation.get('id')}"

    def bad_entry(self, entry: Entry, error: Exception) -> UserError:
        """The error for an entry that cannot be read. It quotes the entry, with an ellipsis for any polygons."""
        shown = entry | {"segmentation": "..."} if callable(self.segmentation(entry)) else entry
        return bad_entry(self.path, shown, error)

    def _parse_polygons(self, placeholder: Any) -> Any:
        return json.JSONDecoder().raw_decode(self._text, int(placeholder[1:]))[0]


def id_key(identifier: object) -> Key:
    """Normalise an id, so that 7, 7.0 and "7" are the same."""
    if type(identifier) is int and identifier >= 0:
        return identifier
    text = str(identifier).removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _parse_without_polygons(text: str, path: Path) -> dict[str, Any]:
    """Parse the text with placeholders for its polygons. The progress bar counts those, and then the json objects."""
    with progress(range(text.count('"segmentation"') + text.count("{")), f"Parsing {path.name}") as bar:

        def replace_polygons(match: re.Match[str]) -> str:
            bar.update()
            if "}" in match[1]:  # The brackets close more than the polygons.
                return match[0]
            return f'"segmentation": "\\u0000{match.start(1)}"'

        def count_object(parsed: Any) -> Any:
            bar.update()
            return parsed

        return parse_json(_POLYGONS.sub(replace_polygons, text), path, count_object)
