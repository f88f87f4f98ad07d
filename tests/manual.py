"""Reading the manual: its pages, their code blocks, and the commands in those."""

import re
import shlex
from itertools import takewhile
from textwrap import dedent
from typing import NamedTuple

from multiyolo.__main__ import COMMANDS
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SCRIPTS = {f"{script}.py": script for script in COMMANDS}


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The file that an example's first line names, as in `# study.yaml`."""
        named = re.match(r"# ([\w./-]+\.\w+)$", self.text, re.MULTILINE)
        return named[1] if named and self.language in ("yaml", "ini", "python") else None

    @property
    def commands(self):
        """Each of the product's commands, as its script and its arguments."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("sh", "shell") else []
        for line in lines:
            words = shlex.split(line, comments=True)
            if words[:1] == ["multiyolo"]:
                words = ["python", f"{words[1]}.py", *words[2:]]
            for index, word in enumerate(words):
                if word in SCRIPTS and {"python", "torchrun"} & set(words[:index]):
                    yield SCRIPTS[word], list(takewhile(lambda word: word not in ("|", ">", "&&"), words[index + 1 :]))


def blocks(page):
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8"))
    return [Block(language, dedent(text)) for language, text in found]


def page_name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")
