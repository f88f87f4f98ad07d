"""What CVAT, LabelMe and X-AnyLabeling save beside shapes: keypoints, groups, and flags for difficult objects."""

from html import escape
from pathlib import Path

import numpy as np
import pytest

from models import UserError
from tests.helpers import notes, read_labels, write
from tests.label_writers import coco_document, cvat, cvat_image, labelme, read_objects, shape, write_beside_image

RLE = {"size": [50, 100], "counts": [510, 10, 4480]}
BOX = [[10, 10], [40, 40]]


def poses(path, split="val"):
    """Each object's labelled points, by name."""
    data, objects = read_objects(path, split=split)
    names = data.tasks[0].fields["keypoints"].names
    return [
        {name: tuple(point) for name, point in zip(names, points, strict=True) if point[2]}
        for points in objects["a.jpg"].keypoints.round(2).tolist()
    ]


@pytest.mark.parametrize(
    ("entry", "is_ignored"),
    [
        ({"segmentation": RLE, "iscrowd": 1, "attributes": {"occluded": False}}, False),
        ({"segmentation": RLE, "iscrowd": 1, "attributes": {"Occluded": True, "colour": "red"}}, False),
        ({"segmentation": RLE, "iscrowd": 1}, True),
        ({"segmentation": RLE, "iscrowd": 1, "attributes": {"colour": "red"}}, True),
        ({"segmentation": RLE, "iscrowd": 1, "attributes": {"occluded": False, "is_crowd": True}}, True),
        ({"segmentation": [], "iscrowd": 1, "attributes": {"occluded": False}}, True),
        ({"iscrowd": 0, "attributes": {"occluded": False, "difficult": True}}, True),
    ],
)
def test_cvats_brush_masks_are_no_crowds(entry, is_ignored):
    document = coco_document({"bbox": [10, 10, 1, 10]} | entry, {"bbox": [50, 10, 9, 9]})
    assert read_labels(write_beside_image("x.json", document))["a.jpg"][0] == ("dog", is_ignored, 10, 10, 11, 20)


def test_difficult_shapes_are_ignored():
    triangle = np.array([[1, 1], [9, 1], [9, 9]])
    shapes = [
        shape("cup", "rectangle", BOX, difficult=False, flags={"broken": True}),
        shape("jar", "rectangle", BOX, difficult=True),
        shape("cup", "polygon", triangle.tolist(), difficult="True"),
        shape("cup", "circle", [[70, 20], [75, 20]], flags={"Difficult": True}),
        shape("jar", "polygon", (triangle + 20).tolist(), 4),
        shape("jar", "polygon", (triangle + 30).tolist(), 4, difficult=True),
    ]
    boxes = read_labels(write_beside_image("a.json", labelme(shapes)))["a.jpg"]
    assert [box[1] for box in boxes] == [False, True, True, True, True]
    box = '<box label="cup" xtl="1" ytl="1" xbr="9" ybr="9"><attribute name="difficult">{}</attribute></box>'
    folder = write_beside_image("x.xml", cvat(cvat_image("a.jpg", box.format("true") + box.format("false"))), "cvat")
    assert [box[1] for box in read_labels(folder)["a.jpg"]] == [True, False]


def point(name, x, y, **flags):
    attributes = "".join(f' {key}="{value}"' for key, value in flags.items())
    return f'<points label="{name}" points="{x},{y}"{attributes}/>'


def skeleton_label(name, *points, svg=""):
    inner = "".join(
        f"<label><name>{point}</name><type>points</type><parent>{name}</parent></label>" for point in points
    )
    return f"<label><name>{name}</name><type>skeleton</type><svg>{escape(svg)}</svg></label>{inner}"


def test_cvats_skeletons_are_objects_with_named_points():
    svg = '<line data-node-from="3" data-node-to="1"></line>'
    svg += '<circle data-node-id="1" data-label-name="head"></circle><circle data-label-name="foot" data-node-id="3"/>'
    labels = skeleton_label("lamp", "head", "elbow", "foot", svg=svg) + skeleton_label("pole", "top", "foot")
    lamp = point("foot", 16, 40) + point("head", 10, 12, occluded=1) + point("elbow", 90, 5, outside=1)
    shapes = f'<skeleton label="lamp">{lamp}</skeleton>'
    shapes += f'<skeleton label="pole">{point("top", 60, 10)}{point("foot", 60, 30)}</skeleton>'
    shapes += f'<skeleton label="pole">{point("top", 1, 1, outside=1)}</skeleton>'
    folder = write_beside_image("x.xml", cvat(cvat_image("a.jpg", shapes), labels))
    assert read_labels(folder)["a.jpg"] == [("lamp", False, 10, 12, 16, 40), ("pole", False, 58, 10, 62, 30)]
    assert poses(folder) == [{"head": (10, 12, 1), "foot": (16, 40, 2)}, {"foot": (60, 30, 2), "top": (60, 10, 2)}]
    (task,) = read_objects(folder)[0].tasks
    assert task.names == ["lamp", "pole"]
    assert (task.fields["keypoints"].names, task.fields["keypoints"].links) == (
        ("head", "elbow", "foot", "top"),
        ((2, 0),),
    )


@pytest.mark.parametrize(
    "points",
    [point("nose", 20, 15, group_id=2), f'<skeleton label="pose" group_id="2">{point("nose", 20, 15)}</skeleton>'],
)
def test_points_that_cvat_groups_with_a_box_are_its_keypoints(points):
    shapes = f'{points}<box label="dog" group_id="2" xtl="10" ytl="10" xbr="40" ybr="40"/>{point("stray", 1, 1)}'
    folder = write_beside_image("x.xml", cvat(cvat_image("a.jpg", shapes)))
    assert read_labels(folder) == {"a.jpg": [("dog", False, 10, 10, 40, 40)]}
    assert poses(folder) == [{"nose": (20, 15, 2)}]


@pytest.mark.parametrize("seed", range(3))
def test_labelmes_points_belong_to_the_shape_of_their_group(seed):
    shapes = [
        shape("fish", "rectangle", BOX, 0),
        shape("snout", "point", [[12, 14]], 0),
        shape("tail", "point", [[45, 30]], 0, difficult=True),
        shape("fish", "polygon", [[60, 10], [90, 10], [90, 40]], 7),
        shape("scale", "rectangle", [[70, 30], [75, 35]], 7),
        shape("Tail", "point", [[88, 20]], "7"),
        shape("bubble", "point", [[20, 20]]),
        shape("bubble", "point", [[20, 20]], 3),
    ]
    folder = write_beside_image("a.json", labelme(np.random.default_rng(seed).permutation(shapes).tolist()))
    by_box = {
        box[2]: {name.lower(): point for name, point in pose.items()}
        for box, pose in zip(read_labels(folder)["a.jpg"], poses(folder), strict=True)
    }
    assert by_box == {10: {"snout": (12, 14, 2), "tail": (45, 30, 1)}, 60: {"tail": (88, 20, 2)}, 70: {}}
    assert notes(folder) == {"point shape skipped": 2}


def test_every_split_has_all_of_labelmes_points_in_one_order():
    def write_split(split, *names):
        points = [shape(name, "point", [[20 + len(name), 20]], 1) for name in names]
        write_beside_image("a.json", labelme([shape("fish", "rectangle", BOX, 1), *points]), f"set/{split}")

    write_split("train", "snout", "fin")
    write_split("val", "tail", "snout")
    for split in ("train", "val"):
        assert read_objects("set", split=split)[0].tasks[0].fields["keypoints"].names == ("snout", "fin", "tail")
    write(Path("set/data.yaml"), "train: train\nval: val\nkpt_names: [eye, tail, fin, snout]")
    assert read_objects("set")[1]["a.jpg"].keypoints[0, :, 0].round().tolist() == [0, 24, 0, 25]
    write_split("val", "tail", "tail")
    assert len(read_labels("set")["a.jpg"]) == 1
    with pytest.raises(UserError, match="a.json: 'fish': .* two points named 'tail'"):
        read_objects("set")
