"""Parses cfg text into sections, and writes them back. A section keeps its line numbers, for error messages."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from models.cfg.task_names import plain_spaces
from models.errors import UserError, did_you_mean
from models.files import read_text

MAX_LAYERS = 10_000
MAX_INTEGER = 1_000_000
BUNDLED_CFGS = Path(__file__).resolve().parents[2] / "cfg"

ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool", "silence": "empty"}


@dataclass(frozen=True)
class Section:
    """One `[kind]` block of a cfg."""

    kind: str
    options: dict[str, str] = field(default_factory=dict)
    source: str = "<cfg>"
    line: int = 0
    key_lines: dict[str, int] = field(default_factory=dict)

    def error(self, message: str, key: str = "") -> UserError:
        """An error to raise, which names the file, the section and the line of `key`, or else of the section."""
        return UserError(f"{self.source}:{self.key_lines.get(key, self.line)}: [{self.kind}] {message}")

    def edited(self, **changes: object) -> "Section":
        """A copy with these keys set; None removes a key."""
        merged = {**self.options, **changes}
        return replace(self, options={key: str(value) for key, value in merged.items() if value is not None})

    def is_auto(self, key: str) -> bool:
        """Whether the key's value is the word `auto`."""
        return self.options.get(key, "").lower() == "auto"

    def items(self, key: str) -> list[str]:
        """The comma-separated values of a required key."""
        if key not in self.options:
            raise self.error(f"needs `{key}=`.")
        return [item.strip() for item in self.options[key].rstrip(", \t").split(",")]

    def numbers(self, key: str) -> list[float]:
        """The comma-separated numbers of a required key."""
        return [self._parse_number(item, key) for item in self.items(key)]

    def number(self, key: str, default: float) -> float:
        """A key's finite number. A decimal comma is accepted, unless it could separate thousands."""
        if key not in self.options:
            return default
        text = self.options[key]
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise self.error(f"{key}={text} may be a fraction or thousands. Write it without the comma.", key)
        return self._parse_number(text.replace(",", "."), key)

    def integer(self, key: str, default: int, minimum: int = 1, maximum: int = MAX_INTEGER) -> int:
        """A key's whole number, which must lie from `minimum` to `maximum`."""
        value = self.number(key, default)
        if value != int(value) or not minimum <= value <= maximum:
            raise self.error(f"{key}={value:g} must be a whole number from {minimum} to {maximum}.", key)
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        """Whether a key's whole number is above 0."""
        return bool(self.integer(key, default, minimum=0))

    def choice(self, key: str, default: str, known: Collection[str]) -> str:
        """A key's value in lower case, which must be one of `known`."""
        word = self.options.get(key, default).lower()
        if word not in known:
            hint = did_you_mean(word, known) or f" Choose from: {', '.join(known)}."
            raise self.error(f"{key}={word} is not supported.{hint}", key)
        return word

    def _parse_number(self, text: str, key: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{key}: '{text}' is not a number.", key)
        return value


def find_cfg(path: str | Path) -> Path:
    """The path of a cfg: `path` if it exists, else the bundled cfg that `NAME`, `NAME.cfg` or `cfg/NAME.cfg` means."""
    path = Path(path)
    bundled = BUNDLED_CFGS / f"{path.name.removesuffix('.cfg')}.cfg"
    return bundled if not path.exists() and str(path.parent) in (".", "cfg") and bundled.exists() else path


def read_cfg(path: str | Path) -> list[Section]:
    """The sections of a cfg file, or of the bundled cfg of that name."""
    path = find_cfg(path)
    return parse_cfg(read_text(path), str(path))


def parse_cfg(text: str, source: str = "<cfg>", *, is_stored: bool = False) -> list[Section]:
    """The sections of cfg text in file order, `[net]` first. `source` names the text in error messages.

    In a cfg that `is_stored` in a checkpoint, task names are kept exactly as they are written.
    """
    sections: list[Section] = []
    for number, raw_line in enumerate(text.split("\n"), start=1):
        line = raw_line.partition("#")[0].strip()
        if not line or line.startswith(";"):
            continue
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip().lower()
            sections.append(Section(ALIASES.get(kind, kind), source=source, line=number))
            if len(sections) > MAX_LAYERS + 1:
                raise UserError(f"{source}:{number}: a cfg may have at most {MAX_LAYERS:,} layers.")
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        if not equals or not sections:
            expected = "`key=value` or `[section]`" if sections else "`[net]`"
            raise UserError(f"{source}:{number}: expected {expected}, found '{line[:60]}'. Comments start with #.")
        if key.lower() == "task" and not is_stored:
            if not value:
                raise UserError(f"{source}:{number}: `task=` needs a name. Without the line, the task is `default`.")
            value = plain_spaces(value)
        if value:  # As in Darknet, an empty value sets nothing and the first of a repeated key wins.
            sections[-1].options.setdefault(key.lower(), value)
            sections[-1].key_lines.setdefault(key.lower(), number)
    if not sections or sections[0].kind != "net":
        raise UserError(f"{source}:{sections[0].line if sections else 1}: a cfg must start with [net].")
    return sections


def format_cfg(sections: Sequence[Section], comments: Sequence[str] = ()) -> str:
    """Write sections as cfg text, with `comments[i]` above `sections[i]`."""
    blocks = []
    for index, section in enumerate(sections):
        comment = [f"# {comments[index]}"] if index < len(comments) and comments[index] else []
        options = [f"{key}={value}" for key, value in section.options.items()]
        blocks.append("\n".join([*comment, f"[{section.kind}]", *options]))
    return "\n\n".join(blocks) + "\n"
