"""Choosing classes and thresholds, and what can be done with a result."""

import csv
import gc
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import supervision
from PIL import Image

import detect
from multiyolo import Detection, Detector, Result, UserError
from tests.helpers import BRANCHES, FIXTURES, NAMES, TRAINED, build, call, read_jsonl, write, write_clip
from utils.images import read_image
from utils.inference.class_filter import format_thresholds

PICTURE = FIXTURES / "shapes.png"
ODD = {"round": ["=1+1", "a/b: no"], "angular": ["007", "Traffic Light"], "light": NAMES["light"]}


@pytest.fixture(scope="module")
def everything():
    return Detector(build(BRANCHES, ODD), conf_thres=1e-5, max_detections=5000)(PICTURE)


@pytest.mark.parametrize("name", ["round/=1+1", "a/b: no", "round/a/b: no", "traffic_light", "angular/007"])
def test_a_class_is_picked_before_the_cap(everything, name):
    found = Detector(build(BRANCHES, ODD), conf_thres=1e-5, classes=[name], max_detections=3)(PICTURE)
    (label,) = {one.label for one in found.detections}
    assert name.replace("_", " ").endswith(label.lower()) and found.attributes == everything.attributes
    assert found.detections == [one for one in everything.detections if one.label == label][:3]


def test_thresholds_go_above_and_below_the_default_and_survive_a_file(everything, tmp_path):
    middle = {
        name: float(np.median([one.score for one in everything.detections if one.label == name]))
        for name in ("007", "=1+1")
    }
    given = {"angular": {"007": middle["007"]}, "round": {"=1+1": middle["=1+1"], "a/b: no": 1.0}}
    file = write(tmp_path / "a.yaml", format_thresholds(given))
    for thresholds, default in ((given, 0.9), (file, 1e-5)):
        floors = middle | {"a/b: no": 1, "Traffic Light": default}
        found = Detector(build(BRANCHES, ODD), conf_thres=default, thresholds=thresholds, max_detections=5000)(PICTURE)
        assert found.detections and found.detections == [
            one for one in everything.detections if one.score > floors[one.label]
        ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rond: {circle: 0.5}", ":1: the model has no task 'rond'. Did you mean 'round'?"),
        ("round:\n  square: 0.5", ":2: task 'round' has no class 'square'"),
        ("round:\n  ring: 0.1\n  circle: 50", ":3: the threshold of 'circle' must be a number from 0 to 1"),
        ("round: {ring: [1]}", "must be a number"),
        ("round: 0.5", "must map each"),
        ("[1, 2]", "key: value"),
    ],
)
def test_a_bad_thresholds_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match="^--thresholds: .*a.yaml") as error:
        Detector(TRAINED, thresholds=write(tmp_path / "a.yaml", text))
    assert message in str(error.value)


def test_csv_crops_and_scores_say_what_the_json_says(tmp_path):
    flags = ["--save-json", "--save-csv", "--save-crops", "--save-conf", "--out", "out"]
    Image.open(PICTURE).save("a.png")
    assert call(detect, "--weights", TRAINED, "--source", "a.png", write_clip("b.mp4", 2), *flags) == 0
    lines = read_jsonl(tmp_path / "out")
    rows = [
        (row["source"], int(row["frame"]), row["label"], float(row["score"]), float(row["x2"]))
        for row in csv.DictReader(Path("out/detections.csv").read_text().splitlines())
    ]
    assert rows == [
        (line["source"], line["frame"], one["label"], one["score"], one["box"][2])
        for line in lines
        for one in line["detections"]
    ]
    assert len(list(Path("out/crops").rglob("*.jpg"))) == len(rows) > 3
    result = Detector(TRAINED)("a.png")
    for number, (one, pixels) in enumerate(zip(result.detections, result.crops(), strict=True)):
        assert abs(read_image(f"out/crops/{one.task}/{one.label}/a_{number}.jpg") - pixels.astype(int)).mean() < 12
    np.testing.assert_allclose(
        np.loadtxt("out/labels/round/a.txt", ndmin=2)[:, 5], result.objects("round").scores, atol=1e-5
    )


def test_odd_names_stay_text_in_the_csv_and_within_the_folder():
    folder = Detector(build(BRANCHES, ODD | {"angular": ["..", "../x"]}), conf_thres=1e-5).save(
        PICTURE, "out", save_csv=True, save_crops=True
    )
    labels = {row["label"] for row in csv.DictReader((folder / "detections.csv").read_text().splitlines())}
    assert labels - set(NAMES["light"]) == {"'=1+1", "a/b: no", "..", "../x"} and len(labels) == 5
    assert len({path.parent for path in Path().rglob("*.jpg")}) == len(list(folder.glob("crops/*/*"))) == 4


def test_a_result_draws_and_shows_itself_whatever_it_was_given():
    detector, pixels = Detector(TRAINED), read_image(PICTURE)
    expected = read_image(detector.save(PICTURE) / "shapes.png")
    (streamed,) = detector.stream(PICTURE)
    results = [
        streamed,
        detector(PICTURE),
        detector(pixels.copy()),
        detector(pixels[..., ::-1], bgr=True),
        *detector([Image.open(PICTURE)]),
    ]
    for result in (*results, pickle.loads(pickle.dumps(results[1]))):
        assert np.array_equal(result.draw(), expected) and (expected != pixels).any()
        assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (result.width, result.height)
    assert np.array_equal(streamed.draw(pixels[..., ::-1], bgr=True), expected[..., ::-1])
    frame = next(detector.stream(write_clip("a.mp4", 1)))
    assert frame._repr_jpeg_() is None and pickle.loads(pickle.dumps(results[2])) == results[2]
    with pytest.raises(UserError, match="images=True"):
        frame.draw()


def test_kept_results_do_not_keep_their_frames():
    detector, results, frames = Detector(TRAINED), [], []
    for _ in range(30):
        results.append(detector(frame := np.zeros((2000, 2000, 3), np.uint8)))
        frames.append(weakref.ref(frame))
    gc.collect()
    assert sum(frame() is not None for frame in frames) <= 11


def test_supervision_gets_every_field(everything):
    found, angular = everything.to_supervision(), everything.to_supervision("angular")
    assert len(found) == len(everything.detections) and angular.mask is None and found.tracker_id is None
    assert dict(zip(found.class_id, found["class_name"], strict=True)) == dict(enumerate(ODD["round"] + ODD["angular"]))
    assert np.array_equal(found.mask[0], np.asarray(everything.detections[0].mask))
    assert np.array_equal(angular.xyxy, everything.objects("angular").boxes.astype(np.float32))
    assert angular["keypoints"].shape == (len(angular), 3, 3)
    black = np.zeros((everything.height, everything.width, 3), np.uint8)
    assert supervision.BoxAnnotator().annotate(black, angular).any()
    assert len(Detector(TRAINED, conf_thres=1)(PICTURE).to_supervision()) == 0


def test_a_hundred_small_objects_stay_visible():
    corners = np.mgrid[20:620:60, 20:400:38].reshape(2, -1).T.tolist()
    found = [Detection("t", "a long class name", 0.5, (x, y, x + 16, y + 16), 0) for x, y in corners]
    drawn = Result(640, 480, found, {}).draw(np.zeros((480, 640, 3), np.uint8))
    assert len(found) == 100 and drawn.any(2).mean() < 0.04
    assert all(drawn[y, x].any() and not drawn[y + 1 : y + 16, x + 1 : x + 16].any() for x, y in corners)
    assert drawn[-10:, :100].any(2).mean() > 0.6  # The legend.


@pytest.mark.parametrize("counts", [(1, 1), (2, 2, 2), (80, 7), (7, 13, 3)])
def test_two_heads_classes_get_different_colours(counts):
    names = {f"task {number}": ["x"] * count for number, count in enumerate(counts)}

    def colour(task, label):
        result = Result(64, 64, [Detection(task, "x", 0.5, (20, 30, 50, 60), label)], {}, class_names=names)
        return result.draw(np.zeros((64, 64, 3), np.uint8))[60, 50].astype(int)

    colours = [np.array([colour(task, label) for label in range(len(labels))]) for task, labels in names.items()]
    assert min(np.linalg.norm(a[:, None] - b, axis=2).min() for n, a in enumerate(colours) for b in colours[:n]) > 50
