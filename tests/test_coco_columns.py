"""Every COCO file is read into columns, and an unusual annotation costs only itself."""

import pytest

from models import UserError
from tests.helpers import write, write_image
from utils.datasets import box_columns
from utils.datasets.box_columns import BoxColumns
from utils.datasets.dataset import Datasets

BBOX = [40, 15, 20, 10]
ROW = [0, 0, 0, 0.4, 0.3, 0.6, 0.5]
SQUARE = [[40, 15, 60, 15, 60, 25, 40, 25]]
# Runs go down the columns of an image of 100 x 50.
RLE = {"size": [50, 100], "counts": [40 * 50 + 15, *[10, 40] * 19, 10, 25 + 40 * 50]}


def annotation(image, **others):
    return {"id": image, "image_id": image, "category_id": 1, "bbox": BBOX} | others


@pytest.fixture
def read(tmp_path):
    """Reads three images with one box each: the middle one's is given, and any further annotations follow."""

    def read_with(middle, *more):
        for image in range(3):
            write_image(tmp_path / f"{image}.png", 100, 50)
        document = {
            "images": [{"id": image, "file_name": f"{image}.png", "width": 100, "height": 50} for image in range(3)],
            "categories": [{"id": 0, "name": "pets"}, {"id": 1, "name": "dog", "supercategory": "pets"}],
            "annotations": [annotation(0), middle, annotation(2), *more],
        }
        datasets = Datasets([write(tmp_path / "set.json", document)], training=False)
        datasets.checked()
        return datasets

    return read_with


@pytest.fixture
def built(monkeypatch):
    """The corners of each box that is built as a Python object."""
    corners, make_boxes = [], BoxColumns.make_boxes

    def recording(columns, span):
        boxes = make_boxes(columns, span)
        corners.extend(box.corners for box in boxes)
        return boxes

    monkeypatch.setattr(BoxColumns, "make_boxes", recording)
    return corners


def rows(datasets):
    return [row for sample in datasets.data.val for row in sample.labels.tolist()]


@pytest.mark.parametrize(
    "middle",
    [
        annotation(1),
        annotation(1, attributes={"occluded": False, "rotation": "none"}),
        annotation(1, ignore=0, iscrowd="0", score=0.5),
        annotation(1, keypoints=[50, 20, 2]),
        annotation(1, image_id="1", category_id=1.0),
        annotation(1, bbox=["40", "15,0", 20, 10.0]),
        annotation(1, bbox=[45, 10, 10, 20], attributes={"Rotation": 90}),
        annotation(1, segmentation=SQUARE, attributes={"rotation": 90}),
        annotation(1, bbox=None, segmentation=SQUARE),
        annotation(1, bbox=[], segmentation=RLE),
        {key.upper(): value for key, value in annotation(1).items()},
    ],
    ids=lambda middle: str(middle)[9:90],
)
def test_an_unusual_annotation_reads_the_same_and_no_box_is_built(read, built, middle):
    datasets = read(middle)
    assert rows(datasets) == [pytest.approx(ROW)] * 3
    assert datasets.reports["set"].counts == {"unused parent category left out": 1}
    assert built == []


def test_boxes_of_unlisted_images_and_categories_are_dropped_unread(read, built):
    datasets = read(annotation(1), annotation(9, bbox="bad"), annotation(0, category_id=[1]))
    assert rows(datasets) == [pytest.approx(ROW)] * 3
    examples = datasets.reports["set"].examples
    assert examples["box of an unlisted image dropped"][0].endswith("set.json: annotation 9")
    assert examples["box of an unlisted category dropped"][0].endswith("set.json: annotation 0")
    assert built == []


def test_only_the_image_that_needs_repair_has_its_boxes_built(read, built):
    datasets = read(annotation(1, bbox=[90, 15, 20, 10]))
    assert rows(datasets) == [pytest.approx(row) for row in (ROW, [0, 0, 0, 0.9, 0.3, 1, 0.5], ROW)]
    assert built == [(90, 15, 110, 25)]


@pytest.mark.parametrize("flag", [{"ignore": 1}, {"iscrowd": "True"}, {"IsCrowd": 1.0}])
def test_either_flag_makes_a_box_ignored(read, flag):
    assert [row[2] for row in rows(read(annotation(1, **flag)))] == [0, 1, 0]


def test_unused_masks_and_keypoints_are_counted_as_they_are_in_built_boxes(read, built, monkeypatch):
    annotations = [
        annotation(1, keypoints=[50, 20, 2], segmentation=SQUARE),
        annotation(1, bbox=[1, 1, 5, 5], keypoints=[2, 2, 1]),
        annotation(1, bbox=[2, 2, 5, 5], keypoints=[0, 0, 0]),
        annotation(1, bbox=[3, 3, 5, 5], keypoints=[4, 4, 2], segmentation=RLE, iscrowd=1),
    ]
    from_columns = read(*annotations)
    assert (from_columns.field_readers["set"].unused, built) == ({"masks": 1, "keypoints": 2}, [])
    monkeypatch.setattr(box_columns, "ROUNDING", -1)  # Every box then seems to need repair.
    from_boxes = read(*annotations)
    assert (from_boxes.field_readers["set"].unused, len(built)) == ({"masks": 1, "keypoints": 2}, 6)
    assert rows(from_boxes) == rows(from_columns)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (annotation(1, bbox=[1, 2, 3]), "not enough values"),
        (annotation(1, bbox=[True, 2, 3, 4]), "could not convert"),
        (annotation(1, bbox=[float("nan"), 2, 3, 4]), "not a finite number"),
        (annotation(1, bbox=[10**400, 2, 3, 4]), "not a finite number"),
        ({"image_id": 1, "category_id": 1}, "has no 'bbox'"),
        (7, "has no 'image_id'"),
    ],
    ids=["short", "bool", "nan", "huge", "missing", "no object"],
)
def test_the_first_unreadable_annotation_is_the_one_refused(read, middle, message):
    with pytest.raises(UserError, match=message):
        read(middle, {"image_id": 0})
