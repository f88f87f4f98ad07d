"""Yaml read as text, lists and maps only, so that `no`, `on` and `007` stay what was written."""

from pathlib import Path
from typing import Any

import yaml

from models.errors import UserError
from models.files import read_text

MAX_DEPTH = 50
MAX_ALIASES = 1_000
MAX_VALUES = 1_000_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class YamlMap(dict[str, Any]):
    """A yaml map that knows its file and the line of each key, for messages."""

    def __init__(self, path: Path, line: int = 1) -> None:
        super().__init__()
        self.path = path
        self.line = line
        self.lines: dict[str, int] = {}

    def where(self, key: str) -> str:
        """The file and line of this key, or the map's own line if it lacks the key."""
        return f"{self.path}:{self.lines.get(key, self.line)}"

    def error(self, key: str, message: str) -> UserError:
        """An error that points at the line of this key."""
        return UserError(f"{self.where(key)}: {message}")

    def folded(self) -> "YamlMap":
        """A copy with its keys in lower case, and without those whose value is empty or null."""
        folded = YamlMap(self.path, self.line)
        folded.update({key.lower(): value for key, value in self.items() if value not in ("", "~", "null", "None")})
        folded.lines = {key.lower(): line for key, line in self.lines.items()}
        return folded


def read_yaml(path: Path) -> YamlMap:
    """Read a yaml file whose top level is a map. Every scalar is a string."""
    # Yaml takes neither tabs nor no-break spaces as white space, but editors and web pages put them there.
    text = "\n".join(_spaced(line) for line in read_text(path).replace("\xa0", " ").split("\n"))
    try:
        _check_limits(text, path)
        root = yaml.compose(text, _LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", error))
        if "nesting depth" in problem:  # The scanner reads ahead, and may meet its own limit before ours.
            raise UserError(f"{path}: past the limit of {MAX_DEPTH} levels of nesting.") from error
        hint = (
            " Write Windows paths without double quotes, or with /." if "escape" in problem or "hex" in problem else ""
        )
        raise UserError(f"{path}:{mark.line + 1 if mark else 1}: not valid yaml: {problem}.{hint}") from error
    document = YamlMap(path) if root is None else _Builder(path).build(root, 0)
    if not isinstance(document, YamlMap):
        raise UserError(f"{path}:1: expected lines of the form `key: value`.")
    return document


def _spaced(line: str) -> str:
    """The line with the tabs in its indentation replaced by spaces."""
    body = line.lstrip(" \t")
    return line[: len(line) - len(body)].expandtabs(4) + body


def _check_limits(text: str, path: Path) -> None:
    """Refuse yaml with too deep a nesting or too many aliases, before any tree is built from it."""
    depth = aliases = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            limit = f"{MAX_DEPTH} levels of nesting" if depth > MAX_DEPTH else f"{MAX_ALIASES:,} aliases"
            raise UserError(
                f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}: past the limit of {limit}."
            )


class _Builder:
    """Turns yaml nodes into strings, lists and `YamlMap`s, and limits how far aliases may expand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.value_count = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.value_count += 1
        if self.value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"{self.path}: with its aliases expanded, the file is past the limit of "
                f"{MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting."
            )
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        mapping = YamlMap(self.path, node.start_mark.line + 1)
        for key_node, value_node in node.value:
            key = key_node.value
            value = self.build(value_node, depth + 1)
            line = key_node.start_mark.line + 1
            if not isinstance(key, str) or key in mapping.lines:
                problem = f"'{key}' stands twice; keep one" if isinstance(key, str) else "a key must be plain text"
                raise UserError(f"{self.path}:{line}: {problem}.")
            if key == "<<" and isinstance(value, dict):
                mapping.update({**value, **mapping})
            else:
                mapping[key], mapping.lines[key] = value, line
        return mapping
