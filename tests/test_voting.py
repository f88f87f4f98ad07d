"""Box voting, and its way from train.py to every back end."""

import json

import numpy as np
import onnx
import pytest

import export
import train
from models import load_model, save_checkpoint
from models.darknet import Darknet
from models.errors import UserError
from models.heads.detection.decode import vote
from models.structures.instances import Instances
from models.surgery.extracting import extract_tasks
from models.surgery.merging import merge_models
from tests.helpers import FIXTURES, ONE_HEAD, TRAINED, TWO_HEADS, build, call, voting_tasks, write
from utils.inference.detector import Detector

PICTURE = FIXTURES / "shapes.png"
SURE, EVEN, NEVER = 30, 0, -30
WINNER = Instances.from_rows(np.float32([[0, 0, 100, 100, 1, 1]]))


def voted(*others):
    """The winner's box, after itself and these (x, y, width, height, objectness, class 0, class 1) have voted."""
    (row,) = vote(WINNER, np.float32([[50, 50, 100, 100, SURE, NEVER, SURE], *others])).to_rows()
    assert row[4:].tolist() == [1, 1]
    return row[:4].tolist()


def with_voting(model, task):
    changed = Darknet(model.graph.edited({model.graph.outputs[task][0]: {"box_voting": 1}}), model.class_names)
    changed.load_state_dict(model.state_dict())
    return changed


def boxes(weights, task, **options):
    return np.array([found.box for found in Detector(weights, tasks=[task], **options)(PICTURE).detections])


def test_a_vote_weighs_its_score_for_the_winners_class():
    assert voted([60, 50, 100, 100, EVEN, SURE, EVEN]) == pytest.approx([2, 0, 102, 100], abs=1e-3)
    assert voted([60, 50, 100, 100, SURE, SURE, NEVER]) == pytest.approx([0, 0, 100, 100], abs=1e-3)


@pytest.mark.parametrize(("width", "right"), [(40, 100), (50, 100), (60, 100 - 40 / 3), (70, 85), (80, 90)])
def test_a_vote_fades_in_with_its_overlap(width, right):
    assert voted([width / 2, 50, width, 100, SURE, NEVER, SURE]) == pytest.approx([0, 0, right, 100], abs=1e-3)


def test_a_box_without_voters_stays():
    np.testing.assert_allclose(vote(WINNER, np.float32([[55, 50, 100, 100, NEVER, SURE, SURE]])).boxes, WINNER.boxes)
    assert vote(WINNER[:0], np.zeros((5, 7), np.float32)).boxes.shape == (0, 4)


@pytest.mark.parametrize("backend", ["torch", "onnx", "openvino"])
def test_only_the_head_with_the_key_votes_in_any_back_end_at_any_threshold(tmp_path, backend):
    save_checkpoint(tmp_path / "a.pt", with_voting(load_model(TRAINED), "round"))
    np.testing.assert_allclose(boxes("a.pt", "angular", backend=backend), boxes(TRAINED, "angular"), atol=0.01)
    found = boxes("a.pt", "round", backend=backend)
    assert 0.1 < abs(found - boxes(TRAINED, "round")).max() < 5
    np.testing.assert_allclose(found, boxes("a.pt", "round", backend="torch", conf_thres=0.01)[: len(found)], atol=0.01)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (ONE_HEAD, [], ["round", "angular"]),
        (ONE_HEAD + "box_voting=1", ["--box-voting", "off"], []),
        (TWO_HEADS + "box_voting=0", [], ["round"]),
    ],
    ids=["default", "flag", "cfg"],
)
def test_training_turns_voting_on_unless_told_otherwise(tmp_path, shapes, text, flags, expected):
    cfg = write(tmp_path / "a.cfg", text)
    assert call(train, "--cfg", cfg, "--data", shapes, "--epochs", 1, "--device", "cpu", "--out", "run", *flags) == 0
    assert voting_tasks(load_model("run/best.pt")) == expected


def test_voting_stays_with_its_head_through_surgery():
    plain = build()
    model = with_voting(plain, "angular")
    merged, _ = merge_models([extract_tasks(model, [task]) for task in reversed(model.tasks)])
    assert voting_tasks(merged) == ["angular"]
    with pytest.raises(UserError, match="different heads for task 'angular'"):
        merge_models([plain, model])


def test_a_darknet_export_has_no_key_that_darknet_lacks(tmp_path):
    save_checkpoint(tmp_path / "a.pt", with_voting(build(), "round"))
    assert call(export, "--weights", "a.pt", "--tasks", "round", "--format", "darknet", "--out", "stock") == 0
    (cfg,) = tmp_path.rglob("*.cfg")
    assert "box_voting" not in cfg.read_text()


def test_an_onnx_file_whose_metadata_does_not_mention_voting_gets_plain_nms():
    assert call(export, "--weights", TRAINED, "--out", "a.onnx") == 0
    model = onnx.load("a.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata.pop("voting")) == []
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "a.onnx")
    np.testing.assert_allclose(boxes("a.onnx", "round"), boxes(TRAINED, "round"), atol=0.01)
