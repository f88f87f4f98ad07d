"""The manual's examples parse, and its tables and links are true. tests/test_manual_commands.py runs its commands."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module

import pytest

import multiyolo
from docs.generate import flags_page, generate, settings_page
from models.cfg.section import find_cfg
from tests.helpers import (
    NAMES,
    ROOT,
    TRUNK,
    build,
    exhaustive,
    head,
    pictures,
    python,
    read_labels,
    saved,
    write,
)
from tests.manual import PAGES, SCRIPTS, blocks, page_name
from utils.ablation.study import read_study
from utils.datasets.arguments import parse_data_arguments
from utils.datasets.discovery.paths import Finder


def examples(language):
    found = [block for page in PAGES for block in blocks(page) if block.language == language]
    assert found
    return [block.text for block in found]


@pytest.mark.parametrize("text", examples("ini"), ids=lambda text: text[:7])
def test_cfg_examples_build(text):
    start = "" if "[net]" in text else find_cfg("tiny-two-task").read_text()
    model = build(start + text, {**NAMES, "helmets": ["helmet"], "weather": list("abcd")})
    assert set(re.findall(r"task=(\w+)", text)) <= set(model(pictures()))


def test_the_plugin_example_trains_with_all_that_it_registers(shapes, tmp_path):
    (code,) = [code for code in examples("python") if '"top3"' in code]
    expected = read_labels(shapes.parent / "round/data.yaml")
    folder = shapes.parent / "round/images/val"
    rows = [
        {"image": str(folder / name), "objects": [[label, *corners] for label, _, *corners in boxes]}
        for name, boxes in expected.items()
    ]
    write(tmp_path / "labels.jsonl", "\n".join(map(json.dumps, rows)))
    data = write(tmp_path / "a.yaml", "tasks: {round: {train: labels.jsonl, val: labels.jsonl, format: jsonl}}")
    cfg = write(tmp_path / "a.cfg", (TRUNK + head("round")).replace("leaky", "prelu"))
    picks = ["--assignment", "top3", "--augmentations", "upside_down", "--optimizer", "radam"]
    flags = ["--plugins", write(tmp_path / "mine.py", code), "--cfg", cfg, "--data", data, "--epochs", 2, *picks]
    finished = python("train.py", *flags, "--device", "cpu,cpu", "--workers", 1, "--out", tmp_path / "run")
    assert finished.returncode == 0, finished.stderr
    assert saved("run/last.pt")["weights"]["layers.0.activation.weight"] != 0.25
    multiyolo.load_plugins("mine.py")
    assert read_labels(data) == expected


def test_every_public_name_is_listed_once_and_can_be_imported():
    table = (ROOT / "docs/reference/python.md").read_text().partition("## Every public name")[2]
    listed = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    assert sorted(listed) == multiyolo.__all__
    assert all(getattr(multiyolo, name).__name__ == name for name in listed)


def test_the_data_yaml_example_parses(tmp_path):
    (text,) = [text for text in examples("yaml") if "tasks:" in text and "column:" in text]
    for name in ("voc/train.json", "voc/val.json", "attributes_train.csv", "attributes_val.csv", "bccd/a.jpg"):
        write(tmp_path / name, "")
    write(tmp_path / "aquarium/data.yaml", "train: .")
    spec = parse_data_arguments([write(tmp_path / "tasks.yaml", text)], Finder())
    assert [(task.weight, task.column) for task in spec.tasks] == [(1, None), (0.5, None), (1, None), (1, "sky")]


def test_the_studies_parse(tmp_path):
    texts = [text for text in examples("yaml") if "arms:" in text]
    files = [path.read_text() for path in ROOT.glob("benchmarks/studies/*.yaml")]
    assert set(texts) & set(files), "the worked study is the benchmark's file"
    for text in texts + files:
        assert len(read_study(write(tmp_path / "study.yaml", text)).arms) > 1


def test_every_command_parses():
    commands = [command for page in PAGES for block in blocks(page) for command in block.commands]
    assert {script for script, _ in commands} == set(SCRIPTS.values())
    for script, arguments in commands:
        print(script, *arguments)
        import_module(script).parse(arguments)


def test_the_generated_tables_are_up_to_date():
    stale = [page.name for page, text in generate().items() if page.read_text("utf-8") != text]
    assert not stale, "rewrite them with: python -m docs.generate"


def test_a_setting_or_command_without_a_table_is_refused():
    with pytest.raises(ValueError, match="settings.md.*'warmup'"):
        settings_page("<!-- settings: lr -->\n")
    with pytest.raises(ValueError, match="flags.md.*'heads.py fuse'"):
        flags_page("<!-- flags: train.py -->\n")


def anchors(page):
    """As GitHub makes them from the headings. `make docs` checks the site's own."""
    prose = re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    targets = [(page.parent / (path or page.name), anchor) for path, anchor in links]
    assert not [
        (path, anchor) for path, anchor in targets if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@exhaustive
def test_the_coco_recipe_trains_and_its_job_script_starts_and_resumes(shapes, tmp_path):
    """Slurm's two commands are stood in for. They hand the script's flags to train.py, with a shorter run."""
    text = (ROOT / "cfg/timm-anchor-free.cfg").read_text()
    cfg = write(tmp_path / "offline.cfg", text.replace("[backbone]", "[backbone]\npretrained=0"))
    shorter = f"--epochs 1 --batch-size 4 --img-size 64 --device cpu $([ -e runs ] || echo --cfg {cfg})"
    write(tmp_path / "bin/scontrol", "#!/bin/sh\necho localhost").chmod(0o755)
    launcher = '#!/bin/sh\nwhile [ "$1" != train.py ]; do shift; done\nshift\n'
    launcher += f'"{sys.executable}" "{ROOT}/train.py" "$@" {shorter}'
    write(tmp_path / "bin/srun", launcher).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    slurm = {"SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "2"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    for expected in ("Epoch 1/1", "Resuming"):
        command = ["bash", "examples/coco.sbatch", shapes.parent / "round"]
        assert expected in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert "mixup: 0.1" in (tmp_path / "runs/coco/settings.yaml").read_text()
