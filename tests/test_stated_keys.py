"""Every key of a data yaml or a yaml of tasks has its effect, or is refused."""

from pathlib import Path

import pytest

from models import UserError
from tests.helpers import read_labels, write, write_image
from tests.label_writers import EXPECTED, WRITERS, write_coco, write_images
from utils.datasets.dataset import Datasets


def dataset(format):
    WRITERS[format](write_images(Path("set")))
    write(Path("set/classes.txt"), "cat\ndog")


def task(*lines):
    return write(Path("tasks.yaml"), "\n    ".join(["tasks:\n  t:", "path: set", *lines]))


@pytest.mark.parametrize("format", sorted(WRITERS.keys() - {"csv"}))
def test_a_column_is_refused_where_there_is_no_table(format):
    dataset(format)
    with pytest.raises(UserError, match=rf"tasks\.yaml:4: `column` has no effect on labels in the format {format}"):
        read_labels(task("column: colour"))
    write(Path("set/data.yaml"), "column: colour")
    with pytest.raises(UserError, match=r"data\.yaml:1: `column` has no effect"):
        read_labels("set")


@pytest.mark.parametrize(
    ("format", "key", "value"),
    [("coco", "kpt_shape", "[2, 3]"), ("voc", "flip_idx", "[1, 0]"), ("yolo", "kpt_names", "[a]"), ("yolo", "nc", "2")],
)
def test_a_key_without_effect_is_refused_under_a_task_but_may_be_another_tools_in_a_data_yaml(format, key, value):
    dataset(format)
    with pytest.raises(UserError, match=rf"tasks\.yaml:4: `{key}` has no effect"):
        Datasets([task(f"{key}: {value}")]).checked()
    write(Path("set/data.yaml"), f"val: .\n{key}: {value}\nweight: a.pt\ndownload: x\nroboflow: {{version: 2}}")
    assert read_labels("set") == EXPECTED


@pytest.mark.parametrize("line", ["weight: 0.5", "overlaps: [[a, b]]"])
def test_the_keys_of_a_yaml_of_tasks_are_refused_in_a_data_yaml(line):
    dataset("yolo")
    with pytest.raises(UserError, match=r"data\.yaml:2: `\w+` has no effect here"):
        Datasets([write(Path("set/data.yaml"), f"train: .\n{line}")])


def test_a_test_split_and_a_class_count_beside_path_are_used():
    write_coco(write_images(Path("set/train")))
    write_coco(write_images(Path("set/later")))
    scored = Datasets([task("test: later")], training=False, split="test").checked().val
    assert {Path(sample.path).parent.name for sample in scored} == {"later"}
    with pytest.raises(UserError, match="the class count is 3, but there are 2 names"):
        Datasets([task("names: [cat, dog]", "nc: 3")])


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_a_data_yamls_names_pick_and_order_classes_that_the_labels_name(format):
    dataset(format)
    assert Datasets([write(Path("set/data.yaml"), "train: .\nnames: [dog, Cat]")]).data.tasks[0].names == ["dog", "Cat"]
    labels = read_labels(write(Path("set/data.yaml"), "val: .\nnames: [dog]"))
    assert labels["a.jpg"] == [("dog", False, 40, 15, 60, 35)]


def test_a_data_yamls_column_makes_one_task():
    write_images(Path("set"))
    write(Path("set/labels.csv"), "image,sky,ground\na.jpg,sun,wet\nb.jpg,rain,dry")
    tasks = Datasets([write(Path("set/data.yaml"), "train: labels.csv\ncolumn: sky")]).checked().tasks
    assert [(task.name, task.names) for task in tasks] == [("sky", ["rain", "sun"])]


ROWS = {
    "boxes": ("0.5 0.5 0.2 0.4", ""),
    "masks": ("0.4 0.3 0.6 0.3 0.5 0.7", ""),
    "keypoints": ("0.5 0.5 0.2 0.4 0.5 0.5 2", "kpt_shape: [1, 3]\n"),
}


def with_ids(ids, kind="boxes", keys=""):
    row, shape = ROWS[kind]
    for class_id in ids:
        write_image(Path(f"set/{class_id}.png"))
        write(Path(f"set/{class_id}.txt"), f"{class_id} {row}")
    return write(Path("set/data.yaml"), f"val: .\n{shape}{keys}")


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("count", ["", "nc: 3", "nc: 91"])
def test_class_ids_may_have_gaps_and_come_in_any_order(kind, count):
    source = with_ids([3, 17, 90], kind, f"names: {{90: ash, 3: oak, 17: elm}}\n{count}")
    expected = {"3.png": "oak", "17.png": "elm", "90.png": "ash"}
    assert read_labels(source) == {image: [(name, False, 40, 15, 60, 35)] for image, name in expected.items()}
    fields = {} if kind == "boxes" else {kind: ()}
    data = Datasets([source], training=False, fields=fields).checked()
    assert data.tasks[0].names == ["oak", "elm", "ash"]
    assert all(sample.objects.has(field).all() for sample in data.val for field in fields)


def test_a_tasks_names_may_have_gaps_too():
    with_ids([1, 4])
    for text in ("path: set", "val: set"):
        tasks = write(Path("tasks.yaml"), f"tasks:\n  t:\n    {text}\n    names: {{4: elm, 1: oak}}")
        assert {image: boxes[0][0] for image, boxes in read_labels(tasks).items()} == {"1.png": "oak", "4.png": "elm"}


def test_an_id_in_a_gap_is_refused():
    with pytest.raises(UserError, match=r"0\.txt(:1)?: class id 0 has no name"):
        read_labels(with_ids([0, 1], keys="names: {1: oak, 2: elm}"))


def test_the_fields_gaps(shared):
    labels = read_labels(shared / "field/id-gaps", split="train")
    assert labels["bowl_1.png"] == [("pear", False, 14, 16, 44, 48), ("plum", False, 50, 38, 84, 60)]
