"""A class gets masks or keypoints only if it has had such labels."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import detect
import export
import heads
import multiyolo
from tests.helpers import BRANCHES, TRUNK, build, call, read_jsonl, write
from tests.wedges import wedges, write_rich
from utils.training.setup.choice import ModelChoice, load_base
from utils.training.setup.model import prepare_model

FIELDS = {"masks": "segmentation", "keypoints": "keypoints"}
CFG = TRUNK.replace("[net]", "[net]\nletter_box=1") + "[anchor_free]\nclasses=auto\ntowers=8x1\n"
ANY_SCORE = {"conf_thres": 1e-6, "device": "cpu"}


def dataset(folder, names, **labelled):
    """Wedges of these classes in turn. Each keyword lists the classes that have labels of that field."""
    data = write_rich(Path(folder), FIELDS, 4)
    for file in Path(folder).glob("*.json"):
        document = json.loads(file.read_text())
        document["categories"] = [document["categories"][0] | {"id": n, "name": name} for n, name in enumerate(names)]
        for number, annotation in enumerate(document["annotations"]):
            annotation["category_id"] = number % len(names)
            annotation |= {
                key: [] for field, key in FIELDS.items() if names[number % len(names)] not in labelled[field]
            }
        write(file, document)
    return data


def fields_by_class(model, **options):
    detections = multiyolo.Detector(model, **ANY_SCORE, **options)(wedges(0)[0]).detections
    fields = defaultdict(set)
    for detection in detections:
        fields[detection.label].update(detection.fields)
    return {(label, *sorted(names)) for label, names in fields.items()}


def start_of_run(weights, data, forget=False):
    choice = ModelChoice(weights=str(weights))
    return prepare_model(choice, load_base(choice).read_data([f"pets={data}"]), multiyolo.Settings(forget=forget)).model


@pytest.fixture(scope="module")
def partly(tmp_path_factory):
    """A model, and its data, in which `cat` has masks, `dog` keypoints, and `cow` neither."""
    folder = tmp_path_factory.mktemp("partly")
    data = dataset(folder / "set", ["cow", "cat", "dog"], masks=["cat"], keypoints=["dog"])
    options = {"masks": True, "keypoints": True, "epochs": 1, "device": "cpu", "out": folder / "run"}
    return multiyolo.train(cfg=write(folder / "a.cfg", CFG), data={"pets": data}, **options).last, data


def test_a_class_without_labels_gets_none_in_any_back_end_or_after_surgery(partly):
    expected = {("cow",), ("cat", "masks"), ("dog", "keypoints")}
    assert call(heads, "extract", partly[0], "--tasks", "renamed=pets", "--out", "renamed.pt") == 0
    assert call(heads, "merge", "renamed.pt", partly[0], "--out", "merged.pt") == 0
    assert call(export, "--weights", "merged.pt", "--out", "a.onnx") == 0
    assert fields_by_class("merged.pt") == fields_by_class("merged.pt", tile=64, max_detections=2000) == expected
    assert fields_by_class("a.onnx") == fields_by_class("a.onnx", backend="openvino") == expected


def test_no_writer_gives_such_a_class_any(partly):
    model, data = partly
    multiyolo.validate(model, {"pets": data}, conf_thres=1e-6, out="val", save_json=True)
    results = json.loads(next(Path("val").glob("*.json")).read_text())
    written = {(result["category_id"], *(key for key in FIELDS.values() if key in result)) for result in results}
    assert written == {(0,), (1, "segmentation"), (2, "keypoints")}

    flags = ["--source", data.with_name("0.png"), "--conf-thres", 1e-6, "--save-json", "--save-txt", "--out", "out"]
    assert call(detect, "--weights", model, *flags, "--classes", "dog") == 0
    detections = read_jsonl(Path("out"))[0]["detections"]
    assert detections and not any("mask" in detection for detection in detections)
    # Pose rows stay out of the folder of polygons, though nothing in this image has a mask.
    for folder, columns in (("pets", 5), ("pets.keypoints", 14)):
        assert np.loadtxt(f"out/labels/{folder}/0.txt", ndmin=2).shape == (len(detections), columns)


def test_a_later_run_adds_the_classes_that_it_labels_by_name(partly):
    later = dataset("later", ["hen", "dog", "cow", "cat"], masks=["cow", "cat"], keypoints=[])
    model = start_of_run(partly[0], later)
    assert fields_by_class(model) == {("hen",), ("cow", "masks"), ("cat", "masks"), ("dog", "keypoints")}


@pytest.mark.parametrize(("field", "name"), [("masks", "cat"), ("keypoints", "dog")])
def test_a_branch_is_not_trained_away_from_a_class_unasked(partly, field, name):
    later = dataset("later", ["dog", "cow", "cat"], **{"masks": [], "keypoints": [], field: ["cow"]})
    with pytest.raises(multiyolo.UserError, match=f"forget the {field} of 1 .*: {name}\\..*--forget"):
        start_of_run(partly[0], later)
    assert {("cow", field), (name,)} < fields_by_class(start_of_run(partly[0], later, forget=True))


def test_a_branch_that_serves_none_of_the_new_classes_is_left_out(partly):
    others = dataset("others", ["hen", "cat"], masks=[], keypoints=[])
    model = start_of_run(partly[0], others, forget=True)
    assert list(model.graph.branches) == ["pets/masks"]
    assert fields_by_class(model) == {("hen",), ("cat", "masks")}


@pytest.mark.parametrize(
    "form", [["--nms", "--conf-thres", 0, "--out", "a.onnx"], ["--out", "a.cfg"]], ids=["nms", "darknet"]
)
def test_an_export_of_boxes_alone_has_to_be_asked_for(capsys, form):
    multiyolo.save_checkpoint("model.pt", build(BRANCHES))
    flags = ["--weights", "model.pt", "--tasks", "round", *form]
    assert call(export, *flags) == 2 and not list(Path().glob("a.*"))
    assert "task round would lose its masks" in capsys.readouterr().err
    assert call(export, *flags, "--boxes-only") == 0
    assert fields_by_class(form[-1].replace(".cfg", ".weights")) == {("circle",), ("ring",)}


def test_a_branch_is_not_given_other_points_unasked(partly):
    later = dataset("later", ["cow", "cat", "dog"], masks=["cat"], keypoints=["dog"])
    for file in Path("later").glob("*.json"):
        document = json.loads(file.read_text())
        for category in document["categories"]:
            category["keypoints"] = ["ear", "paw", "tail"]
        write(file, document)
    with pytest.raises(multiyolo.UserError, match=r"would forget keypoints.*--forget"):
        start_of_run(partly[0], later)
    assert start_of_run(partly[0], later, forget=True).description.fields("pets")["keypoints"].names[0] == "ear"


def test_the_pixels_of_a_kept_branch_are_not_changed(partly):
    boxes = dataset("boxes", ["cow", "cat", "dog"], masks=[], keypoints=[])
    with pytest.raises(multiyolo.UserError, match="would change the input of pets/masks, pets/keypoints"):
        multiyolo.train(partly[0], {"pets": boxes}, stretch=True, device="cpu")


def test_a_point_without_labels_is_refused_only_if_it_had_some(partly):
    later = dataset("later", ["cow", "cat", "dog"], masks=["cat"], keypoints=["dog"])
    for file in Path("later").glob("*.json"):
        document = json.loads(file.read_text())
        for annotation in filter(lambda annotation: annotation["keypoints"], document["annotations"]):
            annotation["keypoints"][3:6] = 0, 0, 0
        write(file, document)
    with pytest.raises(multiyolo.UserError, match=r"would forget keypoints.*--forget"):
        start_of_run(partly[0], later)
    multiyolo.save_checkpoint("fewer.pt", start_of_run(partly[0], later, forget=True))
    assert "unlabelled=1\n" in start_of_run("fewer.pt", later).graph.to_text()
