"""[masks] and [keypoints]: the sections, training, scoring and every way out."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detect
import export
import heads
import multiyolo
import train
from models.heads.keypoints.decode import decode_keypoints
from models.heads.keypoints.skeleton import TYPICAL_SIGMA
from models.heads.masks.decode import decode_masks
from models.structures.fields import load_fields
from multiyolo import Detector, Mask, UserError, load_model
from tests.helpers import BRANCHES, TRUNK, build, call, conv, head, pictures, read_jsonl, same_weights, write
from tests.wedges import POINTS, SIZE, wedges, write_rich
from utils.datasets.dataset import Datasets
from utils.evaluation.score_files import write_coco_results
from utils.evaluation.validation import fitness, score_tasks
from utils.images import read_image

BOTH = {"masks": (), "keypoints": ()}
FREE = (
    TRUNK.replace("[net]", "[net]\nletter_box=1") + conv(24, name="wide") + "[anchor_free]\nclasses=auto\ntowers=16x3\n"
)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    return write_rich(tmp_path_factory.mktemp("rich"), BOTH, 32)


@pytest.fixture(scope="module")
def trained(rich, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = {
        "masks": True,
        "keypoints": "a",
        "epochs": 30,
        "batch_size": 8,
        "val_every": 30,
        "lr": 0.01,
        "cache": True,
    }
    return multiyolo.train(
        cfg=write(folder / "a.cfg", FREE), data={"a": rich}, out=folder / "run", device="cpu", **options
    )


def coco_scores(truth, results, shape, sigmas=None):
    truth = COCO(truth)
    evaluation = COCOeval(truth, truth.loadRes(str(results)), shape)
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        stage()
    return pytest.approx(evaluation.stats[1::-1] * 100, abs=1e-3)


def test_both_are_learned_and_scored_as_pycocotools_scores_them(trained, rich):
    scores = multiyolo.validate(trained.best, {"a": rich}, out="val", save_json=True)["a"]
    assert scores["mask_AP"] > 60 and scores["keypoint_AP"] > 40
    files = rich.with_name("val.json"), "val/coco_results_a.json"
    assert [scores["mask_AP50"], scores["mask_AP"]] == coco_scores(*files, "segm")
    assert [scores["keypoint_AP50"], scores["keypoint_AP"]] == coco_scores(*files, "keypoints", [TYPICAL_SIGMA] * 3)
    assert fitness([trained.scores["a"]]) == pytest.approx(np.mean(list(scores.values())), abs=0.01)
    assert {"a/mask_loss", "a/heatmap_loss", "a/mask_AP"} <= set(trained.history[-1])


@pytest.mark.parametrize(
    ("name", "word", "shape"), [("instances", "mask", "segm"), ("person_keypoints", "keypoint", "keypoints")]
)
def test_real_coco_with_crowds_is_scored_as_pycocotools_scores_it(shared, tmp_path, name, word, shape):
    path, rng, answers = shared / f"data/coco-sample/annotations/{name}_val2017.json", np.random.default_rng(0), {}
    data = Datasets([f"a={path}"], training=False, fields=BOTH).checked()
    for index, sample in enumerate(data.val):
        truth = load_fields(sample.objects, sample.size).scaled(sample.size)
        found = multiyolo.Instances.join([truth.scaled(1, rng.normal(0, 2.5, 2)) for _ in range(3)]).clipped(
            sample.size
        )
        if found.keypoints is not None:
            found.keypoints[found.keypoints[..., 2] == 0] = 1
        answers[index] = {"a": found.replace(scores=rng.random(len(found)).round(7), ignore=None)}
    scores = score_tasks(data, answers)["a"]
    write_coco_results(data, answers, tmp_path)
    assert 10 < scores[f"{word}_AP"] < 90
    assert [scores[f"{word}_AP50"], scores[f"{word}_AP"]] == coco_scores(path, "coco_results_a.json", shape)


@pytest.mark.parametrize("backend", ["onnx", "openvino", "export"])
def test_every_back_end_agrees_with_torch(trained, backend):
    if backend == "export":
        assert call(export, "--weights", trained.best, "--out", "a.onnx") == 0
    other = Detector("a.onnx") if backend == "export" else Detector(trained.best, backend=backend)
    images = [wedges(200)[0], np.zeros((40, 40, 3), np.uint8), wedges(201)[0]]
    expected, found = Detector(trained.best, backend="torch", device="cpu")(images), other(images)
    assert [len(result.detections) for result in found] == [2, 0, 2]
    assert found[0].skeletons["a"] == multiyolo.Skeleton(3, tuple(POINTS), ((0, 1), (0, 2)), (TYPICAL_SIGMA,) * 3)
    for ours, theirs in zip(*(own[0].detections + own[2].detections for own in (found, expected)), strict=True):
        np.testing.assert_allclose(ours.keypoints, theirs.keypoints, atol=0.01)
        assert (np.asarray(ours.mask) != np.asarray(theirs.mask)).sum() <= 1


def test_detect_writes_each_objects_own_mask_and_points_in_the_sources_pixels(trained, rich):
    flags = ["--source", rich.with_name("100.png"), "--save-json", "--save-txt", "--out", "out"]
    assert call(detect, "--weights", trained.best, *flags) == 0
    found = sorted(read_jsonl(Path("out"))[0]["detections"], key=lambda one: one["box"])
    polygons, poses = (
        sorted(Path(f"out/labels/{name}/100.txt").read_text().splitlines()) for name in ("a", "a.keypoints")
    )
    for one, corners, polygon, pose in zip(found, wedges(100)[1], polygons, poses, strict=True):
        outline = np.float64(polygon.split()[1:]).reshape(-1, 2) * SIZE
        truth, written = coco.frPyObjects([corners.ravel().tolist(), outline.ravel().tolist()], *SIZE[::-1])
        assert (coco.iou([one["mask"]], [truth, written], [0, 0]) > (0.75, 0.97)).all()
        np.testing.assert_allclose(np.array(one["keypoints"])[:, :2], corners, atol=5)
        np.testing.assert_allclose(np.float64(pose.split()[5:]).reshape(3, 3) * (*SIZE, 1), one["keypoints"], atol=0.01)
        x, y = corners.mean(0).astype(int)
        assert (read_image("out/100.png")[y, x] != wedges(100)[0][y, x]).any()


def test_decoding_puts_edges_and_peaks_where_the_maps_have_them():
    y, x = (np.indices((40, 60), np.float32) + 0.5) * 4
    boxes = np.float32([[20.3, 10.7, 73.2, 62.1], [5, 5, 230, 150]])
    (values,) = decode_masks(boxes[:1], np.float32([[1]]), (61.3 - x)[None] / 4, 4)
    pixels = np.asarray(Mask(values, tuple(boxes[0] * 10), (2400, 1600)))
    np.testing.assert_allclose(
        [*np.argwhere(pixels).min(0), *np.argwhere(pixels).max(0) + 1], [107, 203, 621, 613], atol=2
    )

    peaks = [(41.3, 33.8), (180.5, 90.2)]
    heatmap = np.maximum(
        *(-(np.hypot(x - px, y - py) ** 2) / spread for (px, py), spread in zip(peaks, (12, 170), strict=True))
    )
    points = decode_keypoints(boxes, np.float32([[-0.1, -0.05, 0], [0.28, 0.1, 9]]), heatmap[None], 4, "box")
    assert (abs(points[:, 0, :2] - peaks) < np.array([[4, 4], [16, 12]]) / 10).all()  # A tenth of each lattice's step.
    np.testing.assert_allclose(points[:, 0, 2], [0.5, 1], atol=1e-3)


def test_a_stopped_run_with_an_anchor_head_and_two_skeletons_resumes_exactly(rich, shared, shapes, tmp_path):
    people = write(tmp_path / "p.txt", "\n".join(map(str, sorted((shared / "data/people/images/val").iterdir())[:6])))
    write(tmp_path / "p.yaml", f"train: {people}\nval: {people}\nnames: [person]\nkpt_shape: [17, 3]")
    options = {"cfg": write(tmp_path / "a.cfg", TRUNK + head("")), "masks": "a", "keypoints": True, "device": "cpu"}
    options |= {
        "data": {"a": rich, "b": shapes.parent / "round", "c": "p.yaml"},
        "epochs": 2,
        "mosaic": 0.5,
        "rotate": 10,
    }
    whole = multiyolo.train(**options)
    assert list(whole.model.graph.branches) == ["a/masks", "a/keypoints", "c/keypoints"]

    def on_step(trainer, losses):
        if trainer.progress.step == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        multiyolo.train(**options, out="broken", callbacks=[on_step])
    assert same_weights(multiyolo.train(resume="broken", device="cpu").last, whole.last)


def test_heads_with_branches_are_kept_added_extracted_and_merged_bit_for_bit(trained, rich, shapes, capsys):
    assert (
        call(
            heads,
            "add",
            trained.best,
            "--data",
            f"b={rich}",
            f"c={shapes.parent / 'round'}",
            "--masks",
            "--out",
            "grown.pt",
        )
        == 0
    )
    assert "b (with masks): wedge\nc: circle" in capsys.readouterr().out
    run = multiyolo.train("grown.pt", {"b": rich}, freeze="trunk", epochs=1)
    assert call(heads, "extract", run.best, "--tasks", "z=b", "--out", "z.pt") == 0
    assert call(heads, "merge", trained.best, "z.pt", "--out", "both.pt") == 0
    with torch.no_grad():
        old, grown, new, both = (
            load_model(path)(pictures()) for path in (trained.best, "grown.pt", run.best, "both.pt")
        )
    assert list(both) == ["a", "z", "a/masks", "a/keypoints", "z/masks"]
    assert all(all(map(torch.equal, old[name], own[name])) for name in old for own in (new, both))
    assert all(map(torch.equal, new["b/masks"], both["z/masks"]))
    assert all(map(torch.equal, old["a/masks"], grown["b/masks"]))
    assert not torch.equal(old["a/masks"][1], new["b/masks"][1])


def test_a_model_without_branches_trains_alike_whatever_else_the_labels_hold(tmp_path, capsys):
    cfg = write(tmp_path / "a.cfg", FREE)
    for name, fields in (("plain", ""), ("rich", BOTH)):
        assert (
            call(
                train,
                "--cfg",
                cfg,
                "--data",
                f"a={write_rich(tmp_path / name, fields, 8)}",
                "--epochs",
                1,
                "--out",
                f"{name}-run",
            )
            == 0
        )
    assert same_weights("plain-run/last.pt", "rich-run/last.pt")
    assert "24 objects have keypoints, which are not used" in "".join(capsys.readouterr())


def test_completing_gives_boxes_the_models_masks_and_points_and_marks_them(trained, tmp_path):
    assert (
        call(detect, "--weights", trained.best, "--complete", write_rich(tmp_path / "plain", "", 2), "--out", "out")
        == 0
    )
    (first, *_), truth = (
        json.loads(Path(name).read_text())["annotations"] for name in ("out/annotations/val.json", "plain/val.json")
    )
    assert (first["model_labelled"], first["bbox"]) == (
        ["mask", "keypoints"],
        pytest.approx(truth[0]["bbox"], abs=1e-3),
    )
    assert "model-labelled mask and keypoints" in Path("out/review.csv").read_text()
    scores = multiyolo.validate(trained.best, {"a": "out"})["a"]
    assert scores["mask_AP50"] > 95 and scores["keypoint_AP"] > 95


@pytest.mark.parametrize("field", ["masks", "keypoints"])
def test_completing_with_one_kind_writes_yolo_rows(trained, tmp_path, field):
    text = trained.model.graph.to_text().split("\n\n")
    model = build("\n\n".join(text[:-1] if field == "masks" else [*text[:-2], text[-1]]), {"a": ["wedge"]})
    for index, source in enumerate([*range(len(model.layers) - 1), -2 if field == "masks" else -1]):
        model.layers[index].load_state_dict(trained.model.layers[source].state_dict())
    multiyolo.save_checkpoint("one.pt", model)
    data = write_rich(tmp_path / "other", "", 2)
    for file in data.parent.glob("*.json"):
        document = json.loads(file.read_text().replace('"wedge"', '"speck"'))
        write(file, document | {"annotations": [own | {"bbox": [0, 0, 3, 3]} for own in document["annotations"][::2]]})
    assert call(detect, "--weights", "one.pt", "--complete", data, "--out", "out") == 0
    assert len(Path("out/labels/val/100.txt").read_text().splitlines()) == 3
    assert multiyolo.validate("one.pt", {"a": "out"})["a"][f"{field[:-1]}_AP"] > 95


def test_a_branch_has_a_row_for_each_of_its_heads_predictions():
    model = build(TRUNK + head("round") + head("round", "middle") + "[masks]\ntask=round\n")
    keys = model.graph.sections[-1].options
    assert (keys["layers"], keys["per_cell"]) == ("5,9,5,middle,9", "2,2")
    assert keys["maps"] == "48x1,32x3,16x1,up,+,+,dw3,16x1"
    outputs = model(pictures(2, 96, 64))
    assert outputs["round/masks"][0].shape[:2] == model.graph.kind("round").join(outputs["round"]).shape[:2]
    assert list(model(pictures(), branches=())) == ["round"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[masks]\ntask=rund", "none has task 'rund'.*Did you mean 'round'"),
        ("[masks]\ntask=light", r"has a \[classify\]"),
        ("[masks]\ntask=round", "already has one"),
        ("[masks]\ntask=angular\nlayers=top,middle", "in that order: 16 x 16, 8 x 8"),
        ("[masks]\ntask=angular\nlayers=middle,top,top\nmaps=8x1,+", "takes 2: one to start from"),
        ("[masks]\ntask=angular\nlayers=middle,top,top,0\nmaps=up,+", "adds a map of 8 x 32 x 32 to maps of 16 x 16"),
        ("[masks]\ntask=angular\nmaps=none", "prototypes"),
        ("[keypoints]\ntask=round\npoints=2\nskeleton=0-2", "not among the 2"),
        ("[keypoints]\ntask=round\npoints=2\nsigmas=0.1", "2 points, but 1 sigmas"),
        ("[convolutional]\nfilters=4", r"is a \[keypoints\] output"),
        (head("round"), "must come after every section"),
    ],
)
def test_a_section_that_cannot_ride_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=rf"test.cfg:\d+: .*{message}"):
        build(BRANCHES + text)


def test_flags_and_cfgs_that_ask_for_missing_labels_are_refused(rich, shapes, tmp_path):
    plain, cfg = shapes.parent / "round", write(tmp_path / "a.cfg", FREE)
    named = FREE + "task=a\n[keypoints]\ntask=a\n"
    for message, options in {
        "no dataset has any": {"data": plain, "masks": True},
        "task 'b' has none": {"data": {"a": rich, "b": plain}, "keypoints": ["b"]},
        "no dataset of this run": {"data": {"a": rich}, "masks": "c"},
        "have no keypoints": {"data": {"a": plain}, "cfg": write(tmp_path / "b.cfg", named)},
        "has 3 points": {"data": {"a": rich}, "cfg": write(tmp_path / "c.cfg", named + "points=5")},
    }.items():
        with pytest.raises(UserError, match=message):
            multiyolo.train(**{"cfg": cfg} | options)


def edited(data, folder, change):
    """A copy of a dataset of wedges, with each of its COCO documents changed."""
    shutil.copytree(data.parent, folder)
    for file in Path(folder).glob("*.json"):
        change(document := json.loads(file.read_text()))
        write(file, document)
    return Path(folder, "data.yaml")


def test_points_in_another_order_are_matched_by_name(trained, rich):
    def turn(document):
        document["categories"][0] |= {"keypoints": [*POINTS[1:], POINTS[0]], "skeleton": [[3, 1], [3, 2]]}
        for own in document["annotations"]:
            own["keypoints"] = np.roll(own["keypoints"], -3).tolist()

    turned = edited(rich, "turned", turn)
    assert multiyolo.validate(trained.best, {"a": turned})["a"].overall == pytest.approx(trained.scores["a"].overall)
    plain, other = (multiyolo.train(trained.best, {"a": data}, epochs=1, overfit=4) for data in (rich, turned))
    assert other.model.description.fields("a") == trained.model.description.fields("a")
    assert same_weights(*(multiyolo.train(resume=run.folder, epochs=2).last for run in (plain, other)))


def test_a_class_without_labelled_points_gets_none(trained, rich):
    def add_a_class(document):
        document["categories"].append({"id": 2, "name": "plain"})
        for own in document["annotations"][::2]:
            own |= {"category_id": 2, "keypoints": []}

    run = multiyolo.train(trained.best, {"a": edited(rich, "two", add_a_class)}, epochs=1, overfit=4)
    detector, image = Detector(run.best, conf_thres=0.001), wedges(0)[0]
    result, objects = detector(image), detector.predict([image])[0]["a"]
    has_area = (objects.boxes[:, 2:] > objects.boxes[:, :2]).all(1)
    found = list(zip(result.detections, objects.keypoints[has_area], strict=True))
    assert {(one.label, points.any()) for one, points in found} == {("wedge", True), ("plain", False)}
    for one, points in found:  # A faint detection at the edge may have all its points outside the image.
        is_inside = ((points[:, :2] >= 0) & (points[:, :2] <= (result.width, result.height))).all(1)
        assert (one.keypoints is not None) == (one.label == "wedge" and is_inside.any())
