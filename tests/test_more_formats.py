"""KITTI, CSV of boxes, CVAT and LabelMe; turned boxes; and YOLO rows that hold more than a box."""

import cv2
import numpy as np
import pytest

import detect
from models import UserError
from models.structures.instances import Instances
from tests.helpers import TRAINED, call, notes, read_labels, write, write_image
from tests.label_writers import (
    EXPECTED,
    THREE_D,
    cvat,
    cvat_box,
    cvat_image,
    labelme,
    write_coco,
    write_csv,
    write_images,
    write_kitti,
    write_voc,
)
from utils.datasets.dataset import Datasets
from utils.evaluation.contact_sheets import draw_labels
from utils.evaluation.validation import score_tasks
from utils.training.setup.heads import adopt_class_order

DOG = ("dog", False, 40, 15, 60, 35)


@pytest.fixture
def one(tmp_path):
    """From a label file's name and content to the folder that has it, beside a.jpg."""

    def make(name, content):
        write_image(tmp_path / "set/a.jpg")
        return write(tmp_path / "set" / name, content).parent

    return make


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (f"dog 0.00 0 -1.2 40.00 15.00 60.00 35.00 {THREE_D}\r\n", "dog"),
        (f"dog 0 0 0 40 15 60 35 {THREE_D} 0.93", "dog"),
        (f"3 0 0 0 40 15 60 35 {THREE_D}", "3"),
        (f"guide dog 0 0 0 40 15 60 35 {THREE_D}", "guide dog"),
        (f"dog 0 0 0 40.0 15 60 35 {THREE_D}".replace(" ", ";").replace(".", ","), "dog"),
        ("type truncated occluded\n" + f"dog 0 0 0 40.0 15 60 35 {THREE_D}".replace(" ", ","), "dog"),
    ],
)
def test_kitti_rows_in_any_dress(one, row, name):
    assert read_labels(one("a.txt", row)) == {"a.jpg": [(name, *DOG[1:])]}


def test_a_short_kitti_row_is_refused_with_its_line(one):
    with pytest.raises(UserError, match=r"a\.txt:2: a KITTI row has a class and 14 numbers"):
        read_labels(one("a.txt", f"dog 0 0 0 40 15 60 35 {THREE_D}\ndog 40 15 60 35"))


def test_kitti_as_downloaded(tmp_path):
    for folder in ("training/image_2", "training/image_3", "testing/image_2"):
        write_images(tmp_path / "kitti" / folder)
    write_kitti(tmp_path / "kitti/training/label_2")
    write(tmp_path / "kitti/training/calib/a.txt", "P0: " + "7.07e+02 " * 12)
    assert read_labels(tmp_path / "kitti") == EXPECTED
    assert all("image_2" in sample.path for sample in Datasets([tmp_path / "kitti"]).checked().train)
    write(tmp_path / "kitti/ImageSets/train.txt", "a\n"), write(tmp_path / "kitti/ImageSets/val.txt", "b\n")
    assert read_labels(tmp_path / "kitti") == {"b.jpg": EXPECTED["b.jpg"]}
    write(tmp_path / "kitti/ImageSets/test.txt", "a\n")
    with pytest.raises(UserError, match="test.txt: no labels"):
        Datasets([tmp_path / "kitti"], False, split="test").checked()


def test_a_dont_care_region_is_no_class_and_excuses_every_class(one, tmp_path):
    rows = ["cat 0 0 0 10 5 30 25", "dog 0 0 0 40 15 60 35", "DontCare -1 -1 -10 70 0 100 50"]
    folder = one("a.txt", "".join(f"{row} {THREE_D}\n" for row in rows))
    data = Datasets([folder], training=False).checked()
    assert data.tasks[0].names == ["cat", "dog"]
    adopt_class_order(data, 0, ["dog", "cat"])
    assert data.val[0].labels[:, 1:3].tolist() == [[1, 0], [0, 0], [-1, 1]]

    def ap50(x):
        found = [[x, 0, x + 8, 8, 0.9, 0], [x, 0, x + 8, 8, 0.9, 1], [10, 5, 30, 25, 0.5, 1], [40, 15, 60, 35, 0.5, 0]]
        return score_tasks(data, {0: {"set": Instances.from_rows(np.array(found))}})["set"].by_class["AP50"]

    np.testing.assert_allclose([ap50(80), ap50(50)], [[100, 100], [50, 50]])
    draw_labels(Datasets([folder]).checked(), tmp_path / "labels.jpg")
    assert call(detect, "--weights", TRAINED, "--conf-thres", 1, "--complete", folder, "--out", "done") == 0
    assert [box[0] for box in read_labels("done", split="train")["a.jpg"]] == ["cat", "dog", "any"]


@pytest.mark.parametrize(
    "table",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,dog,40,15,60,35",
        "ymax,class,xmax,filename,ymin,xmin\n35,dog,60,a.jpg,15,40",
        '"image","xmin","ymin","xmax","ymax","label"\r\n"a.jpg",40.0,15.0,60.0,35.0,"dog"',
        "Survey\n\nFile;Label;X1 (px);Y1 (px);X2 (px);Y2 (px)\na.jpg;dog;40,0;15;60;35".encode("utf-16"),
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ndog,40,15,20,20,a.jpg,100,50",
        "Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId;Path\n100;50;40;15;60;35;dog;a.jpg",
        "image,class,left,top,width,height\na.jpg,dog,40,15,20,20",
        "image,class,x_center,y_center,width,height\na.jpg,dog,0.5,0.5,0.2,0.4",
        "image,LabelName,XMin,XMax,YMin,YMax\na.jpg,dog,0.4,0.6,0.3,0.7",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,dog,80,30,120,70",
        "filename,class,xmin,ymin,xmax,ymax,width,height\na.jpg,dog,40,15,60,35,20,20",
        "name,class_id,class_name,x_min,y_min,x_max,y_max\na.jpg,7,dog,40,15,60,35\na.jpg,,,,,,",
    ],
)
def test_a_csv_of_boxes_goes_by_its_header(one, table):
    folder = one("boxes.csv", table)
    assert read_labels(folder) == read_labels(folder / "boxes.csv") == {"a.jpg": [DOG]}
    assert read_labels(f"things={folder / 'boxes.csv'}") == {"a.jpg": [DOG]}


@pytest.mark.parametrize(
    ("tables", "images"), [(".", "images"), ("annotations", "images/{}"), ("data", "images"), (".", "{}")]
)
def test_a_csv_for_each_split(tmp_path, tables, images):
    for split in ("train", "val"):
        write_images(tmp_path / "set" / images.format(split))
        write_csv(tmp_path / "set" / tables, f"{split}_labels.csv")
    assert read_labels(tmp_path / "set") == read_labels(tmp_path / "set", split="train") == EXPECTED
    for split in ("train", "val"):
        write(tmp_path / "set" / tables / f"{split}_labels.csv", "")
        with pytest.raises(UserError, match=rf"{split}_labels\.csv: expected a header"):
            read_labels(tmp_path / "set", split="train")
        write_csv(tmp_path / "set" / tables, f"{split}_labels.csv")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,class,x,y,w,h\na.jpg,dog,40,15,20,20", "do not say where a box lies"),
        ('image,label,bbox\na.jpg,dog,"[40, 15, 20, 20]"', "do not say where a box lies"),
        ("image,label,xmin,ymin,xmax\na.jpg,dog,40,15,60", "do not say where a box lies"),
        ("image,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,dog,1,1,5,1,5,5,1,5", "do not say where a box lies"),
        ("image,species,xmin,ymin,xmax,ymax\na.jpg,dog,40,15,60,35", "no column is named `class`"),
        ("image,class,xmin,ymin,xmax,ymax\na.jpg,dog,40,,60,35", ":2: ymin must be a number"),
        ("image,class,xmin,ymin,xmax,ymax\na.jpg,,40,15,60,35", ":2: the box has no class"),
        ('image,class,xmin,ymin,xmax,ymax\na.jpg,dog,40,15,"1,060",35', "a fraction or thousands"),
    ],
)
@pytest.mark.parametrize("name", ["", "things="])
def test_a_csv_whose_boxes_are_unclear_is_refused(one, table, message, name):
    with pytest.raises(UserError, match=message):
        read_labels(f"{name}{one('boxes.csv', table) / 'boxes.csv'}")


def test_the_advice_on_a_csv_works_in_its_folders_yaml(one):
    one("boxes.csv", "image,species,x,y,w,h\na.jpg,dog,40,15,20,20")
    with pytest.raises(UserError, match="do not say where a box lies"):
        read_labels(one("data.yaml", "format: csv"))
    one("boxes.csv", "image,species,left,top,w,h\na.jpg,dog,40,15,20,20")
    assert read_labels(one("data.yaml", "column: species")) == {"a.jpg": [DOG]}


@pytest.mark.parametrize(("column", "train", "val"), [("split", "TRAIN", "validation"), ("is_valid", "False", "True")])
def test_a_csv_may_give_each_images_split(tmp_path, column, train, val):
    table = f"image,class,xmin,ymin,xmax,ymax,{column}\nb.jpg,cat,1,1,9,9,{train}\na.jpg,dog,40,15,60,35,{val}"
    write(write_images(tmp_path / "set") / "boxes.csv", table)
    assert (read_labels(tmp_path / "set"), list(read_labels(tmp_path / "set", split="train"))) == (
        {"a.jpg": [DOG]},
        ["b.jpg"],
    )


def test_a_csv_of_boxes_may_also_label_the_whole_image(one):
    table = one("boxes.csv", "image,class,xmin,ymin,xmax,ymax,weather\na.jpg,dog,40,15,60,35,sun") / "boxes.csv"
    tasks = Datasets([f"things={table}", f"weather={table}"], training=False).checked().tasks
    assert [(task.names, task.labels) for task in tasks] == [(["dog"], "boxes"), (["sun"], "class")]


def turned(corners, degrees):
    """By OpenCV."""
    x1, y1, x2, y2 = corners
    points = cv2.boxPoints((((x1 + x2) / 2, (y1 + y2) / 2), (x2 - x1, y2 - y1), degrees))
    return pytest.approx([*points.min(0), *points.max(0)], abs=0.01)


@pytest.mark.parametrize("degrees", [0, 10, -15, 175.5, 350])
@pytest.mark.parametrize("format", ["coco", "voc", "cvat"])
def test_a_turned_box_is_read_as_the_upright_one_around_it(tmp_path, format, degrees):
    folder = write_images(tmp_path / "set")
    if format == "coco":
        write_coco(folder, segmentation=[], attributes={"occluded": False, "rotation": degrees})
    elif format == "voc":
        write_voc(
            folder, f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        )
    else:
        write(folder / "annotations.xml", cvat(cvat_image("b.jpg", cvat_box("dog", 50, 10, 90, 40, rotation=degrees))))
    assert read_labels(folder)["b.jpg"][0][2:] == turned((50, 10, 90, 40), degrees)


def test_every_shape_of_cvat(one):
    shapes = """<polygon label="dog" group_id="3" points="40,15;45,15;45,20"/><polyline label="lane" points="1,1;9,9"/>
        <polygon label="dog" group_id="3" points="55.0,30.0;60,30;60,35"/><tag label="sun"/>
        <ellipse label="cat" cx="20" cy="20" rx="10" ry="5" rotation="90"/>
        <mask label="cat" rle="0, 50" left="70" top="10" width="10" height="5"/>"""
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("dog", "lane", "bird", "cat", "sun"))
    folder = one("annotations.xml", cvat(cvat_image("a", shapes), labels))
    assert read_labels(folder)["a.jpg"] == [DOG, ("cat", False, 15, 10, 25, 30), ("cat", False, 70, 10, 80, 15)]
    assert Datasets([folder]).data.tasks[0].names == ["dog", "bird", "cat"]
    assert notes(folder) == {"polyline skipped": 1, "tag skipped": 1}


def test_a_cvat_project_keeps_its_subsets(tmp_path):
    subsets = {"Train": "cat", "Validation": "dog", "Test": "bird"}
    for subset in subsets:
        write_image(tmp_path / f"set/images/{subset}/a.jpg")
    images = [cvat_image("a.jpg", cvat_box(name, 1, 1, 9, 9), subset) for subset, name in subsets.items()]
    write(tmp_path / "set/annotations.xml", cvat("".join(images)))
    data = Datasets([tmp_path / "set"]).checked()
    samples = [*data.train, *data.val, *Datasets([tmp_path / "set"], False, split="test").checked().val]
    assert [(sample.path.split("/")[-2], *data.class_names_of(sample.objects)) for sample in samples] == [
        *subsets.items()
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations.xml", cvat('<track label="dog"/>'), "CVAT for video"),
        ("annotations.xml", cvat(cvat_image("a.jpg", '<box label="dog" xtl="1"/>')), "a.jpg: this entry has no 'ytl'"),
        ("a.json", labelme([{"label": "dog", "points": [[1, 2]]}]), "a.json: .*two or more points"),
        ("a.json", labelme([{"label": "", "points": [[1, 2], [3, 4]]}]), "a.json: this entry has no 'label'"),
        ("a.json", labelme([])[:-1], "a.json:1: not valid json"),
    ],
)
def test_a_broken_file_of_cvat_or_labelme_is_named(one, name, content, message):
    with pytest.raises(UserError, match=message):
        read_labels(one(name, content))


def test_every_shape_of_labelme(one):
    shapes = [
        {"label": "dog", "shape_type": "rectangle", "points": [[60, 35], [40, 15]]},
        {"label": "cat", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "cat", "group_id": 1, "points": [[70, 10], [75, 10], [75, 12]]},
        {"label": "cat", "group_id": 1, "points": [[78, 13], [80, 13], [80, 15]]},
        {"label": "nose", "shape_type": "point", "points": [[50, 20]]},
        {"label": "__ignore__", "shape_type": "polygon", "points": [[0, 40], [10, 40], [10, 50]]},
    ]
    folder = one("a.json", labelme(shapes, imageData="A" * 100_000))
    cats = [("cat", False, 15, 15, 25, 25), ("cat", False, 70, 10, 80, 15)]
    assert read_labels(folder)["a.jpg"] == [DOG, *cats, ("any", True, 0, 40, 10, 50)]
    assert notes(folder) == {"point shape skipped": 1}


@pytest.mark.parametrize(
    ("shape", "points"),
    [
        ("[4, 3]", "0.1 0.1 1 0.9 0.9 1 0.5 0.5 1 0 0 0"),
        ("[4, 3]", "0.1 0.1 2 0.9 0.9 2 0.5 0.5 1 0 0 0"),
        ("[1, 3]", "0.1 0.1 2"),
        ("[1, 2]", "0.1 0.1"),
        ("[3, 2]", "0.1 0.1 0.9 0.9 -1 -1"),
        ("[3, 2]", ""),
    ],
)
def test_a_pose_row_gives_its_box(tmp_path, shape, points):
    write_image(tmp_path / "set/images/val/a.jpg")
    write(tmp_path / "set/labels/val/a.txt", f"1 0.5 0.5 0.2 0.4 {points}")
    write(tmp_path / "set/data.yaml", f"val: images/val\nkpt_shape: {shape}\nnames: [cat, dog]")
    tasks = write(tmp_path / "tasks.yaml", "tasks:\n  t:\n    val: set/images/val")
    for argument in (tmp_path / "set", tmp_path / "set/images/val", tasks):
        assert read_labels(argument) == {"a.jpg": [DOG]}


def test_pose_rows_that_kpt_shape_does_not_explain(one):
    folder = one("a.txt", "0 0.5 0.5 0.2 0.4 0.1 0.1 1 0.9 0.9 1")
    assert any("polygon" in note and "kpt_shape" in note for note in notes(folder))
    assert any("kpt_shape" in note for note in notes(one("a.txt", "0 0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.6")))
    polygons = "0 0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.6\n0 0.1 0.1 0.9 0.1 0.5 0.5"
    assert notes(one("a.txt", polygons)) == {}
    with pytest.raises(UserError, match="-1 is no corner.*kpt_shape"):
        read_labels(one("a.txt", "0 0.5 0.5 0.2 0.4 -1 -1 -1 -1"))
    with pytest.raises(UserError, match="2 looks like pixels.*give their `kpt_shape`"):
        read_labels(one("a.txt", "0 0.5 0.5 0.2 0.4 0.1 0.1 2 0.9 0.9 2"))
    with pytest.raises(UserError, match=r"a\.txt:1: with kpt_shape \[17, 3\] a row has 56 numbers, not 11"):
        read_labels(one("data.yaml", "val: .\nkpt_shape: [17, 3]"))


@pytest.mark.parametrize("score", ["", "0.9 "])
@pytest.mark.parametrize("track", [1, 1207])
def test_a_track_id_is_not_a_coordinate(one, score, track):
    one("classes.txt", "cat\ndog")
    folder = one("a.txt", f"1 0.5 0.5 0.2 0.4 {score}1\n0 0.2 0.3 0.2 0.4 {score}{track}\n")
    assert read_labels(folder) == {"a.jpg": [DOG, ("cat", False, 10, 5, 30, 25)]}
    with pytest.raises(UserError, match="50 looks like pixels"):
        read_labels(one("a.txt", f"1 50 25 20 20 {score}7"))
