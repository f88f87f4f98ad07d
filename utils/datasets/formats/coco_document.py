"""Parsing COCO json. Polygons are most of such a file, and as lists ten times its size, so they wait until needed."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import read_text
from utils.datasets.discovery.documents import parse_json
from utils.datasets.report import progress

_POLYGONS = re.compile(r'"segmentation"\s*:\s*(\[\s*\[[^"]*\]\s*\])')
# It starts the string that stands for some polygons. No text file holds one.
_MARK = "\0"


class CocoDocument(dict[str, Any]):
    """The outermost object, with its keys in lower case."""

    def __init__(self, path: Path) -> None:
        self.name, self._text = str(path), read_text(path)
        try:
            super().__init__(_parse_with_places(self._text, path))
        except UserError:
            super().__init__(parse_json(self._text, path))  # For the fault's true place.

    def segmentation(self, annotation: dict[str, Any]) -> Any:
        """As it is written, or a function that gives that."""
        written = annotation.get("segmentation")
        return partial(self._polygons, written) if isinstance(written, str) and written[:1] == _MARK else written

    def readable(self, entry: Any) -> Any:
        """For a message: with an ellipsis for the polygons."""
        is_waiting = isinstance(entry, dict) and callable(self.segmentation(entry))
        return entry | {"segmentation": "..."} if is_waiting else entry

    def _polygons(self, place: str) -> Any:
        return json.JSONDecoder().raw_decode(self._text, int(place[1:]))[0]


def _parse_with_places(text: str, path: Path) -> dict[str, Any]:
    """The bar counts each object twice: as its polygons are set aside, and as it is parsed."""
    with progress(range(text.count('"segmentation"') + text.count("{")), f"Parsing {path.name}") as bar:

        def counted(thing: Any) -> Any:
            bar.update()
            return thing

        return parse_json(_POLYGONS.sub(lambda polygons: counted(_as_place(polygons)), text), path, counted)


def _as_place(polygons: re.Match[str]) -> str:
    """Brackets that close more than the polygons stay as they are."""
    return polygons[0] if "}" in polygons[1] else f'"segmentation": "\\u0000{polygons.start(1)}"'
