"""YOLO txt, COCO json and VOC XML, as people and their tools save them."""

import json

import pytest
from PIL import Image

from models import UserError
from models.heads.keypoints.skeleton import Skeleton
from tests.helpers import notes, read_labels, write, write_image
from utils.datasets.dataset import Datasets
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.formats.readers import read_source
from utils.datasets.report import Report
from utils.images import read_image

DOG = ("dog", False, 40, 15, 60, 35)


@pytest.fixture
def yolo(tmp_path):
    def make(content):
        write_image(tmp_path / "set/images/a.jpg")
        write(tmp_path / "set/classes.txt", "cat\ndog\n")
        write(tmp_path / "set/labels/a.txt", content)
        return tmp_path / "set"

    return make


@pytest.mark.parametrize(
    "content",
    [
        "1 0.5 0.5 0.2 0.4",
        "1 0,5 0,5 0,2 0,4\n",
        "1, 0.5, 0.5, 0.2, 0.4",
        "1, 0,5, 0,5, 0,2, 0,4",
        "1,0.5,0.5,0.2,0.4",
        "1;0,5;0,5;0,2;0,4\r\n;;;;\r\n",
        '"1","0,5","0,5","0,2","0,4"',
        '1,"0,5","0,5","0,2","0,4"',
        "1\t.5\t5e-1\t0.2\t0.4\t\r",
        "\n\n 1.0  0.5 0.5 0.2 0.4  \n\n",
        "Labels of 2024\n\nclass x y w h\n1 0.5 0.5 0.2 0.4",
        "1 0.5 0.5 0.2 0.4 0.93",
        "1 0.4 0.3 0.6 0.4 0.5 0.7",
        *("1 0.5 0.5 0.2 0.4\r\n".encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
    ],
)
def test_yolo_rows_in_any_dress(yolo, content):
    assert read_labels(yolo(content)) == {"a.jpg": [DOG]}


def test_polygons_and_boxes_are_told_apart_row_by_row(yolo):
    folder = yolo("0 0.1 0.2 0.3 0.2 0.3 0.8 0.1 0.8\n1 0.5 0.5 0.2 0.4")
    assert read_labels(folder)["a.jpg"] == [("cat", False, 10, 10, 30, 40), DOG]


def test_faulty_boxes_are_repaired_and_counted(yolo):
    folder = yolo("1 0.5 0.5 0.2 0.4\n1 0.5 0.5 0.2 0.4\n0 0.5 0.5 0 0.1\n0 0.9002 0.5 0.2004 1")
    assert read_labels(folder)["a.jpg"] == [DOG, ("cat", False, 80, 0, 100, 50)]
    assert notes(folder) == {"repeated box dropped": 1, "zero-size box dropped": 1, "box clipped to the image": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 50 25 20 20", "looks like pixels"),
        ("2 0.5 0.5 0.2 0.2", "class id 2 must be a whole number from 0 to 1. Ids count from 0"),
        ("0.5 0.5 0.5 0.2 0.2", "whole number"),
        ("1,0,5,0,5,0,2,0,2", "commas are both separators and decimal marks"),
        ("1 0.5 0.5 0.2", "found 4 numbers"),
        ("dog 0.5 0.5 0.2 0.2", "expected the numbers"),
        ("1 nan 0.5 0.2 0.2", "expected the numbers"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(yolo, row, message):
    with pytest.raises(UserError, match=rf"a\.txt:2: .*{message}"):
        read_labels(yolo(f"1 0.5 0.5 0.2 0.4\n{row}"))


def test_the_yolo_reader_describes_its_keypoints(yolo):
    folder = yolo("1 0.5 0.5 0.2 0.4")

    def metadata(shape):
        return read_source(folder, TaskSpec("pose", keypoint_shape=shape), Finder(), Report()).metadata

    assert metadata(None) == {}
    assert metadata((5, 3))["keypoints"]() == Skeleton(5)
    describe = metadata((999_999, 2))["keypoints"]
    with pytest.raises(UserError, match="The `kpt_shape` of task 'pose' cannot be used: an object may have 1 to"):
        describe()


def test_a_task_without_boxes_is_refused(yolo):
    with pytest.raises(UserError, match="set: task 'set' has no boxes"):
        read_labels(yolo(""))


def test_missing_and_empty_label_files_are_background_counted_apart(yolo):
    folder = yolo("1 0.5 0.5 0.2 0.4")
    for name in "bcd":
        write_image(folder / f"images/{name}.jpg")
    write(folder / "labels/b.txt", "\n")
    assert read_labels(folder) == {"a.jpg": [DOG], "b.jpg": [], "c.jpg": [], "d.jpg": []}
    assert notes(folder) == {"empty label file, taken as background": 1, "missing label file, taken as background": 2}


def test_an_edit_is_seen_by_the_next_read_and_nothing_is_written(yolo):
    folder = yolo("0 0.5 0.5 0.2 0.4")
    files = sorted(folder.rglob("*"))
    assert read_labels(folder)["a.jpg"][0][0] == "cat"
    assert read_labels(yolo("1 0.5 0.5 0.2 0.4"))["a.jpg"] == [DOG]
    assert sorted(folder.rglob("*")) == files


def test_an_unreadable_image_is_named_and_skipped(yolo):
    folder = yolo("1 0.5 0.5 0.2 0.4")
    write(folder / "images/cut.jpg", (folder / "images/a.jpg").read_bytes()[:1500])
    write(folder / "images/text.png", "not a picture")
    assert list(read_labels(folder)) == ["a.jpg"]
    examples = Datasets([folder], training=False).reports["set"].examples["unreadable image skipped"]
    assert ["cut.jpg" in examples[0], "text.png" in examples[1]] == [True, True]


def coco(**image):
    return {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 100, "height": 50, **image}],
        "categories": [
            {"id": 90, "name": "dog", "supercategory": "pets"},
            {"id": 0, "name": "pets", "supercategory": "none"},
            {"id": 7, "name": "cat", "supercategory": "pets"},
        ],
        "annotations": [
            {"id": 0, "image_id": 0, "category_id": 90, "bbox": [40, 15, 20, 20]},
            {"id": 5, "image_id": "0", "category_id": 7, "bbox": ["0", 0, 10.5, 10], "iscrowd": 1},
        ],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.jpg", "A.JPG", "C:\\Users\\me\\a.jpg"])
def test_coco_with_odd_ids_a_parent_and_a_crowd(tmp_path, encoding, name):
    write_image(tmp_path / "a.jpg")
    path = write(tmp_path / "set.json", json.dumps(coco(file_name=name)).encode(encoding))
    assert read_labels(path) == {"a.jpg": [DOG, ("cat", True, 0, 0, 10.5, 10)]}
    assert Datasets([path], training=False).data.tasks[0].category_ids == {"cat": 7, "dog": 90}


def test_coco_as_downloaded(tmp_path):
    for split in ("train2017", "val2017"):
        write_image(tmp_path / f"coco/{split}/a.jpg")
        for kind in ("instances", "captions"):
            write(tmp_path / f"coco/annotations/{kind}_{split}.json", coco())
    assert read_labels(tmp_path / "coco", split="train")["a.jpg"][0] == DOG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [],\n"annotations": [,]}', r"set\.json:2: not valid json"),
        ('{"images": []}', "needs the lists"),
        ("[]", "format is not known"),
    ],
)
def test_broken_coco_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_labels(write(tmp_path / "set.json", text))


def test_labels_for_a_larger_copy_of_the_image_are_scaled(tmp_path):
    write_image(tmp_path / "a.jpg", 50, 25)
    assert read_labels(write(tmp_path / "set.json", coco()))["a.jpg"][0] == ("dog", False, 20, 7.5, 30, 17.5)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_made_before_exif_rotation_follow_the_pixels(tmp_path, orientation):
    image, exif = Image.new("L", (100, 50)), Image.Exif()
    image.paste(255, (10, 5, 30, 15))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=100)
    document = coco()
    document["annotations"][0]["bbox"] = [10, 5, 20, 10]
    expected = Image.fromarray(read_image(tmp_path / "a.jpg") // 128).getbbox()
    assert read_labels(write(tmp_path / "set.json", document))["a.jpg"][0][2:] == expected


def voc_object(name, corners=(40, 15, 60, 35), inside=""):
    box = "".join(
        f"<{key}>{value}</{key}>" for key, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object>{inside}<name>{name}</name><bndbox>{box}</bndbox></object>"


@pytest.fixture
def voc(tmp_path):
    def make(body, encoding="utf-8", prolog=""):
        write_image(tmp_path / "set/JPEGImages/a.JPG")
        write(tmp_path / "set/Annotations/a.xml", f"{prolog}<annotation>{body}</annotation>".encode(encoding))
        return tmp_path / "set"

    return make


def test_voc_is_read_as_meant(voc):
    part = voc_object("hand", (1, 1, 5, 5)).replace("object>", "part>")
    body = "<filename>other.png</filename><path>C:\\R&D</path><size><width>0</width><height>0</height></size>"
    body += voc_object(" dog ", inside=part + "<difficult>Unspecified</difficult>")
    body += voc_object("cat", ("1.5", "2,5", 10, 10), "<Difficult>True</Difficult>")
    assert read_labels(voc(body)) == {"a.JPG": [DOG, ("cat", True, 1.5, 2.5, 10, 10)]}


@pytest.mark.parametrize(
    ("name", "encoding", "declared"),
    [("猫", "gbk", "GBK"), ("猫", "utf-16", "utf-8"), ("é", "cp1252", "utf-8"), ("é", "utf-8", "ISO-8859-1")],
)
def test_voc_in_any_encoding(voc, name, encoding, declared):
    folder = voc(voc_object(name), encoding, f'\r\n<?xml version="1.0" encoding="{declared}"?>')
    assert read_labels(folder)["a.JPG"][0][0] == name


def test_voc_spellings_of_one_class_are_joined(voc):
    folder = voc(voc_object("dog") + voc_object("dog", (1, 1, 9, 9)) + voc_object("Dog", (2, 2, 9, 9)))
    assert [box[0] for box in read_labels(folder)["a.JPG"]] == ["dog"] * 3
    assert notes(folder)["'Dog' read as 'dog'"] == 1


def test_a_class_outside_names_is_dropped_and_a_near_miss_pointed_out(voc, tmp_path):
    voc(voc_object("dog") + voc_object("Dog", (1, 1, 9, 9)) + voc_object("helmt") + voc_object("zebra"))
    data = write(tmp_path / "d.yaml", "tasks:\n  t:\n    val: set\n    names: [helmet, dog]")
    assert read_labels(data) == {"a.JPG": [DOG]}
    dropped = [note.partition("names.")[2] for note in notes(data) if "dropped" in note]
    assert dropped == [" Did you mean 'dog'?", " Did you mean 'helmet'?", ""]


def test_the_real_datasets_load_as_exported(shared):
    data = Datasets([shared / "data" / name for name in ("aquarium", "chess", "bccd")]).checked()
    assert [len(task.names) for task in data.tasks] == [7, 13, 3]
    assert [sum(index in sample.labelled for sample in data.train) for index in range(3)] == [448, 202, 205]
