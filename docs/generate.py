"""Rewrite the tables of docs/reference/flags.md and settings.md from the code. Run it as `python -m docs.generate`.

A page asks for a table with a comment, such as `<!-- flags: heads.py add -->` or `<!-- settings: lr warmup -->`.
The table under each comment is replaced, and the rest of the page is left as it is.
"""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path

from multiyolo.__main__ import COMMANDS
from utils.training.settings import Settings, show

REFERENCE = Path(__file__).parent / "reference"
REQUEST = re.compile(r"^(<!-- \w+: ([^>]*?) -->)\n+(?:\|.*\n)*\n*", re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def with_code(text: str) -> str:
    """Mark the flags, cfg sections and placeholders of a help text as code."""
    return re.sub(r"--[a-z][\w-]*|\[\w+\]|\b[A-Z_]+=[A-Z]*", r"`\g<0>`", text)


def parsers() -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yield each command as it is typed, with its parser. A script that has subcommands yields those instead."""
    for script in COMMANDS:
        parser = import_module(script).build_parser()
        groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
        if groups:
            yield from ((f"{script}.py {name}", command) for name, command in groups[0].choices.items())
        else:
            yield f"{script}.py", parser


def usage(action: argparse.Action) -> str:
    """Return a flag with what follows it, such as `--tasks TASK ...`."""
    value = str(action.metavar or action.dest.upper()).replace("|", "/")
    if action.choices:
        value = "/".join(action.choices)
    forms: dict[object, str] = {0: "", "?": f"[{value}]", "*": f"[{value} ...]", "+": f"{value} ..."}
    return " ".join([*action.option_strings, forms.get(action.nargs, value)]).strip()


def flag_row(action: argparse.Action) -> list[str]:
    """Take the default from the end of the help text, which has it in words where the code has None."""
    if not action.help:
        raise ValueError(f"{usage(action)} has no help text.")
    meaning, _, default = action.help.replace("%%", "%").partition(" (default: ")
    default = default.removesuffix(")") or ("required" if action.required else "off" if action.nargs == 0 else "")
    return [f"`{usage(action)}`", with_code(default), with_code(meaning)]


def flag_table(parser: argparse.ArgumentParser) -> str:
    return table(["Flag", "Default", "Meaning"], (flag_row(flag) for flag in parser._actions if flag.dest != "help"))


def setting_rows() -> dict[str, list[str]]:
    rows = {}
    for setting in fields(Settings):
        flag = f"`--{setting.name.replace('_', '-')}`" if setting.metadata["flag"] else ""
        rows[setting.name] = [f"`{setting.name}`", flag, show(setting.default), with_code(setting.metadata["about"])]
    return rows


def require_each_once(page: str, asked: Sequence[str], known: Iterable[str]) -> None:
    expected = set(known)
    if wrong := sorted(name for name in {*asked, *expected} if asked.count(name) != (name in expected)):
        raise ValueError(f"The comments in docs/reference/{page} must name what the code has, once: {wrong}")


def flags_page(text: str) -> str:
    commands = dict(parsers())
    require_each_once("flags.md", [request for _, request in REQUEST.findall(text)], commands)
    return REQUEST.sub(lambda found: f"{found[1]}\n\n{flag_table(commands[found[2]])}\n", text)


def settings_page(text: str) -> str:
    rows, header = setting_rows(), ["Setting", "Flag", "Default", "Meaning"]
    require_each_once("settings.md", [name for _, request in REQUEST.findall(text) for name in request.split()], rows)
    return REQUEST.sub(lambda found: f"{found[1]}\n\n{table(header, map(rows.__getitem__, found[2].split()))}\n", text)


def generate() -> dict[Path, str]:
    """Return the text that each page should have."""
    fillers = {REFERENCE / "flags.md": flags_page, REFERENCE / "settings.md": settings_page}
    return {page: fill(page.read_text("utf-8")).rstrip() + "\n" for page, fill in fillers.items()}


def main() -> None:
    for page, text in generate().items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
