"""Where heads branch by default and with `--branch-at`, and how much each then weighs."""

from pathlib import Path

import pytest
import torch

import heads
import multiyolo
import train
from models.errors import UserError
from tests.bars import write_regions
from tests.helpers import ONE_HEAD, TRUNK, build, call, pictures, write
from utils.datasets.dataset import Datasets
from utils.datasets.loading.sampler import TaskSampler
from utils.training.builders import task_weights
from utils.training.settings import Settings
from utils.training.setup.choice import ModelChoice, load_base
from utils.training.setup.model import prepare_model

pytestmark = pytest.mark.usefixtures("no_plots_in_module")


@pytest.fixture(scope="module")
def data(shapes):
    return [f"{task}={shapes.parent / name}" for task, name in (("a", "round"), ("b", "angular"), ("c", "round"))]


def start(data, *branch_at, text=ONE_HEAD, **choices):
    base = build(text, {})
    choice = ModelChoice(weights=base, branch_at=branch_at, **choices)
    return base, prepare_model(choice, load_base(choice).read_data(data), Settings(refit=False)).model


def in_common(model, first, second):
    return len(model.graph.paths[first] & model.graph.paths[second] & model.layers_with_weights())


@pytest.mark.parametrize(
    ("branch_at", "expected"),
    [
        (["c=0"], (4, 1, 1)),
        (["top", "c=middle"], (3, 2, 2)),
        (["0", "a=top", "c=top"], (1, 3, 1)),
        (["a=0", "b=middle", "c=top"], (1, 1, 2)),
    ],
)
def test_two_tasks_share_the_layers_up_to_the_earlier_of_their_branches(data, branch_at, expected):
    base, model = start(data, *branch_at)
    assert (in_common(model, "a", "b"), in_common(model, "a", "c"), in_common(model, "b", "c")) == expected
    for task in "abc":  # The classes are new, so the boxes and objectness are compared.
        torch.testing.assert_close(model.eval()(pictures())[task][0][..., :5], base(pictures())["default"][0][..., :5])


def test_a_semantic_head_branches_too(data):
    text = TRUNK + "[anchor_free]\nlayers=middle,top\nclasses=2\ntowers=8x1\n"
    _, model = start([*data[:2], f"land={write_regions(Path('land'))}"], "land=middle", text=text)
    assert (in_common(model, "a", "b"), in_common(model, "a", "land")) == (3, 2)


def test_by_default_each_dense_task_of_an_imported_model_gets_a_neck_and_a_classifier_none(shared, data, shapes):
    base = multiyolo.load_model(shared / "onnx/yolox_nano.onnx")
    images = sorted(shapes.parent.glob("round/images/train/*"))
    table = write(Path("sky.csv"), "image,sky\n" + "".join(f"{path},{n % 2}\n" for n, path in enumerate(images)))
    data = [f"sky={table}", *data[:2], f"land={write_regions(Path('land'))}"]

    def forks(**choices):
        choice = ModelChoice(weights=base, **choices)
        graph = prepare_model(choice, load_base(choice).read_data(data), Settings(img_size=64)).model.graph
        return [graph.reference(max(graph.paths["a"] & graph.paths[task])) for task in ("sky", "b", "land")]

    assert forks() == ["p5", "stride32", "stride32"]
    assert forks(branch_at=["p5"]) == ["p5"] * 3
    assert forks(branch_at=["b=p5"]) == ["p5", "p5", "stride32"]


def test_regions_weigh_by_their_images_as_boxes_do(data):
    datasets = Datasets([data[0], f"land={write_regions(Path('land'))}"]).checked()
    counts = [sum(sample.is_labelled(task) for sample in datasets.train) for task in (0, 1)]
    weights = task_weights(datasets.tasks, TaskSampler(datasets.train, 4, 0), by_size=True)
    assert counts[0] != counts[1] and list(weights.values()) == pytest.approx([2 * n / sum(counts) for n in counts])


@pytest.mark.parametrize(
    ("branch_at", "message"),
    [
        (["d=top"], "names 'd', which is no task"),
        (["a=tops"], "no layer 'tops'.*Did you mean 'top'"),
        (["a=top", "a=0"], "both top and 0 for task a"),
        (["top", "0"], "both top and 0 for all tasks"),
        (["old=0"], "cannot move old"),
    ],
)
def test_mistakes_are_named(data, branch_at, message):
    with pytest.raises(UserError, match=message):
        start(data, *branch_at, keep_base="old")


def test_commands_and_python_take_it_and_a_model_may_follow_the_flag(data):
    multiyolo.save_checkpoint("one.pt", build(ONE_HEAD, {}))
    assert call(heads, "add", "--data", *data, "--out", "added.pt", "--branch-at", "top", "c=0", "one.pt") == 0
    flags = "--weights", "one.pt", "--data", *data, "--epochs", 1, "--device", "cpu", "--out", "run"
    assert call(train, *flags, "--branch-at", "top", "--branch-at", "c=0") == 0
    run = multiyolo.train("one.pt", data, epochs=1, device="cpu", branch_at={"a": "top", "b": "top", "c": 0})
    for model in (multiyolo.load_model("added.pt"), multiyolo.load_model("run/last.pt"), run.model):
        assert (in_common(model, "a", "b"), in_common(model, "a", "c")) == (3, 1)
    fuse = heads.parse(["fuse", "--unlabelled", "x", "--out", "f.pt", "--branch-at", "p3", "a=yolox-nano", "b.pt"])
    assert (fuse.branch_at, fuse.weights) == (["p3"], ["a=yolox-nano", "b.pt"])
