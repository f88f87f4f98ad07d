"""Turned boxes in every format: the upright box around each, and its four corners."""

import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from models import UserError
from tests.helpers import notes, read_labels, write, write_image
from tests.label_writers import (
    coco_document,
    cvat,
    cvat_box,
    cvat_image,
    labelme,
    read_objects,
    shape,
    write_beside_image,
)
from utils.datasets.dataset import Datasets

SIZE = "<size><width>100</width><height>50</height></size>"
BNDBOX = "<bndbox><xmin>40</xmin><ymin>20</ymin><xmax>80</xmax><ymax>30</ymax></bndbox>"


def by_opencv(degrees):
    """The corners of a box of 40 x 10 pixels about (60, 25), turned clockwise, from its top left one."""
    return np.roll(cv2.boxPoints(((60, 25), (40, 10), degrees)), -1, axis=0).astype(float)


def as_row(values):
    return " ".join(map(str, np.ravel(values)))


def voc(inside):
    return f"<annotation>{SIZE}<object><name>dog</name>{inside}</object></annotation>"


def robndbox(angle):
    return f"<robndbox><cx>60</cx><cy>25</cy><w>40</w><h>10</h><angle>{angle}</angle></robndbox>"


def rotation(degrees):
    return f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"


FILES = {
    "dota": lambda degrees: ("a.txt", f"imagesource:GoogleEarth\ngsd:null\n{as_row(by_opencv(degrees))} dog 0"),
    "rolabelimg": lambda degrees: ("a.xml", voc(robndbox(math.radians(degrees)))),
    "radians": lambda degrees: ("a.txt", f"0 0.6 0.5 0.4 0.2 {math.radians(degrees)}"),
    "degrees": lambda degrees: ("a.txt", f"0 0.6 0.5 0.4 0.2 {degrees}"),
    "ultralytics": lambda degrees: ("a.txt", f"0 {as_row(by_opencv(degrees) / (100, 50))}"),
    "ultralytics with scores": lambda degrees: ("a.txt", f"0 {as_row(by_opencv(degrees) / (100, 50))} 0.9\n" * 2),
    "cvat": lambda degrees: ("x.xml", cvat(cvat_image("a.jpg", cvat_box("dog", 40, 20, 80, 30, rotation=degrees)))),
    "cvat's voc": lambda degrees: ("a.xml", voc(BNDBOX + rotation(degrees))),
    "cvat's coco": lambda degrees: (
        "x.json",
        coco_document({"bbox": [40, 20, 40, 10], "segmentation": [], "attributes": {"rotation": degrees}}),
    ),
    "x-anylabeling": lambda degrees: ("a.json", labelme([shape("dog", "rotation", by_opencv(degrees).tolist())])),
}


@pytest.mark.parametrize("degrees", [-30, 112.5])
@pytest.mark.parametrize("format", FILES)
def test_a_turned_box_keeps_its_corners_beside_the_upright_box(format, degrees):
    folder = write_beside_image(*FILES[format](degrees))
    objects = read_objects(folder)[1]["a.jpg"]
    corners = by_opencv(degrees)
    np.testing.assert_allclose(objects.corners, [corners], atol=1e-3)
    np.testing.assert_allclose(objects.boxes, [[*corners.min(0), *corners.max(0)]], atol=1e-3)
    assert Datasets([folder], training=False).checked().val[0].fields is None


def test_a_positive_angle_is_clockwise_on_the_screen():
    picture = Image.new("L", (100, 50))
    picture.paste(255, (40, 20, 80, 30))
    painted = np.asarray(picture.rotate(-70, center=(60, 25))) > 0  # Pillow turns anticlockwise.
    corners = read_objects(write_beside_image(*FILES["rolabelimg"](70)))[1]["a.jpg"].corners[0].astype(np.float32)
    assert all(cv2.pointPolygonTest(corners, (x + 0.5, y + 0.5), True) > -1 for y, x in np.argwhere(painted))


@pytest.mark.parametrize("orientation", [5, 6, 8])
def test_corners_are_scaled_and_turned_upright_with_their_box(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    folder = write_beside_image(*FILES["rolabelimg"](20))
    write_image(folder / "a.jpg", 200, 100)
    np.testing.assert_allclose(read_objects(folder)[1]["a.jpg"].corners[0], by_opencv(20) * 2, atol=1e-3)
    marked = np.zeros((50, 100), np.uint8)
    marked[tuple(by_opencv(20).astype(int).T[::-1])] = 1, 2, 3, 4
    Image.fromarray(marked).save("marked.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("marked.png")))
    write_image(folder / "a.jpg", exif=exif)
    expected = [np.argwhere(upright == mark)[0, ::-1] + 0.5 for mark in (1, 2, 3, 4)]
    np.testing.assert_allclose(read_objects(folder)[1]["a.jpg"].corners[0], expected, atol=0.5)


def test_two_boxes_that_cross_are_no_repeat():
    folder = write_beside_image("a.txt", "".join(f"0 0.5 0.5 0.4 0.2 {angle}\n" for angle in (0.5, -0.5, 0.5, -0.5)))
    assert len(read_labels(folder)["a.jpg"]) == notes(folder)["repeated box dropped"] == 2


@pytest.mark.parametrize(
    ("others", "is_angle"), [(["-0.1"], True), (["2.5"], True), (["1", "0.02"], False), (["-1", "17"], False)]
)
def test_all_splits_decide_whether_the_sixth_column_is_an_angle(others, is_angle):
    write_beside_image("a.txt", "0 0.6 0.5 0.4 0.2 0.5236", "set/val")
    write_beside_image(
        "a.txt", "0 .5 .5 .1 .1\n" * 30 + "\n".join(f"0 .5 .5 .2 .2 {end}" for end in others), "set/train"
    )
    corners = by_opencv(30 * is_angle)
    assert read_labels("set")["a.jpg"][0][2:] == pytest.approx([*corners.min(0), *corners.max(0)], abs=0.01)


@pytest.mark.parametrize(
    ("text", "name", "is_difficult"),
    [
        ("{} dog", "dog", False),
        ("{} storage tank 1\r\n", "storage tank", True),
        ("acquisition dates:2019\nimagesource:GF\ngsd:0.8\n{} 747 2", "747", True),
        ("{} 3 0", "3", False),
    ],
)
def test_dota_rows_with_any_class_and_flag(text, name, is_difficult):
    write_image(Path("set/images/a.jpg"))
    write(Path("set/labelTxt/a.txt"), text.format("12 20 42 37 36 48 6 31") + "\n1 1 9 1 9 9 1 9 5 0")
    assert read_labels("set") == {"a.jpg": [(name, is_difficult, 6, 20, 42, 48), ("5", False, 1, 1, 9, 9)]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "NaN 2 4 3 3 4 1 3 dog 0\n1 2 4 3 3 4 1 3 dog 0", "a.txt:1: a DOTA row is"),
        ("a.txt", "72,25,326,25,326,64,72,64,A TRANSCRIPTION", "a.txt:1: expected the numbers"),
        ("a.txt", "0 0.5 0.5 0.2 0.2 87.5", "a.txt:1: .*write it in radians"),
        ("a.xml", voc(robndbox(45)), "object 1 has the angle 45, which looks like degrees"),
        ("a.xml", voc(robndbox("")), "object 1 needs numbers in <robndbox>: cx, cy, w, h and angle"),
    ],
)
def test_a_turned_box_that_is_unclear_is_refused(name, text, message):
    with pytest.raises(UserError, match=message):
        read_labels(write_beside_image(name, text))


def test_the_real_turned_datasets_load_as_published(shared):
    text, thermal = (read_objects(shared / "data" / name)[1].values() for name in ("text", "thermal"))
    assert (sum(map(len, text)), sum(objects.ignored.sum() for objects in text)) == (339, 42)
    assert sum(map(len, thermal)) == 851
    assert not any(np.isnan(objects.corners).any() for objects in [*text, *thermal] if len(objects))
