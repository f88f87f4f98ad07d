"""`detect.py --pick`. test_kinds_together.py has its files for oriented boxes, attributes and regions."""

import csv
import shutil
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import detect
import multiyolo
from tests.helpers import BRANCHES, FIXTURES, NAMES, TRAINED, call, read_labels, write
from tests.scenarios import confident
from utils.datasets.dataset import Datasets
from utils.datasets.generated import Shape, paint
from utils.datasets.image_hashes import image_hash
from utils.images import read_image
from utils.inference.sources import Source
from utils.inference.video.encoding import H264Writer
from utils.picking import Candidate, choose


def pick(count, *sources, weights=TRAINED, flags=()):
    assert call(detect, "--weights", weights, "--source", *sources, "--pick", count, "--out", "picked", *flags) == 0
    return list(csv.DictReader(Path("picked/picked.csv").read_text().splitlines()))


def test_the_most_doubted_images_are_copied_with_the_models_labels(shapes):
    folder = shapes.parent / "round/images/val"
    rows = pick(3, folder, flags=("--tasks", "round", "--backend", "torch"))

    def bits(path):
        scores = multiyolo.Detector(TRAINED, tasks="round", conf_thres=0.05)(path).objects().scores.astype(float)
        return -(scores * np.log2(scores) + (1 - scores) * np.log2(1 - scores)).sum()

    assert [Path(row["source"]) for row in rows] == sorted(folder.iterdir(), key=bits, reverse=True)[:3]
    labels = read_labels("picked/annotations.xml")
    assert sum(map(len, labels.values()))
    for row in rows:
        assert float(row["round/doubt"]) == pytest.approx(bits(row["source"]), abs=1e-3)
        assert Path("picked/images", row["image"]).read_bytes() == Path(row["source"]).read_bytes()
        detections = multiyolo.Detector(TRAINED, tasks="round")(row["source"]).detections
        assert [label for label, *_ in labels[row["image"]]] == [each.label for each in detections]
        for (_, _, *box), detection in zip(labels[row["image"]], detections, strict=True):
            assert box == pytest.approx(detection.box, abs=0.02)


def test_copies_and_trained_images_are_left_out(shapes, capsys):
    first, second, trained = sorted((shapes.parent / "round/images/val").iterdir())[:3]
    Path("pool").mkdir()
    for path in (first, second, trained):
        shutil.copy(path, "pool")
    Image.open(first).resize((150, 150), Image.Resampling.LANCZOS).save("pool/larger.webp", quality=90)
    Image.open(second).point(lambda level: level + 5).save("pool/brighter.png")
    model = multiyolo.load_model(TRAINED)
    model.trained_on = frozenset([image_hash(str(trained))])
    multiyolo.save_checkpoint("model.pt", model)
    names = {Path(row["source"]).name for row in pick(5, "pool", weights="model.pt")}
    assert len(names) == 2 and names & {first.name, "larger.webp"} and names & {second.name, "brighter.png"}
    out = capsys.readouterr().out
    assert "Left out 1 images" in out and "Picked 2 of 4 images. The others are near duplicates" in out


def test_a_video_gives_frames_a_second_apart_and_a_still_scene_once():
    def frame(number):  # A circle moves for three seconds, and then stands still for three.
        return paint([Shape("circle", 12 + min(number, 30), 30, 9, (250, 200, 200))], 64, np.random.default_rng(0))

    with closing(H264Writer(Path("clip.mp4"), frame(0), 10)) as video:
        for number in range(60):
            video.write(frame(number), number / 10)
    rows = pick(20, "clip.mp4")
    numbers = sorted(int(row["frame"]) for row in rows)
    assert len(numbers) >= 2 and min(np.diff(numbers)) >= 10 and sum(number >= 30 for number in numbers) <= 1
    for row in rows:
        pixels, number = read_image(f"picked/images/{row['image']}").astype(int), int(row["frame"])
        assert min(range(31), key=lambda other: abs(pixels - frame(other)).mean()) == min(number, 30)

    model = multiyolo.load_model(TRAINED)
    model.trained_on = frozenset([image_hash(f"picked/images/{rows[0]['image']}")])
    multiyolo.save_checkpoint("model.pt", model)
    shutil.rmtree("picked")
    assert [row["frame"] for row in pick(20, "clip.mp4", weights="model.pt")] == [row["frame"] for row in rows[1:]]


def test_each_task_counts_alike_whatever_its_unit():
    doubts = {"boxes only": [100, 0.0], "both": [60, 0.8], "class only": [0, 0.9], "little": [50, 0.1]}
    candidates = [
        Candidate(Source(name, name, Path(name)), 0, 0, values, np.full(1024, 50 * index, np.uint8))
        for index, (name, values) in enumerate(doubts.items())
    ]
    assert [each.source.name for each in choose(candidates, 3)] == ["both", "boxes only", "class only"]


def test_masks_keypoints_tags_and_odd_names_come_back_from_the_file():
    names = NAMES | {"round": ['<a> & "b"', "square"]}
    model = confident(BRANCHES.replace("[keypoints]\ntask=angular", "[keypoints]\ntask=round"), names)
    for scale in model.layers[model.graph.branches["round/keypoints"].layer].scales:
        scale.output.bias.data[2::3] = torch.tensor([4, -4, 4] * 2)  # The second point is absent.
    multiyolo.save_checkpoint("model.pt", model)
    shutil.copy(FIXTURES / "shapes.png", "=é <1>.png")
    options = {"conf_thres": 0.05, "max_detections": 3}
    flags = "--conf-thres", 0.05, "--max-detections", 3
    (row,) = pick(1, "=é <1>.png", weights="model.pt", flags=flags)
    assert (row["image"], row["source"]) == ("1__é _1_.png", "'=é <1>.png")
    result = multiyolo.Detector("model.pt", **options)("=é <1>.png")
    image = ElementTree.parse("picked/annotations.xml").find("image")
    assert image.find("tag").get("label") == result.attributes["light"].label

    asked = dict.fromkeys(("masks", "keypoints"), ())
    data = Datasets(["picked/annotations.xml"], training=False, fields=asked).checked()
    assert {'<a> & "b"', "round/square", "angular/square"} <= set(data.tasks[0].names)
    areas = [sum(map(int, shape.get("rle").split(",")[1::2])) for shape in image.iterfind("mask")]
    assert areas and areas == [each.mask.area for each in result.detections if each.mask and each.mask.area]
    points = [point for each in result.detections if each.task == "round" for point in each.keypoints]
    written = [list(map(float, shape.get("points").split(","))) for shape in image.iterfind("points")]
    assert written
    np.testing.assert_allclose(written, [point[:2] for point in points if point[2] >= 0.5], atol=0.01)
    assert data.val[0].objects.has("masks").any() and data.val[0].objects.has("keypoints").any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--source", FIXTURES / "shapes.png", "--pick", 0), "at least 1"),
        (("--source", FIXTURES / "shapes.png", "--pick", 1, "--track"), "--track cannot be used"),
        (("--source", "0", "--pick", 1), "is live"),
        (("--complete", "data", "--pick", 1), "--pick is for --source"),
        (("--source", FIXTURES / "shapes.png", "--pick", 1, "--out", "old"), "exists"),
    ],
)
def test_mistakes_are_named(flags, message, capsys):
    write(Path("old/annotations.xml"), "mine")
    assert call(detect, "--weights", TRAINED, *flags) == 2
    assert message in capsys.readouterr().err and Path("old/annotations.xml").read_text() == "mine"
