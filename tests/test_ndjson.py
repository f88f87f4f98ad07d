"""Ultralytics' NDJSON."""

import json
from pathlib import Path

import numpy as np
import pytest

from models import UserError
from tests.helpers import notes, read_labels, write, write_image
from utils.datasets.dataset import Datasets

BOX = [7, 0.5, 0.5, 0.2, 0.4]
EXPECTED = [("büs", False, 40, 15, 60, 35)]


def lines(annotations, root="set", **header):
    """A file's lines, with the same labels for an image of each split. The images are written below `root`."""
    entries = [{"type": "dataset", "class_names": {"7": "büs", "2": "van"}} | header]
    for split in ("val", "train", "test"):
        write_image(Path(root, f"images/{split}/{split}.png"))
        entries.append({"type": "image", "file": f"{split}.png", "split": split, "annotations": annotations})
    return [json.dumps(entry, ensure_ascii=False) for entry in entries]


def dataset(annotations, **options):
    return write(Path("set/roads.ndjson"), "\n".join(lines(annotations, **options)))


@pytest.mark.parametrize("source", ["set", "set/roads.ndjson", "both.yaml"])
def test_each_image_goes_to_its_split(source):
    dataset({"boxes": [BOX]})
    write(Path("both.yaml"), "".join(f"{split}: set/roads.ndjson\n" for split in ("train", "val", "test")))
    assert read_labels(source, split="train") == {"train.png": EXPECTED}
    assert read_labels(source) == {"val.png": EXPECTED}
    data = Datasets([source], training=False, split="test").checked()
    assert ([Path(sample.path).name for sample in data.val], data.tasks[0].names) == (["test.png"], ["van", "büs"])


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", " \r\n\r\n"), ("cp1252", "\r")])
def test_a_file_in_any_dress(encoding, end):
    text = end.join(lines({"Boxes": [BOX]}, root="Photos", path="..\\photos")).replace('"val"', '"Valid"')
    assert read_labels(write(Path("set/Roads.JSONL"), (text + end).encode(encoding))) == {"val.png": EXPECTED}


def test_an_image_without_annotations_is_background():
    write_image(Path("set/images/val/empty.png"))
    path = write(Path("set/a.ndjson"), "\n".join([*lines({"boxes": [BOX]}), '{"file": "empty.png", "split": "val"}']))
    assert read_labels(path) == {"val.png": EXPECTED, "empty.png": []}
    assert notes(path) == {"image without annotations, taken as background": 1}


@pytest.mark.parametrize(
    ("task", "key", "corners"),
    [("segment", "segments", [40, 15, 60, 15, 50, 35]), ("obb", "obb", [50, 15, 60, 25, 50, 35, 40, 25])],
)
def test_polygons_give_boxes_and_masks(task, key, corners):
    points = np.reshape(corners, (-1, 2)) / (100, 50)
    path = dataset({"boxes": [[2, 0.1, 0.1, 0.1, 0.1]], key: [[7, *points.ravel()]]}, task=task)
    assert read_labels(path) == {"val.png": EXPECTED}
    (mask,) = Datasets([path], fields={"masks": ()}).checked().val[0].objects.masks
    np.testing.assert_allclose(mask.polygons[0], points, atol=1e-6)


@pytest.mark.parametrize(
    ("points", "header"),
    [
        ([0.5, 0.25, 2, 0, 0, 0], {"kpt_shape": [2, 3]}),
        ([0.5, 0.25, 2, 0, 0, 0], {}),
        ([0.5, 0.25, 0, 0], {"kpt_shape": [2, 2]}),
    ],
)
def test_poses_give_keypoints(points, header):
    path = dataset({"pose": [BOX + points]}, task="pose", flip_idx=[1, 0], **header)
    assert read_labels(path) == {"val.png": EXPECTED}
    data = Datasets([path], fields={"keypoints": ()}).checked()
    assert data.val[0].objects.keypoints.tolist() == [[[0.5, 0.25, 2], [0, 0, 0]]]
    assert data.tasks[0].fields["keypoints"].mirrored == (1, 0)


def test_a_classification_gives_a_classifier():
    data = Datasets([dataset({"classification": [1]}, task="classify", class_names=["wet", "dry"])]).checked()
    assert (data.tasks[0].labels, data.tasks[0].names) == ("class", ["wet", "dry"])
    assert [sample.image_labels for sample in data.train + data.val] == [{0: 1}, {0: 1}]


@pytest.mark.parametrize(
    ("annotations", "header", "message"),
    [
        ({"boxes": [[7, 50, 25, 20, 20]]}, {}, ":2: 50 looks like pixels"),
        ({"boxes": [[3, *BOX[1:]]]}, {}, ":3: class id 3 has no name"),
        ({"boxes": [[8, *BOX[1:]]]}, {}, ":3: class id 8 has no name"),
        ({"boxes": [[-1, *BOX[1:]]]}, {}, ":2: class id -1 must be a whole number"),
        ({"boxes": BOX}, {}, ":2: a row of `boxes` is"),
        ({"obb": [[*BOX, 0.3]]}, {}, ":2: a row of `obb` is"),
        ({"pose": [[*BOX, 0.5, 0.5]]}, {}, ":2: a row of `pose` is .*kpt_shape"),
        ({"bboxes": [BOX]}, {}, ":2: expected `annotations` such as"),
        ([BOX], {}, ":2: expected `annotations` such as"),
        ({"classification": [2, 7]}, {"task": "classify"}, ":2: an image has one class"),
        ({"boxes": [BOX]}, {"path": "night"}, ": none of its images exists"),
        ({}, {"task": "depth"}, ":1: the task 'depth' is not read"),
    ],
)
def test_a_mistake_names_its_line(annotations, header, message):
    with pytest.raises(UserError, match=rf"roads\.ndjson{message}"):
        read_labels(dataset(annotations, **header))


def test_a_file_that_was_cut_short_is_refused():
    path = dataset({"boxes": [BOX]})
    with pytest.raises(UserError, match=r"roads\.ndjson:4: not valid json"):
        read_labels(write(path, path.read_bytes()[:-9]))


def test_a_url_is_neither_downloaded_nor_shown(tmp_path):
    url = write_image(tmp_path / "elsewhere/a.png").as_uri()
    image = {"file": "a.png", "url": url, "split": "val", "annotations": {"boxes": [BOX]}}
    with pytest.raises(UserError, match=r"never downloaded.*set/images/val/a\.png") as error:
        read_labels(write(Path("set/a.ndjson"), '{"type": "dataset"}\n' + json.dumps(image)))
    assert url not in str(error.value)


def test_the_fields_street(shared):
    labels = read_labels(shared / "field/ndjson/street.ndjson", split="train")
    assert (len(labels), len(read_labels(shared / "field/ndjson"))) == (4, 2)
    assert labels["stop_0.png"] == [("bus", False, 10, 32, 46, 54), ("tram", False, 50, 2, 70, 36)]
