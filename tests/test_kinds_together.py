"""One model with oriented boxes, attributes, semantic regions, masks and keypoints, through every command."""

import csv
import json
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

import detect
import export
import heads
import multiyolo
import train
import val
from models.surgery.adding import remove_branch
from models.surgery.transfer import transfer_weights
from multiyolo import Detector, load_model
from tests.bars import REGIONS, SIZE, bars, write_bars, write_regions
from tests.helpers import TRUNK, call, conv, read_jsonl, same_outputs, same_weights, write
from tests.wedges import write_rich
from utils.datasets.dataset import Datasets
from utils.inference.video.encoding import H264Writer

CFG = (
    TRUNK.replace("width=64\nheight=64", "width=96\nheight=96\nletter_box=1").removesuffix("[dropout]\n")
    + conv(32, 2, "deep")
    + "[anchor_free]\ntask=bars\nlayers=top,deep\nclasses=1\ntowers=24x3\n"
    + "[anchor_free]\ntask=wedge\nlayers=deep\nclasses=1\ntowers=8x1\n"
    + "[masks]\ntask=wedge\ntowers=8x1\nmaps=4x3\n"
    + "[keypoints]\ntask=wedge\npoints=3\ntowers=8x1\nmaps=none\n"
    + "[semantic]\ntask=land\nlayers=top,middle\nclasses=auto\nmaps=8x1,up,+,8x3\n"
)
PICTURE, TRUE_REGIONS, TRUE_BARS = bars(102)


pytestmark = pytest.mark.usefixtures("no_plots_in_module")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    wedges = write_rich(folder / "wedges", ["masks", "keypoints"], count=4)
    return {"bars": write_bars(folder / "bars"), "land": write_regions(folder / "land"), "wedge": wedges}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {
        "epochs": 20,
        "val_every": 20,
        "lr": 0.015,
        "batch_size": 8,
        "cache": True,
        "hue": 0,
        "cross_task": False,
    }
    cfg = write(folder / "a.cfg", CFG)
    return multiyolo.train(
        cfg=cfg, data=data, oriented=["bars"], object_attributes=["bars"], device="cpu", out=folder / "run", **options
    )


def as_flags(data):
    return ["--data", *(f"{task}={path}" for task, path in data.items())]


def found_bars(result):
    """The best detection on the left, and on the right."""
    found = [found for found in result.detections if found.task == "bars"]
    return [next(bar for bar in found if (bar.box[0] + bar.box[2] > SIZE[0]) == is_right) for is_right in (False, True)]


def overlap(corners, rectangle):
    shared = cv2.intersectConvexConvex(np.float32(corners), cv2.boxPoints(rectangle))[0]
    return shared / (cv2.contourArea(np.float32(corners)) + np.prod(rectangle[1]) - shared)


def test_each_kind_is_learnt(run):
    assert run.scores["bars"]["AP50"] > 90
    assert run.scores["bars"].parts["colour"]["accuracy"] == 100
    assert run.scores["land"]["mIoU"] > 85
    assert {"mask_AP", "keypoint_AP"} <= set(run.scores["wedge"])


def test_an_export_gives_the_checkpoints_answers_in_every_back_end(run):
    assert call(export, "--weights", run.last, "--out", "model.onnx") == 0
    expected = Detector(run.last, backend="torch")(PICTURE)
    for backend in ("onnx", "openvino"):
        result = Detector("model.onnx", backend=backend)(PICTURE)
        assert (np.asarray(result.regions["land"]) == np.asarray(expected.regions["land"])).mean() > 0.999
        for ours, theirs in zip(found_bars(result), found_bars(expected), strict=True):
            np.testing.assert_allclose(ours.corners, theirs.corners, atol=0.05)
            assert ours.attributes["colour"] == pytest.approx(theirs.attributes["colour"], abs=1e-3)


def test_int8_keeps_the_answers(run, data):
    assert call(export, "--weights", run.last, "--int8", *as_flags(data), "--out", "int8.onnx") == 0
    result = Detector("int8.onnx")(PICTURE)
    assert (np.asarray(result.regions["land"]) == TRUE_REGIONS).mean() > 0.9
    for found, (rectangle, colour) in zip(found_bars(result), TRUE_BARS, strict=True):
        assert overlap(found.corners, rectangle) > 0.5
        assert found.attributes["colour"].label == colour


def test_detects_files_are_in_the_pixels_of_the_source(run):
    Image.fromarray(PICTURE).resize((SIZE[0] * 3, SIZE[1] * 3)).save("large.png")
    files = ["--save-json", "--save-csv", "--save-txt"]
    assert (
        call(detect, "--weights", run.last, "--source", "large.png", "--tasks", "bars", "land", *files, "--out", "o")
        == 0
    )
    (line,) = read_jsonl(Path("o"))
    rows = list(csv.DictReader(Path("o/detections.csv").read_text("utf-8-sig").splitlines()))
    assert [row["colour"] for row in rows[:-1]] == [
        found["attributes"]["colour"]["label"] for found in line["detections"]
    ]
    for rectangle, colour in TRUE_BARS:
        found = max(line["detections"], key=lambda found: overlap(np.divide(found["corners"], 3), rectangle))
        corners = np.array(found["corners"])
        assert overlap(corners / 3, rectangle) > 0.5
        assert found["box"] == pytest.approx([*corners.min(0), *corners.max(0)], abs=0.02)
        assert found["attributes"]["colour"]["label"] == colour

    masks = np.stack([coco.decode(line["regions"]["land"][name]) for name in REGIONS])
    assert (masks.sum(0) == 1).all()
    assert (masks.argmax(0)[1::3, 1::3] == TRUE_REGIONS).mean() > 0.93
    (written,) = Path("o").rglob("land/*.png")
    assert (np.asarray(Image.open(written)) == masks.argmax(0)).all()


def test_a_video_is_drawn_and_its_counts_are_split_by_an_attribute(run):
    with closing(H264Writer(Path("clip.mp4"), PICTURE, 4)) as video:
        for frame in range(8):
            video.write(PICTURE, frame / 4)
    flags = ["--weights", run.last, "--source", "clip.mp4", "--track", "--count-zone", "0,0,95,0,95,71,0,71"]
    assert call(detect, *flags, "--count-by", "colour", "--out", "o") == 0
    counts = Path("o/counts.csv").read_text("utf-8-sig")
    assert all(f"bar colour={colour}" in counts for _, colour in TRUE_BARS)
    assert Path("o/clip.mp4").stat().st_size > 1000
    assert call(detect, *flags, "--count-by", "color", "--out", "refused") == 2


def test_pick_writes_every_kind_as_cvat_reads_it(run):
    Image.fromarray(PICTURE).save("a.png")
    assert call(detect, "--weights", run.last, "--source", "a.png", "--pick", 1, "--conf-thres", 0.1, "--out", "p") == 0
    result = Detector(run.last, conf_thres=0.1)("a.png")
    image = ElementTree.parse("p/annotations.xml").find("image")
    declared = {label["name"]: label for label in json.loads(Path("p/labels.json").read_text())}
    assert {shape.get("label") for shape in image} <= declared.keys()
    for box in image.iterfind("box[attribute]"):
        choices = {each["name"]: each["values"] for each in declared[box.get("label")]["attributes"]}
        assert all(value.text in choices[value.get("name")] for value in box)

    regions = np.full(SIZE[::-1], -1)
    labels = ["sky", "ground", "land/bar"]  # The task `bars` has a class `bar` too.
    for shape in (shape for shape in image.iterfind("mask") if shape.get("label") in labels):
        left, top, width, height = (int(shape.get(key)) for key in ("left", "top", "width", "height"))
        runs = list(map(int, shape.get("rle").split(",")))
        pixels = np.repeat(np.arange(len(runs)) % 2, runs).reshape(height, width) > 0
        regions[top : top + height, left : left + width][pixels] = labels.index(shape.get("label"))
    assert np.array_equal(regions, result.regions["land"])

    asked = dict.fromkeys(("corners", "attributes"), ())
    (sample,) = Datasets(["p/annotations.xml"], training=False, fields=asked, as_written=True).checked().val
    read = sample.objects.scaled(SIZE)
    for bar in found_bars(result):
        gaps = [np.linalg.norm(corners[:, None] - bar.corners, axis=2).min(0).max() for corners in read.corners]
        assert np.nanmin(gaps) < 0.05
        stated = read.attributes[np.nanargmin(gaps)]
        assert {name: stated[name].label for name in stated} == {n: v.label for n, v in bar.attributes.items()}


def test_val_scores_each_and_reports_the_attributes_confusions(run, data):
    assert call(val, "--weights", run.last, *as_flags(data), "--save-json", "--out", "v") == 0
    rows = {(row["task"], row["class"]): row for row in csv.DictReader(Path("v/metrics.csv").read_text().splitlines())}
    assert float(rows["land", "all"]["mIoU"]) == pytest.approx(run.scores["land"]["mIoU"], abs=0.1)
    assert float(rows["bars", "all"]["AP50"]) == pytest.approx(run.scores["bars"]["AP50"], abs=0.1)
    assert {("land", "sky"), ("bars/colour", "red")} <= rows.keys()
    page = Path("v/report.html").read_text("utf-8")
    assert all(word in page for word in ("colour", "blue", "mIoU", "ground"))


def test_heads_are_listed_extracted_and_merged_unchanged(run, capsys):
    assert call(heads, "list", run.last) == 0
    assert "bars (with attributes)" in capsys.readouterr().out
    assert call(heads, "extract", run.last, "--tasks", "land", "--out", "land.pt") == 0
    assert call(heads, "extract", run.last, "--tasks", "bars", "--out", "bars.pt") == 0
    assert call(heads, "merge", "bars.pt", "land.pt", "--out", "both.pt") == 0
    assert all(same_outputs(load_model("both.pt"), load_model(run.last), task) for task in ("bars", "land"))
    assert found_bars(Detector("both.pt")(PICTURE))[0].attributes["colour"].label == TRUE_BARS[0][1]


def test_fusing_teaches_each_kind_without_labels(run, data):
    for task in ("bars", "land"):
        assert call(heads, "extract", run.last, "--tasks", task, "--out", f"{task}.pt") == 0
    images = [str(data["land"].parent / "images/train")]
    scored = {task: data[task] for task in ("bars", "land")}
    fused = multiyolo.fuse(
        ["bars.pt", "land.pt"], images, "fused.pt", data=scored, steps=20, batch_size=8, hue=0, device="cpu"
    )
    assert fused.scores["bars"]["AP50"] > 80
    assert fused.scores["bars"].parts["colour"]["accuracy"] == 100
    assert fused.scores["land"]["mIoU"] > 80


def test_attributes_are_added_to_a_frozen_detector(run, data):
    plain = multiyolo.train(run.last, {"bars": data["bars"]}, epochs=1, overfit=2, device="cpu")
    graph = remove_branch(plain.model.graph, "bars", "attributes")
    detector = multiyolo.Darknet(graph, plain.model.class_names)
    transfer_weights(plain.model, detector)
    multiyolo.save_checkpoint("detector.pt", detector)
    flags = ["--object-attributes", "--freeze", "detector", "--epochs", 6, "--val-every", 6, "--out", "added"]
    assert call(train, "--weights", "detector.pt", "--data", f"bars={data['bars']}", *flags) == 0
    assert same_outputs(load_model("added/last.pt"), detector, "bars")
    assert multiyolo.validate("added/last.pt", {"bars": data["bars"]})["bars"]["attribute_accuracy"] > 90


def test_a_stopped_run_resumes_exactly(run, data):
    def on_epoch(trainer, row):
        raise ZeroDivisionError

    options = {
        "epochs": 2,
        "val_every": 2,
        "epoch_steps": 2,
        "mosaic": 0.5,
        "mixup": 0.3,
        "rotate": 20,
        "device": "cpu",
    }
    whole = multiyolo.train(run.last, data, out="whole", **options)
    with pytest.raises(ZeroDivisionError):
        multiyolo.train(run.last, data, out="broken", callbacks=[on_epoch], **options)
    assert same_weights(multiyolo.train(resume="broken", device="cpu").last, whole.last)


def test_check_draws_every_kind_of_label(run, data):
    assert call(train, "--check", "--weights", run.last, *as_flags(data), "--out", "checked") == 0
    assert list(Path("checked").glob("*.jpg"))


@pytest.mark.parametrize("task", ["bars", "land"])
def test_an_export_with_nms_says_why_it_cannot_be(run, task, capsys):
    assert call(export, "--weights", run.last, "--tasks", task, "--nms", "--out", "a.onnx") == 2
    assert task in capsys.readouterr().err
    assert not Path("a.onnx").exists()
