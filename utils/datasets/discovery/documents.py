"""Parsing XML and json label files, with errors that name the file and line."""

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
    """Read a json file's outermost object, with its keys in lower case."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: str | Path, object_hook: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """Parse json text into its outermost object, with its keys in lower case. `path` is for messages."""
    try:
        return lower_keys(json.loads(text, object_hook=object_hook))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid json: {error.msg} at column {error.colno}.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: the json is nested too deeply, or holds a number of thousands of digits.") from error


def lower_keys(entry: object) -> dict[str, Any]:
    """A copy of a json object with its keys in lower case. Any other value gives an empty dict."""
    return {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def bad_entry(path: str | Path, entry: object, error: Exception) -> UserError:
    """The error for an entry of a label file that raised `error` as it was read. It quotes the entry."""
    problem = f"has no {error}" if isinstance(error, KeyError) else f"cannot be read ({error})"
    return UserError(f"{path}: this entry {problem}: {str(entry)[:200]}")


def read_xml(path: str | Path, root_tag: str, what: str) -> ElementTree.Element:
    """Read an XML file's root, which must be `root_tag`, with tags in lower case and without namespaces.

    `what` names the format in messages.
    """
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
    """Whether XML text opens an element of this name, in any case and namespace."""
    return bool(re.search(rf"(?i)<(\w+:)?{tag}[\s>/]", text))


def has_key(text: str, key: str) -> bool:
    """Whether json text has a key that matches this pattern."""
    return bool(re.search(rf'(?i)"({key})"\s*:', text))


def _declared_encoding(data: bytes) -> list[str]:
    """The encodings to try for XML that declares one other than Unicode.

    Editors re-save as UTF-8 and keep the old declaration, so an encoding that would decode anything comes after UTF-8.
    """
    declared = re.match(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)", data)
    if not declared or re.match(rb"(?i)utf", declared[1]):
        return []
    encoding = declared[1].decode()
    return ["utf-8", encoding] if re.match(r"(?i)iso-8859|latin|windows|cp12", encoding) else [encoding]


class _Parser(DefusedXMLParser):
    """A safe XML parser that allows a few short, plain entities. Label files have them, and defusedxml refuses all."""

    def __init__(self, path: str) -> None:
        super().__init__(target=ElementTree.TreeBuilder())
        self._path = path
        self._entities = 0

    def defused_entity_decl(self, name: str, is_parameter: bool, value: str | None, *_: object) -> None:
        self._entities += 1
        is_plain = value is not None and not is_parameter and "&" not in value and len(value) <= MAX_ENTITY_LENGTH
        if not is_plain or self._entities > MAX_ENTITIES:
            raise UserError(
                f"{self._path}: entity '{name}' is past the limit: at most {MAX_ENTITIES} XML entities, "
                f"each plain text of up to {MAX_ENTITY_LENGTH} characters."
            )
