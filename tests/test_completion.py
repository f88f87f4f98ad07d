"""`--complete` keeps every label of its datasets, though the model has only boxes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import detect
from tests.helpers import FIXTURES, TRAINED, call, read_labels, write, write_image
from tests.label_writers import coco_document, labelme, read_objects, shape, write_beside_image
from utils.datasets.dataset import Datasets

TRIANGLE = [10.25, 10, 40, 12, 20, 30]
BBOX = {"bbox": [10.25, 10, 29.75, 20]}
QUAD = "12 20 42 37 36 48 6 31"
MIXED = [
    shape("dog", "rotation", [[12, 20], [42, 37], [36, 48], [6, 31]]),
    shape("dog", "polygon", [[60, 10], [90, 10], [90, 40]], 1),
    shape("nose", "point", [[85, 15]], 1),
    shape("cat", "rectangle", [[1, 1], [9, 9]], 2, difficult=True),
    shape("ear", "point", [[5, 5]], 2),
    shape("__ignore__", "rectangle", [[50, 40], [60, 50]]),
]
# The label file, and the folder that the copy has its labels in.
DATASETS = {
    "polygons": ("x.json", coco_document(BBOX | {"segmentation": [TRIANGLE]}, {"bbox": [50, 5, 9, 9]}), "labels"),
    "poses": ("x.json", coco_document(BBOX | {"keypoints": [20, 15, 1, 0, 0, 0]}, keypoints=["p", "q"]), "labels"),
    "turned boxes": ("a.txt", f"{QUAD} dog 0\n90 -5 110 10 100 20 80 5 cat 0", "labels"),
    "oriented rows": ("a.txt", "0 0.1 0.2 0.4 0.25 0.35 0.8 0.05 0.75", "labels"),
    "parts": ("x.json", coco_document(BBOX | {"segmentation": [TRIANGLE, [30, 25, 40, 25, 40, 30]]}), "annotations"),
    "a wider box": ("x.json", coco_document({"bbox": [5, 5, 50, 40], "segmentation": [TRIANGLE]}), "annotations"),
    "rle": ("x.json", coco_document({"segmentation": {"size": [50, 100], "counts": [510, 10, 4480]}}), "annotations"),
    "difficult": ("a.txt", f"{QUAD} dog 0\n{QUAD} cat 1", "annotations"),
    "everything": ("a.json", labelme(MIXED), "annotations"),
}


def complete(*datasets, score=1):
    return call(
        detect,
        "--weights",
        TRAINED,
        "--backend",
        "torch",
        "--conf-thres",
        score,
        "--out",
        "done",
        "--complete",
        *datasets,
    )


def described(path, split="train"):
    """Each object of a.jpg: its class, flag, box, and whichever fields it has, with points by name."""
    data, by_name = read_objects(path, split=split)
    objects = by_name["a.jpg"]
    entries = []
    for row, label in enumerate(objects.classes):
        entry = {"class": [*data.tasks[0].names, "any"][label], "ignored": objects.ignored[row]}
        entry["box"] = objects.boxes[row].round(2).tolist()
        if objects.masks is not None and objects.masks[row]:
            entry["mask"] = objects.masks[row].to_rle((100, 50))
        if objects.corners is not None and np.isfinite(objects.corners[row]).all():
            entry["corners"] = objects.corners[row].round(2).tolist()
        if objects.keypoints is not None:
            points = zip(data.tasks[0].fields["keypoints"].names, objects.keypoints[row].round(2).tolist(), strict=True)
            entry["points"] = {name: point for name, point in points if point[2]}
        entries.append(entry)
    return entries


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_copy_has_every_label_of_each_object(dataset):
    name, content, labels = DATASETS[dataset]
    assert complete(write_beside_image(name, content)) == 0
    for before, after in zip(described("set"), described("done"), strict=True):
        assert before.items() <= after.items()
    assert {"labels", "annotations"} & {path.name for path in Path("done").iterdir()} == {labels}
    review = csv.DictReader(Path("done/review.csv").read_text().splitlines())
    assert [int(row["row"]) for row in review if row["origin"] == "crowd or difficult"] == [
        number for number, entry in enumerate(described("set"), start=1) if entry["ignored"]
    ]


def test_the_models_boxes_join_turned_ones_as_four_corners():
    write(Path("set/a.png"), (FIXTURES / "shapes.png").read_bytes())
    write(Path("set/a.txt"), "2 1 6 2 5 6 1 5 speck 0")
    assert complete("set", score=0.5) == 0
    rows = Path("done/labels/train/a.txt").read_text().splitlines()
    assert len(rows) > 1 and {len(row.split()) for row in rows} == {9}


def test_the_test_split_and_whole_image_labels_are_kept():
    for split, name in (("train", "dog"), ("val", "dog"), ("test", "wolf")):
        write_beside_image("a.txt", f"{QUAD} {name} 0", f"set/{split}")
    write_image(Path("extra/b.jpg"))
    write(Path("train.csv"), "image,grade,objects\nset/train/a.jpg,-1,few\nextra/b.jpg,1,")
    write(Path("val.csv"), "image,grade,objects\nset/val/a.jpg,=high,many")
    tables = "".join(f"  {task}: {{train: train.csv, val: val.csv}}\n" for task in ("grade", "objects"))
    assert complete(write(Path("tasks.yaml"), f"tasks:\n  animals: set\n{tables}")) == 0
    assert described("done", "test")[0].items() >= described("set", "test")[0].items()
    data = Datasets(["done/tasks.yaml"]).checked()
    assert [
        {data.tasks[task].name: data.tasks[task].names[label] for task, label in sample.image_labels.items()}
        for sample in data.train + data.val
    ] == [{"grade": "-1", "objects": "few"}, {"grade": "1"}, {"grade": "=high", "objects": "many"}]
    assert len(data.train[0].labels) == 1


def test_a_test_split_without_labels_is_left_out_and_a_faulty_one_refused(capsys):
    for split in ("train", "val"):
        write_beside_image("a.txt", "0 0.5 0.5 0.2 0.2", f"set/{split}")
    write_beside_image("a.txt", "0 0.5 0.5 0.2 0.2\n0 0.5", "set/test")
    assert complete("set") == 2 and "a.txt:2: expected" in capsys.readouterr().err
    Path("set/test/a.txt").unlink()
    assert complete("set") == 0 and "test split of task set gives no labels" in capsys.readouterr().err
    assert len(read_labels("done")) == 1 and not Path("done/images/test").exists()


def test_two_datasets_points_are_matched_by_name_or_refused(capsys):
    def write_poses(folder, names):
        return write_beside_image(
            "x.json", coco_document(BBOX | {"keypoints": [20, 15, 2, 30, 20, 1]}, keypoints=names), folder
        )

    assert complete(write_poses("first", ["p", "q"]), write_poses("second", ["q", "r"])) == 2
    assert "gives the class 'dog' other keypoints" in capsys.readouterr().err
    assert complete("first", write_poses("second", ["q", "p"])) == 0
    objects = read_objects("done", split="train")[1]
    first, second = (objects[name].keypoints[0].round().tolist() for name in ("a.jpg", "a-1.jpg"))
    assert first == second[::-1] == [[20, 15, 2], [30, 20, 1]]


def test_an_objects_area_in_the_copy_is_its_masks_or_else_its_boxs():
    crowd = {"segmentation": {"size": [50, 100], "counts": [510, 10, 40, 5, 4435]}, "iscrowd": 1}
    triangle = {"segmentation": [[50, 10, 90, 10, 50, 40]]}
    assert complete(write_beside_image("x.json", coco_document(crowd, triangle, {"bbox": [50, 5, 9, 9]}))) == 0
    annotations = json.loads(next(Path("done/annotations").glob("*train*")).read_text())["annotations"]
    assert [annotation["area"] for annotation in annotations] == pytest.approx([15, 600, 81], rel=0.01)


def test_splits_that_list_their_points_in_other_orders_are_matched_by_name():
    for split, names in (("train", ["p", "q"]), ("val", ["q", "p"])):
        document = coco_document(BBOX | {"keypoints": [20, 15, 2, 30, 20, 1]}, keypoints=names)
        write_beside_image("x.json", document, f"set/{split}")
    assert complete("set") == 0
    assert described("done")[0]["points"] == {"p": [20, 15, 2], "q": [30, 20, 1]}
    (objects,) = read_objects("done")[1].values()
    assert objects.keypoints[0].round().tolist() == [[30, 20, 1], [20, 15, 2]]
