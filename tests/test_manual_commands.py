"""The commands and Python examples of each page run as typed, in order, on the stand-ins of tests/stand_ins.py.

A ```sh block is run. A ```shell block holds what a test cannot run, and tests/test_docs.py only parses it.
"""

import shlex
import shutil
import subprocess
from contextlib import chdir
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure
from PIL import Image

from models import load_model, save_checkpoint
from models.onnx_import import importing
from models.weights import zoo
from tests.helpers import write
from tests.manual import PAGES, blocks, page_name
from tests.scenarios import skip_plots
from tests.stand_ins import WITH_ANCHORS, seeing_things, tiny_yolox, write_inputs
from utils.ablation import api as ablation, measuring, running
from utils.ablation.study import read_study
from utils.inference.detector import Detector
from utils.training.request import Request

# Their commands are measurements, or were meant for an earlier release.
ONLY_PARSED = ("benchmarks.md", "CHANGELOG.md")


def cut_down(patch, shared):
    """Make every run short. This is all that differs from a reader's run, apart from the stand-ins."""
    check_request, import_onnx = Request.__post_init__, importing.import_onnx
    yolox, fastest = shared / "onnx/yolox_nano.onnx", shared / "darknet/models"

    def shorten(request):
        check_request(request)
        if request.resume:
            request.given.update({"epochs": 2} if "epochs" in request.given else {})
        else:
            request.given.update(epochs=1, epoch_steps=2, batch_size=4, workers=0)
            request.given.update({} if request.choice.tile else {"img_size": 64})

    patch.setattr(Request, "__post_init__", shorten)
    # The zoo downloads nothing, and its YOLOX models are tiny.
    patch.setattr(zoo, "fetch", lambda name: yolox if name in zoo.YOLOX else fastest / f"{name}.weights")
    patch.setattr(
        importing, "import_onnx", lambda path, *rest: tiny_yolox() if path == yolox else import_onnx(path, *rest)
    )
    # A study has one seed, trains in this process, and is timed without an export.
    patch.setattr(ablation, "read_study", lambda path: replace(read_study(path), seeds=[0]))
    patch.setattr(running, "subprocess", SimpleNamespace(Popen=InThisProcess, DEVNULL=subprocess.DEVNULL))
    patch.setattr(measuring, "LONG_VIDEO", 1)
    patch.setattr(measuring, "ROUNDS", 1)
    # Charts are not rendered.
    skip_plots(patch)
    patch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("RGB", (8, 8)).save(file, "png"))
    patch.setenv("WANDB_MODE", "disabled")


class InThisProcess:
    """What ablate.py takes for a train.py process that has ended."""

    def __init__(self, command, **_):
        self.returncode = import_module("train").main(command[2:])

    def poll(self):
        return self.returncode


def run(script, arguments):
    typed = f"python {script}.py {shlex.join(arguments)}"
    print(f"$ {typed}")
    module = import_module(script)
    assert module.main(["cpu" if word == "cpu,cpu" else word for word in arguments]) == 0, typed
    out = getattr(module.parse(arguments), "out", None)
    assert out is None or out.exists(), typed


def run_python(code):
    """A model that a page trains has learnt nothing, so a Detector keeps its best few boxes whatever they score."""
    print(code)
    printed, open_detector = [], Detector.__init__

    def open_lenient_detector(*arguments, **options):
        open_detector(*arguments, **options | {"conf_thres": 0, "max_detections": 3})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Detector, "__init__", open_lenient_detector)
        exec(code, {"__name__": "__main__", "print": lambda *values, **_: printed.append(" ".join(map(str, values)))})
    assert printed or "print(" not in code


@pytest.fixture(scope="module")
def inputs(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(shared, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MULTIYOLO_CACHE", str(tmp_path_factory.mktemp("cache")))
        cut_down(patch, shared)
        # best.pt has [yolo] heads, which are the ones that Darknet can take.
        cfg = write(tmp_path_factory.mktemp("cfg") / "anchors.cfg", WITH_ANCHORS)
        models = {"best.pt": ["chess=chess", "--cfg", str(cfg)], "fish.pt": ["--weights", "yolox-nano"]}
        for name, arguments in models.items():
            out = tmp_path_factory.mktemp("run")
            with chdir(folder):
                run("train", ["--out", str(out), "--data", "fish=aquarium", *arguments])
            shutil.copy(out / "best.pt", folder / name)
        save_checkpoint(folder / "fish.pt", seeing_things(load_model(folder / "fish.pt")))
        yield folder


def steps(page):
    """The blocks that write a file, or that run. tests/test_serving.py runs the Python of serving.md."""
    languages = ("sh",) if page.name == "serving.md" else ("sh", "python")
    return [block for block in blocks(page) if block.file or block.language in languages]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in ONLY_PARSED and steps(page)], ids=page_name
)
def test_a_pages_commands_run(page, inputs):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    # A command may come before the file that it reads. A file that is shown twice changes at its second showing.
    for block in reversed(steps(page)):
        if block.file:
            write(Path(block.file), block.text)
    for block in steps(page):
        if block.file:
            write(Path(block.file), block.text)
        elif block.language == "python":
            run_python(block.text)
        for script, arguments in block.commands:
            run(script, arguments)
