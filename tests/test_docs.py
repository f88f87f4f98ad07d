"""The manual's examples run, and its tables and links are true."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import pytest

import multiyolo
from models.cfg.section import find_cfg
from models.surgery.extracting import extract_tasks
from tests.helpers import (
    FIXTURES,
    NAMES,
    ROOT,
    TRAINED,
    TRUNK,
    build,
    exhaustive,
    head,
    pictures,
    python,
    read_labels,
    saved,
    write,
    write_clip,
    write_image,
)
from utils.ablation.study import read_study
from utils.datasets.arguments import parse_data_arguments
from utils.datasets.discovery.paths import Finder
from utils.training.settings import Settings, show

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(language):
    found = [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]
    assert found
    return found


@pytest.mark.parametrize("text", examples("ini"), ids=lambda text: text[:7])
def test_cfg_examples_build(text):
    start = "" if "[net]" in text else find_cfg("tiny-two-task").read_text()
    model = build(start + text, {**NAMES, "helmets": ["helmet"], "weather": list("abcd")})
    assert set(re.findall(r"task=(\w+)", text)) <= set(model(pictures()))


@pytest.mark.parametrize("code", [code for code in examples("python") if "print(" in code], ids=lambda code: code[-30:])
def test_python_examples_run(code, shapes):
    shutil.copytree(shapes.parent, ".", dirs_exist_ok=True)
    shutil.copy(TRAINED, "best.pt")
    shutil.copy(FIXTURES / "shapes.png", "photo.png")
    write_clip("clip.mp4")
    if "boxes.onnx" in code:
        import_module("export").main(["--weights", "best.pt", "--nms", "--out", "boxes.onnx"])
    printed = []
    exec(code, {"print": lambda *values: printed.append(" ".join(map(str, values)))})
    assert re.search(r"\d\.\d", "".join(printed))


def test_the_plugin_example_trains_with_all_that_it_registers(shapes, tmp_path):
    (code,) = [code for code in examples("python") if "print(" not in code]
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
    table = (ROOT / "docs/how-to/python.md").read_text().partition("## Every public name")[2]
    listed = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    assert sorted(listed) == multiyolo.__all__
    assert all(getattr(multiyolo, name).__name__ == name for name in listed)


def test_the_data_yaml_example_parses(tmp_path):
    (text,) = [text for text in examples("yaml") if "tasks:" in text]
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
    lines = re.findall(
        r"^python (train|detect|val|export|heads|ablate)\.py (.*)", "".join(examples("sh")), re.MULTILINE
    )
    assert len({script for script, _ in lines}) == 6
    for script, arguments in lines:
        import_module(script).parse(shlex.split(arguments, comments=True))


def test_the_walkthrough_runs_from_labels_to_counts(shapes, tmp_path):
    """With a small model and generated shapes, of which the circles stand for people."""
    shutil.copytree(shapes.parent / "round", "people")
    write_image(tmp_path / "empty/a.png"), write_clip("street.mp4", 25)
    multiyolo.save_checkpoint("small.pt", extract_tasks(multiyolo.load_model(TRAINED), ["round"]))
    swaps = {"yolox-nano": "small.pt", "person": "circle", "320": "64"}
    lines = re.findall(r"(?m)^python (\w+)\.py (.*)", (ROOT / "docs/tutorial.md").read_text())
    for script, arguments in lines:
        assert import_module(script).main([swaps.get(word, word) for word in shlex.split(arguments)]) == 0
    assert len(lines) == 7 and "line 1" in (tmp_path / "runs/count/counts.csv").read_text()
    assert all(
        (tmp_path / name).exists() for name in ("runs/people/val/report.html", "runs/count/street.mp4", "people.onnx")
    )


def test_the_settings_table_is_complete():
    text = (ROOT / "docs/how-to/train.md").read_text()
    for setting in fields(Settings):
        name = f"--{setting.name.replace('_', '-')}" if setting.metadata["flag"] else setting.name
        assert f"| `{name}` | {show(setting.default)} | {setting.metadata['about']} |" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            assert anchor in re.findall(r"(?m)^#+-(.*)", target.read_text().lower().replace(",", "").replace(" ", "-"))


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
