import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import multiyolo
from models import UserError, load_checkpoint, save_checkpoint
from models.graph.description import Description
from tests.helpers import FIXTURES, TRAINED, WITH_CLASSIFIER, build, same_outputs, saved, write
from utils.datasets.generated import write_datasets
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


def stopped_run(name):
    """A run of 3 epochs on `shapes`, from TRAINED, that a release saved one step into its second epoch."""
    return write(Path("stopped/last.pt"), (FIXTURES / f"{name}.pt").read_bytes()).parent


@pytest.mark.parametrize("name", ["format-1-first-run", "format-1-run", "format-2-run"])
def test_a_run_stored_in_any_format_ends_as_an_unbroken_one(shapes, name, capsys):
    resumed = multiyolo.train(resume=stopped_run(name), data=shapes, device="cpu")
    assert "have changed" not in capsys.readouterr().err
    unbroken = multiyolo.train(TRAINED, shapes, epochs=3, lr=0.003, trunk_lr_factor=0.17, device="cpu")
    torch.testing.assert_close(saved(resumed.last)["weights"], saved(unbroken.last)["weights"], rtol=0, atol=1e-4)
    assert saved(resumed.last)["format_version"] == 2
    for row in resumed.history[1:]:
        terms = [value for column, value in row.items() if column.startswith("round/") and column.endswith("_loss")]
        assert row["round/loss"] == pytest.approx(sum(terms))
    # The first format logged no terms, so the means of its unfinished epoch start again.
    for epoch in (0, 2) if "first" in name else (0, 1, 2):
        assert resumed.history[epoch]["round/loss"] == pytest.approx(unbroken.history[epoch]["round/loss"], rel=1e-3)


def test_a_run_of_the_first_format_goes_on_under_todays_settings_and_split(tmp_path):
    contents = torch.load(last := stopped_run("format-1-first-run") / "last.pt")
    del contents["training"]["settings"]["score_gain"]
    torch.save(contents, last)
    more_images = write_datasets(tmp_path / "data", train=40, val=4, side=64)
    resumed = multiyolo.train(resume=last.parent, data=more_images, device="cpu")
    training = saved(resumed.last)["training"]
    assert training["settings"]["score_gain"] == multiyolo.Settings().score_gain
    assert (len(resumed.history), training["progress"]["step"]) == (3, 3 * 5)


def test_the_first_onnx_metadata_describes_the_same_model():
    description = build(WITH_CLASSIFIER.replace("task=round", "task=round\nbox_voting=1")).description
    first_keys = ("preprocessing", "class_names", "classifiers", "voting")
    assert Description.from_metadata({key: description.to_metadata()[key] for key in first_keys}) == description


def test_a_run_finds_data_that_it_was_resumed_with_from_any_folder(shapes, tmp_path, monkeypatch):
    folder = stopped_run("format-2-run").absolute()
    monkeypatch.chdir(shapes.parent)
    multiyolo.train(resume=folder, data="data.yaml", device="cpu")
    monkeypatch.chdir(tmp_path)
    assert len(multiyolo.train(resume=folder, epochs=4, device="cpu").history) == 4
