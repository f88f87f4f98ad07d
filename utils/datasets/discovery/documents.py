"""Parsing XML and json label files, with errors that name the place."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from models.errors import UserError
from models.files import decode_text, read_bytes, read_text

MAX_ENTITIES = 100
MAX_ENTITY_LENGTH = 200


def read_json(path: str | Path) -> dict[str, Any]:
    """The outermost object, with its keys in lower case."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: str | Path, object_hook: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    try:
        return lower_keys(json.loads(text, object_hook=object_hook))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid json: {error.msg} at column {error.colno}.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: the json is nested too deeply, or holds a number of thousands of digits.") from error


def lower_keys(entry: object) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def bad_entry(path: str | Path, entry: object, error: Exception) -> UserError:
    problem = f"has no {error}" if isinstance(error, KeyError) else f"cannot be read ({error})"
    return UserError(f"{path}: this entry {problem}: {str(entry)[:200]}")


def read_xml(path: str | Path, root_tag: str, what: str) -> ElementTree.Element:
    """The outermost element, with tags in lower case and without namespaces."""
    data = read_bytes(path)
    text = decode_text(data, path, _declared_encoding(data)).strip() or f"<{root_tag}/>"
    try:
        root = ElementTree.fromstring(re.sub(r"&(?![#\w]+;)", "&amp;", text), _Parser(str(path)))
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise UserError(f"{path}: not valid XML: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != root_tag:
        raise UserError(f"{path}: {what} XML starts with <{root_tag}>, not <{root.tag}>.")
    return root


def has_tag(text: str, tag: str) -> bool:
    return bool(re.search(rf"(?i)<(\w+:)?{tag}[\s>/]", text))


def has_key(text: str, key: str) -> bool:
    """Whether json text has a key that matches this pattern."""
    return bool(re.search(rf'(?i)"({key})"\s*:', text))


def _declared_encoding(data: bytes) -> list[str]:
    """Editors re-save as UTF-8 and keep the old declaration, so one that would decode anything comes after UTF-8."""
    declared = re.match(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)", data)
    if not declared or re.match(rb"(?i)utf", declared[1]):
        return []
    return ["utf-8"] * bool(re.match(rb"(?i)iso-8859|latin|windows|cp12", declared[1])) + [declared[1].decode()]


class _Parser(DefusedXMLParser):
    """defusedxml refuses every entity. A few short, plain ones are harmless, and label files have them."""

    def __init__(self, path: str) -> None:
        super().__init__(target=ElementTree.TreeBuilder())
        self._path, self._entities = path, 0

    def defused_entity_decl(self, name: str, is_parameter: bool, value: str | None, *_: object) -> None:
        self._entities += 1
        is_plain = value is not None and not is_parameter and "&" not in value and len(value) <= MAX_ENTITY_LENGTH
        if not is_plain or self._entities > MAX_ENTITIES:
            raise UserError(
                f"{self._path}: entity '{name}' is past the limit: at most {MAX_ENTITIES} XML entities, "
                f"each plain text of up to {MAX_ENTITY_LENGTH} characters."
            )
