"""The learning rate that train.py chooses when it is given none."""

from dataclasses import replace

import pytest

import train
from models import load_checkpoint, load_model
from tests.helpers import TRAINED, build, call, python, write
from utils.datasets.catalogue import Catalogue
from utils.datasets.records import Task
from utils.training.familiarity import choose_rate, found_share
from utils.training.preparation import ModelChoice
from utils.training.run import start_run
from utils.training.settings import Settings


def saved_rate(folder):
    return load_checkpoint(folder / "last.pt").training["settings"]["lr"]


def test_a_trained_head_finds_its_boxes_and_an_untrained_one_none(shapes):
    data = Catalogue([shapes]).checked()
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


@pytest.mark.parametrize(("dataset", "rate"), [("voc/first10_train.json", 0.001), ("chess", 0.003)])
def test_to_cocos_weights_voc_is_familiar_and_chess_is_not(shared, fastest, dataset, rate):
    run = start_run(ModelChoice(weights=str(fastest)), [str(shared / "data" / dataset)], Settings(), None)
    assert choose_rate(run) == rate
