import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

import detect
import export
import multiyolo
from models import UserError, load_checkpoint, save_checkpoint
from models.graph.description import Description
from tests.helpers import BRANCHES, FIXTURES, TRAINED, WITH_CLASSIFIER, build, call, same_outputs, saved, write
from utils.datasets.generated import write_datasets
from utils.images import read_image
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
    torch.save({**torch.load(TRAINED), "format_version": 7}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="format 7.*Upgrade multiyolo"):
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


def shift_in_hsv(image, settings, rng):
    """The colour augmentation of the stored runs. An unbroken run can only equal them if it sees the same pixels."""
    (hue, saturation, brightness), levels = rng.uniform(-1, 1, 3), np.arange(256)
    columns = (
        (levels + round(hue * settings.hue * 180)) % 180,
        levels * (1 + settings.saturation) ** saturation,
        levels * (1 + settings.brightness) ** brightness,
    )
    table = np.stack(columns, axis=-1).clip(0, 255).round().astype(np.uint8)[None]
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)


@pytest.mark.parametrize("name", ["format-1-first-run", *(f"format-{version}-run" for version in range(1, 7))])
def test_a_run_stored_in_any_format_ends_as_an_unbroken_one(shapes, name, capsys, monkeypatch):
    monkeypatch.setattr("utils.datasets.loading.augmentation._shift_colours", shift_in_hsv)
    resumed = multiyolo.train(resume=stopped_run(name), data=shapes, device="cpu")
    assert "have changed" not in capsys.readouterr().err
    unbroken = multiyolo.train(TRAINED, shapes, epochs=3, lr=0.003, trunk_lr_factor=0.17, device="cpu")
    torch.testing.assert_close(saved(resumed.last)["weights"], saved(unbroken.last)["weights"], rtol=0, atol=1e-4)
    assert saved(resumed.last)["format_version"] == 6
    training = saved(resumed.last)["training"]
    assert training["settings"]["classify_gain"] == (20 if "6" in name else 1)
    assert "6" not in name or training["learner"]["diagnosis"]["steps"] == list(range(1, 7))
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


@pytest.mark.parametrize("suffix", ["pt", "onnx"])
def test_format_2_keeps_its_tiles_and_the_classes_of_its_branches(suffix):
    """The json holds what the release that wrote both files found in this image."""
    labels, fields, boxes = zip(*json.loads((FIXTURES / "format-2-tiled.json").read_text()), strict=True)
    image = np.tile(read_image(FIXTURES / "shapes.png"), (2, 2, 1))
    detections = Detector(FIXTURES / f"format-2-tiled.{suffix}", conf_thres=0.5, device="cpu")(image).detections
    assert len(detections) == len(boxes)
    for detection in detections:
        (row,) = np.flatnonzero(abs(np.subtract(boxes, detection.box)).max(1) < 0.02)
        assert (detection.label, sorted(detection.fields)) == (labels[row], fields[row])


@pytest.mark.parametrize("share", [0, 0.0001, 0.5, 0.999])
@pytest.mark.parametrize("name", ["a.pt", "a.onnx", "a.weights"])
def test_a_truncated_model_is_named_with_the_cause(capsys, name, share):
    if name == "a.weights":
        assert call(export, "--weights", TRAINED, "--tasks", "round", "--out", name) == 0
    else:
        shutil.copy(FIXTURES / f"format-2-tiled{Path(name).suffix}", name)
    os.truncate(name, int(share * os.path.getsize(name)))
    assert call(detect, "--weights", name, "--source", FIXTURES / "shapes.png") == 2
    error = capsys.readouterr().err
    assert error.startswith(f"Error: {name} ") and ("truncated" if share else "is empty") in error
    assert "Ultralytics" not in error


def test_an_export_of_a_newer_format_or_without_its_last_metadata_is_refused():
    multiyolo.export_onnx(build(BRANCHES), "a.onnx")
    model = onnx.load("a.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    del metadata["riders"]
    for changes, message in (({}, "truncated or edited"), ({"format_version": "7"}, "Upgrade multiyolo")):
        onnx.helper.set_model_props(model, metadata | changes)
        onnx.save(model, "a.onnx")
        with pytest.raises(UserError, match=message):
            Detector("a.onnx", device="cpu")
