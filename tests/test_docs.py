"""The manual's examples run, and its tables and links are true."""

import re
import shlex
import shutil
from dataclasses import fields
from importlib import import_module

import pytest

from models.cfg.section import find_cfg
from tests.helpers import FIXTURES, NAMES, ROOT, TRAINED, build, pictures, write
from utils.datasets.arguments import parse_data_arguments
from utils.datasets.paths import Finder
from utils.training.settings import Settings, show

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    found = [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]
    assert found
    return found


@pytest.mark.parametrize("text", examples("ini"), ids=lambda text: text[:7])
def test_cfg_examples_build(text):
    start = "" if "[net]" in text else find_cfg("tiny-two-task").read_text()
    model = build(start + text, {**NAMES, "helmets": ["helmet"], "weather": list("abcd")})
    assert set(re.findall(r"task=(\w+)", text)) <= set(model(pictures()))


@pytest.mark.parametrize("code", examples("python"), ids=lambda code: code[:12])
def test_python_examples_run(code, capsys):
    shutil.copy(TRAINED, "best.pt")
    shutil.copy(FIXTURES / "shapes.png", "photo.png")
    exec(code, {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


def test_the_data_yaml_example_parses(tmp_path):
    (text,) = examples("yaml")
    for name in ("voc/train.json", "voc/val.json", "attributes_train.csv", "attributes_val.csv", "bccd/a.jpg"):
        write(tmp_path / name, "")
    write(tmp_path / "aquarium/data.yaml", "train: .")
    spec = parse_data_arguments([write(tmp_path / "tasks.yaml", text)], Finder())
    assert [(task.weight, task.column) for task in spec.tasks] == [(1, None), (0.5, None), (1, None), (1, "sky")]


def test_every_command_parses():
    lines = re.findall(r"^python (train|detect|val|export|heads)\.py (.*)", "".join(examples("sh")), re.MULTILINE)
    assert len({script for script, _ in lines}) == 5
    for script, arguments in lines:
        import_module(script).parse(shlex.split(arguments, comments=True))


def test_the_settings_table_is_complete():
    text = (ROOT / "docs/training.md").read_text()
    for setting in fields(Settings):
        name = f"--{setting.name.replace('_', '-')}" if setting.metadata["flag"] else setting.name
        assert f"| `{name}` | {show(setting.default)} | {setting.metadata['about']} |" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()
