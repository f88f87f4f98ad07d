import json
import os

import numpy as np
import pytest
import torch

from models import UserError, load_checkpoint, save_checkpoint
from tests.helpers import FIXTURES, TRAINED, WITH_CLASSIFIER, build, same_outputs, write
from utils.inference.detector import Detector


def test_format_1_always_gives_the_same_detections():
    expected = json.loads((FIXTURES / "format-1.json").read_text())["detections"]
    found = Detector(TRAINED, device="cpu")(FIXTURES / "shapes.png").detections
    assert [(one.task, one.label) for one in found] == [(one["task"], one["label"]) for one in expected]
    np.testing.assert_allclose([one.box for one in found], [one["box"] for one in expected], atol=0.02)
    np.testing.assert_allclose([one.score for one in found], [one["score"] for one in expected], atol=1e-4)
    assert {one.label for one in found} == {"circle", "ring", "square", "triangle"}


def test_a_checkpoint_holds_the_whole_model(tmp_path):
    model = build(WITH_CLASSIFIER)
    save_checkpoint(tmp_path / "a.pt", model)
    loaded = load_checkpoint(tmp_path / "a.pt").model
    assert loaded.description == model.description
    assert all(same_outputs(loaded, model, task) for task in model.tasks)


def test_a_newer_format_is_refused(tmp_path):
    torch.save({**torch.load(TRAINED), "format_version": 3}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="format 3.*Upgrade multiyolo"):
        load_checkpoint(tmp_path / "a.pt")


def test_loading_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "cfg": MakesAFolder()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="never loaded"):
        load_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused(tmp_path):
    torch.save(build().state_dict(), tmp_path / "state.pt")
    torch.save({**torch.load(TRAINED), "weights": {}}, tmp_path / "hollow.pt")
    write(tmp_path / "cut.pt", TRAINED.read_bytes()[:5000])
    for name in ("state.pt", "hollow.pt", "cut.pt"):
        with pytest.raises(UserError, match=name):
            load_checkpoint(tmp_path / name)
