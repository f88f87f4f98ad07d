"""The learning rates that train.py chooses when it is given none."""

from dataclasses import replace

import pytest
from PIL import Image

import train
from models import Darknet, load_checkpoint, load_model
from models.surgery.adding import add_branch
from tests.helpers import TRAINED, build, call, python, write
from utils.datasets.dataset import Datasets
from utils.datasets.generated import write_datasets
from utils.datasets.records import Task
from utils.training.run.state import start_run
from utils.training.settings import Settings
from utils.training.setup.model import ModelChoice
from utils.training.starting_rates import choose_rate, choose_trunk_factor, found_share


def saved_rate(folder):
    return load_checkpoint(folder / "last.pt").training["settings"]["lr"]


def test_a_trained_head_finds_its_boxes_and_an_untrained_one_none(shapes):
    data = Datasets([shapes]).checked()
    assert found_share(load_model(TRAINED), data, 0) > 0.8
    assert found_share(build(), data, 0) == 0


@pytest.mark.parametrize(
    ("flags", "rate"),
    [([], 0.001), (["--fresh-classes"], 0.001), (["--lr", 0.003], 0.003), (["--hyp", "hyp.yaml"], 0.003)],
)
def test_familiar_data_lowers_the_rate_unless_one_is_given(tmp_path, shapes, flags, rate):
    write(tmp_path / "hyp.yaml", "lr: 0.003")
    assert call(train, "--weights", TRAINED, "--data", shapes, "--epochs", 1, "--out", "run", *flags) == 0
    assert saved_rate(tmp_path / "run") == rate
    assert call(train, "--resume", "run", "--epochs", 2) == 0
    assert saved_rate(tmp_path / "run") == rate


def test_several_ranks_take_the_rate_that_the_first_chose(tmp_path, shapes):
    flags = ["--data", shapes, "--epochs", 1, "--device", "cpu,cpu", "--out", tmp_path / "run"]
    assert python("train.py", "--weights", TRAINED, *flags).stdout.count("so lr is 0.001") == 1
    assert saved_rate(tmp_path / "run") == 0.001


def test_one_unfamiliar_task_or_a_classifier_keeps_the_full_rate(shapes):
    run = start_run(ModelChoice(weights=str(TRAINED)), [str(shapes)], Settings(), None)
    tasks = [*run.data.tasks, Task("light", ["dim", "bright"], classifies=True)]
    assert choose_rate(replace(run, data=replace(run.data, tasks=tasks))) == 0.003
    run.model.yolo_layers("angular")[0].anchors *= 3
    assert choose_rate(run) == 0.003


def test_the_trunk_speeds_up_only_if_every_head_is_pretrained_and_misses_its_boxes(shapes):
    run = start_run(ModelChoice(weights=str(TRAINED)), [str(shapes)], Settings(), None)
    for task, factor in (("angular", 0.17), ("round", 1)):
        run.model.yolo_layers(task)[0].anchors *= 3
        assert choose_trunk_factor(run) == factor
    with_a_new_layer = replace(run, pretrained=run.pretrained - {max(run.pretrained)})
    with_a_kept_head = replace(run, data=replace(run.data, tasks=run.data.tasks[:1]))
    assert choose_trunk_factor(with_a_new_layer) == choose_trunk_factor(with_a_kept_head) == 0.17


@pytest.mark.parametrize(("hyp", "factor"), [("flip: 0", 1), ("trunk_lr_factor: 0.17", 0.17)])
def test_unfamiliar_data_speeds_up_the_trunk_unless_its_rate_is_given(tmp_path, hyp, factor):
    data = write_datasets(tmp_path / "blank", train=8, val=2, side=64)
    for image in (tmp_path / "blank").rglob("*.jpg"):
        Image.new("RGB", Image.open(image).size, "grey").save(image)
    flags = ["--data", data, "--epochs", 1, "--hyp", write(tmp_path / "hyp.yaml", hyp), "--out", "run"]
    assert call(train, "--weights", TRAINED, *flags) == 0
    assert load_checkpoint(tmp_path / "run/last.pt").training["settings"]["trunk_lr_factor"] == factor


@pytest.mark.parametrize(("dataset", "rates"), [("voc/first10_train.json", (0.001, 0.17)), ("chess", (0.003, 1))])
def test_to_cocos_weights_voc_is_familiar_and_chess_is_not(shared, fastest, dataset, rates):
    run = start_run(ModelChoice(weights=str(fastest)), [str(shared / "data" / dataset)], Settings(), None)
    assert (choose_rate(run), choose_trunk_factor(run)) == rates


def test_new_keypoints_make_any_task_unfamiliar_and_new_masks_do_not(shapes):
    def rates(field, anchors):
        run = start_run(ModelChoice(weights=str(TRAINED)), [str(shapes)], Settings(), None)
        model = Darknet(
            add_branch(add_branch(run.model.graph, "round", field), "angular", field), run.model.class_names
        )
        model.load_state_dict(run.model.state_dict(), strict=False)
        for task in model.tasks:
            model.yolo_layers(task)[0].anchors *= anchors
        return choose_rate(replace(run, model=model)), choose_trunk_factor(replace(run, model=model))

    assert [rates("masks", 1), rates("masks", 3), rates("keypoints", 1)] == [(0.001, 0.17), (0.003, 1), (0.003, 1)]
