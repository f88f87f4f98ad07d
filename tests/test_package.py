"""`import multiyolo` from a wheel, an editable install and a checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import EXAMPLES, FIXTURES, ROOT, TRAINED, exhaustive, python, write

PICTURE = FIXTURES / "shapes.png"


def install(site, *source):
    done = python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, *source)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("way", ["wheel", pytest.param("editable", marks=exhaustive)])
def test_an_installed_copy_runs_the_main_job_beside_a_users_own_utils_and_models(shapes, tmp_path, way):
    if way == "wheel":
        built = python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
        assert built.returncode == 0, built.stderr
        (wheel,) = tmp_path.glob("dist/*.whl")
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
        assert tops == {"multiyolo", "multiyolo-0.1.0.dist-info"}
        install(tmp_path / "site", wheel)
        templates = "utils/evaluation/report/templates"
        assert set(os.listdir(tmp_path / "site/multiyolo" / templates)) == set(os.listdir(ROOT / templates))
    else:
        install(tmp_path / "site", "-e", ROOT)
        write(tmp_path / "site/sitecustomize.py", f"import site; site.addsitedir(r'{tmp_path / 'site'}')")
    for name in ("utils", "models", "train"):
        write(tmp_path / f"work/{name}.py", "raise SystemExit('the users own module was imported')")

    def run(*command):
        paths = os.pathsep.join(str(tmp_path / folder) for folder in ("work", "site"))
        options = {"cwd": tmp_path / "work", "env": {**os.environ, "PYTHONPATH": paths}, "text": True, "timeout": 300}
        return subprocess.check_output([sys.executable, *map(str, command)], **options)

    command, term = (
        tmp_path / "site/bin/multiyolo",
        ["--plugins", EXAMPLES / "centre_loss.py", "--loss-terms", "centre"],
    )
    run(
        command,
        "train",
        "--cfg",
        "cfg/tiny-two-task.cfg",
        "--data",
        shapes,
        "--epochs",
        1,
        "--device",
        "cpu,cpu",
        *term,
    )
    assert "1 frames" in run(command, "detect", "--weights", "runs/train-1/best.pt", "--source", PICTURE)
    script = f"""import multiyolo
from multiyolo.models.darknet import Darknet
run = multiyolo.train("runs/train-1", r"{shapes}", epochs=1, device="cpu")
assert Darknet is multiyolo.Darknet is type(run.model)
print(multiyolo.__version__, multiyolo.Detector(run.best)(r"{PICTURE}").width)"""
    assert run("-c", script).endswith("\n0.1.0 96\n")


def test_in_a_checkout_both_names_of_a_module_are_one():
    script = """import multiyolo.models.graph.graph, multiyolo.utils.training.criterion
import models.graph.graph, utils.training.criterion
assert multiyolo.models.graph.graph.Graph is models.graph.graph.Graph and multiyolo.Darknet is models.Darknet
assert multiyolo.utils.training.criterion is utils.training.criterion"""
    assert python("-c", script).returncode == 0


def test_a_cfg_is_checked_and_an_export_runs_without_torch(tmp_path):
    assert python("export.py", "--weights", TRAINED, "--out", tmp_path / "a.onnx").returncode == 0
    script = f"""import sys, multiyolo
from models.cfg import section
from models.graph import graph
assert graph.Graph(section.read_cfg("three-scale")).tasks
assert multiyolo.Detector(r"{tmp_path / "a.onnx"}")(r"{PICTURE}").detections
assert "torch" not in sys.modules"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
