"""The wheel, installed outside the checkout."""

import os
import subprocess
import sys
import zipfile

from tests.helpers import FIXTURES, ROOT, python, write


def test_the_wheel_runs_the_main_job_beside_a_users_own_utils_and_models(shapes, tmp_path):
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "multiyolo",
        "multiyolo-0.1.0.dist-info",
    }
    assert (
        python("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel).returncode == 0
    )
    for name in ("utils", "models", "train"):
        write(tmp_path / f"work/{name}.py", "raise SystemExit('the users own module was imported')")

    def run(*command):
        paths = os.pathsep.join(str(tmp_path / folder) for folder in ("work", "site"))
        options = {"cwd": tmp_path / "work", "env": {**os.environ, "PYTHONPATH": paths}, "text": True, "timeout": 300}
        return subprocess.check_output([sys.executable, *map(str, command)], **options)

    command, picture = tmp_path / "site/bin/multiyolo", FIXTURES / "shapes.png"
    run(command, "train", "--cfg", "cfg/tiny-two-task.cfg", "--data", shapes, "--epochs", 1, "--device", "cpu,cpu")
    assert "1 frames" in run(command, "detect", "--weights", "runs/train-1/best.pt", "--source", picture)
    script = f"from multiyolo import Detector, build_targets; print(Detector('runs/train-1')(r'{picture}').width)"
    assert run("-c", script) == "96\n"
