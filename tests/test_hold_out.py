import json

import pytest

from benchmarks.hold_out import Found, Labeller, hold_out
from models.errors import UserError
from tests.helpers import write, write_image
from utils.datasets.dataset import Datasets

FOUND = [
    Found("chair", 0.99, [0.0, 0.0, 0.5, 0.5]),
    Found("couch", 0.99, [0.5, 0.5, 1.0, 1.0]),
    Found("couch", 0.8, [0.5, 0.0, 1.0, 0.5]),
    Found("vase", 0.99, [0.0, 0.5, 0.5, 1.0]),
]


@pytest.fixture
def voc(tmp_path):
    """Fifteen images with a chair and fifteen with a sofa."""
    for category, (task, name) in enumerate([("first10", "chair"), ("last10", "sofa")], start=1):
        numbers = range(100 * category, 100 * category + 15)
        images = [{"id": n, "file_name": f"images/{n}.jpg", "width": 80, "height": 40} for n in numbers]
        boxes = [{"id": n, "image_id": n, "category_id": category, "bbox": [20, 10, 40, 20]} for n in numbers]
        document = {"images": images, "annotations": boxes, "categories": [{"id": category, "name": name}]}
        write(tmp_path / f"voc/{task}_train.json", json.dumps(document))
        for image in images:
            write_image(tmp_path / "voc" / image["file_name"], 80, 40)
    return tmp_path / "voc"


def test_only_held_out_images_gain_boxes_and_only_of_the_task_that_they_lack(voc, tmp_path):
    hold_out(voc, tmp_path / "held", Labeller(["chair", "couch", "vase"], lambda path: FOUND))
    text = "tasks:\n  all: {train: held/merged_train.json, val: held/val.json}"
    data = Datasets([write(tmp_path / "data.yaml", text)]).checked()
    assert (len(data.train), len(data.val), len({sample.path for sample in data.train + data.val})) == (20, 10, 30)

    def rows(samples):
        """The different label sets, as (class, ignore, corners) rows."""
        return {tuple(sorted(map(tuple, sample.labels[:, 1:].tolist()))) for sample in samples}

    chair, sofa = ((label, 0, 0.25, 0.25, 0.75, 0.75) for label in (0, 1))
    assert rows(data.train) == {(chair,), (sofa,)}
    assert rows(data.val) == {
        (chair, (1, 0, 0.5, 0.5, 1, 1), (1, 1, 0.5, 0, 1, 0.5)),
        ((0, 0, 0, 0, 0.5, 0.5), sofa),
    }


def test_a_class_that_the_labeller_lacks_is_refused(voc, tmp_path):
    with pytest.raises(UserError, match="no class couch"):
        hold_out(voc, tmp_path / "held", Labeller(["chair"], lambda path: FOUND))
