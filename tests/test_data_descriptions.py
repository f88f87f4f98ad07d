"""Data yamls, Darknet .data files, folders and attribute tables."""

from pathlib import Path

import pytest

from models import UserError
from tests.helpers import read_labels, write, write_image
from utils.datasets.dataset import Datasets
from utils.datasets.overlaps import warn_of_overlaps
from utils.datasets.summary import summarise

NAME = "été 1.JPG"
EXPECTED = {NAME: [("dog", False, 40, 15, 60, 35)]}


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "my données"
    for split in ("train", "valid"):
        write_image(folder / split / "images" / NAME)
        write(folder / split / "labels/été 1.txt", "1 0.5 0.5 0.2 0.4")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "train: ../train/images\nval:\xa0../valid/images\nnc: 2\nnames: ['cat', 'dog']",
        "path: ../my données\ntrain: train\nval: valid\ntest:\nnames:\n\t1: dog\n\t0: cat",
        "path: C:\\gone\\set\r\nTrain: train\\Images  \r\nVAL: [.\\valid\\images]\r\n\r\nNames:\r\n- cat\r\n- dog\r\n",
        "train: /content/drive/set/train/images\nval: /content/drive/set/valid/images\nnames: [cat, dog]",
    ],
)
def test_a_data_yaml_in_any_dress(export, text, encoding):
    path = write(export / "data.yaml", text.encode(encoding))
    assert read_labels(path, split="train") == read_labels(export, split="val") == EXPECTED


@pytest.mark.parametrize("split", ["valid", "valid/images"])
def test_one_split_of_an_export_has_the_exports_names(export, split):
    write(export / "data.yaml", "train: train\nval: valid\nnames: [cat, dog]")
    assert read_labels(export / split) == EXPECTED


def test_a_failure_lists_the_paths_tried(export):
    with pytest.raises(UserError, match=r"data\.yaml:1: '\.\./trian/images' was not found") as error:
        read_labels(write(export / "data.yaml", "train: ../trian/images\nnames: [a]"))
    assert str(export / "trian/images") in str(error.value)
    assert str(export.parent / "trian/images") in str(error.value)


def test_class_and_task_names_stay_text(export):
    write(export / "data.yaml", "train: train\nval: valid\nnames: [no, on, 007, 1.10, null, ~]")
    (task,) = Datasets([write(export / "tasks.yaml", "tasks:\n  010: data.yaml")]).checked().tasks
    assert (task.name, task.names) == ("010", ["no", "on", "007", "1.10", "null", "~"])


def test_darknet_data_with_paths_from_where_darknet_ran(export):
    write(export / "cfg/obj.names", "cat\r\ndog\r\n\r\n".encode("utf-16"))
    write(export / "cfg/list.txt", f"train\\images\\{NAME}\r\n\r\n")
    text = "# mine\nClasses = 2\ntrain  = cfg/list.txt\nvalid = cfg\\list.txt\nnames = cfg/obj.names\nbackup = backup/"
    assert read_labels(write(export / "cfg/obj.data", text), split="train") == EXPECTED


@pytest.mark.parametrize(
    "files",
    [
        {"Data.YML": "Names: [cat, dog]"},
        {"Classes.txt": "cat\r\ndog\r\n", "obj.names": "cat\ndog"},
        {"a.txt": "cat\ndog", "obj.data": 'classes = "2"\nvalid = \'valid\'\nnames = "a.txt"'},
    ],
)
def test_names_are_found_however_their_files_were_saved(export, files):
    for name, text in files.items():
        write(export / name, text)
    assert read_labels(export) == EXPECTED


def test_a_blank_line_among_names_is_refused(export):
    write(export / "obj.names", "cat\n\ndog\n")
    with pytest.raises(UserError, match=r"obj\.names:2: a blank line"):
        read_labels(export)


def test_names_pick_and_order_the_classes_of_an_export(export):
    write(export / "data.yaml", "train: train\nval: valid\nnames: [cat, dog]")
    text = "tasks:\n  t:\n    train: train/images\n    val: valid/images\n    names: [dog]\n    weight: 0,5"
    data = Datasets([write(export / "tasks.yaml", text)]).checked()
    assert (data.tasks[0].names, data.tasks[0].weight, data.train[0].labels[0, 1]) == (["dog"], 0.5, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks:\n  a: train\n  a: valid", ":3: 'a' stands twice"),
        ("tasks:\n  a:\n    trian: train", ":3: unknown key 'trian'. Did you mean 'train'"),
        ("tasks:\n  a: train\noverlaps: [[a, b]]", ":3: there is no task 'b'"),
        ("tasks:\n  a:\n    train: train\n    weight: heavy", ":4: weight must be a number"),
        ("train: train\nnc: 3\nnames: [a, b]", ":2: the class count is 3, but there are 2 names"),
        ("train: train\nnames: {0: a, -1: b}", ":2: an id in `names` is a whole number from 0 to 99999, not '-1'"),
        ("train: train\nnames: {1: a, 01: b}", ":2: id 1 stands twice"),
        ('train: "C:\\Users"', ":1: not valid yaml.*Windows paths"),
        ("train: !!python/object/apply:os.getcwd []", ":1: expected `train:`"),
    ],
)
def test_a_mistake_in_a_yaml_names_its_line(export, text, message):
    with pytest.raises(UserError, match=rf"d\.yaml{message}"):
        Datasets([write(export / "d.yaml", text)]).checked()


def test_an_image_that_two_datasets_name_is_one_sample(export, tmp_path):
    (tmp_path / "link").symlink_to(export)
    table = write(tmp_path / "w.csv", f"image,weather\nlink/train/images/{NAME},sun")
    (sample,) = Datasets([f"a={export}", f"b={tmp_path / 'link'}", table]).checked().train
    assert (sample.labelled, sample.image_labels, sample.labels[:, 0].tolist()) == ((0, 1), {2: 0}, [0, 1])


@pytest.mark.parametrize(
    ("splits", "is_nested"), [("train: train\nval: valid", False), ("train: .\nval: valid", True), ("train: .", True)]
)
def test_a_folder_that_holds_other_splits_is_pointed_out(export, splits, is_nested):
    summary = summarise(Datasets([write(export / "data.yaml", f"{splits}\nnames: [cat, dog]")]))
    assert ("all read as one split" in summary) == is_nested


def test_a_dataset_of_one_split_gets_the_same_held_out_images_wherever_it_lies(tmp_path):
    for index in range(20):
        write_image(tmp_path / f"here/{index}.jpg")
        write(tmp_path / f"here/{index}.txt", "0 0.5 0.5 0.2 0.2")
    datasets = Datasets([tmp_path / "here"])
    moved = Datasets([(tmp_path / "here").rename(tmp_path / "there")])
    train, val, again = (
        {Path(s.path).name for s in split} for split in (moved.data.train, moved.data.val, datasets.data.val)
    )
    assert (len(train), len(val), train & val, again) == (17, 3, set(), val)
    assert "no validation split: 3 images held out" in summarise(datasets)


@pytest.mark.parametrize(
    "content",
    [
        "image,weather,size\na.jpg,sun,\nb.jpg,,007\n",
        "Survey, spring 2024\r\n\r\nImage;Weather;Size\r\n;;\r\nA.JPG; sun ;\r\nb.jpg;;007\r\n".encode("utf-8-sig"),
        "size\tfile\tweather\n\ta.jpg\tsun\n007\t.\\b.jpg\n".encode("utf-16"),
        "image,weather,size\n(file),(word),(mm)\na.jpg,sun,\nb.jpg,,007\n",
        'sep=,\n"image","weather","size",\n"a.jpg","sun","",\n"b.jpg","","007",\n',
    ],
)
def test_an_attribute_table_in_any_dress(tmp_path, content):
    for name in "ab":
        write_image(tmp_path / f"{name}.jpg")
    table = write(tmp_path / "labels.csv", content)
    data = Datasets([f"weather={table}", f"size={table}"], training=False).checked()
    assert [task.names for task in data.tasks] == [["sun"], ["007"]]
    assert {Path(sample.path).name: sample.image_labels for sample in data.val} == {"a.jpg": {0: 0}, "b.jpg": {1: 0}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,sun", "the first row must name the columns"),
        ("image,size\na.jpg,1", "no columns are named 'weather'"),
        ("image,wether,size\na.jpg,sun,1", "Did you mean 'wether'"),
        ("image,weather\na.jpg,1,5", ":2: more cells than columns"),
        ("image,weather\na.jpg,sun\na.jpg,rain", ":3: .* already has another label"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, message):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=message):
        read_labels(f"weather={write(tmp_path / 'labels.csv', content)}")


def test_a_folder_for_each_class(tmp_path):
    for path in ("train/sun/a.jpg", "train/rain/deep/b.png", "val/sun/c.jpg"):
        write_image(tmp_path / "weather" / path)
    data = Datasets([tmp_path / "weather"]).checked()
    assert (data.tasks[0].labels, data.tasks[0].names) == ("class", ["rain", "sun"])
    assert [sample.image_labels[0] for sample in data.train + data.val] == [0, 1, 1]


@pytest.mark.parametrize(
    ("second", "split", "overlaps", "warns"),
    [
        ("[tree, pedestrians]", "valid", "", True),
        ("[tree, sports car]", "valid", "", True),
        ("[tree, figure]", "train", "", True),
        ("[tree, figure]", "valid", "", False),
        ("[tree, Person]", "train", "", False),
        ("[tree, pedestrians]", "train", "[[a, b]]", False),
    ],
)
def test_tasks_that_seem_to_overlap_are_pointed_out(export, caplog, second, split, overlaps, warns):
    text = f"tasks:\n  a: {{train: train, names: [car, person]}}\n  b: {{train: {split}, names: {second}}}\n"
    text += f"overlaps: {overlaps}"
    warn_of_overlaps(Datasets([write(export / "tasks.yaml", text)]).checked())
    assert ("may overlap" in caplog.text) == warns
