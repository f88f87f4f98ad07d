"""Objects' attributes: reading them, flips, the loss, scores, and tracks."""

from pathlib import Path

import numpy as np
import pytest
import torch

from models import UserError
from models.cfg.section import Section
from models.heads.attributes.decode import decode_attributes
from models.heads.attributes.schema import Definition, ObjectAttributes, Schema
from models.heads.attributes.spec import read_schema, write_schema
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from tests.helpers import KINDS, NAMES, build, pictures, write, write_image
from tests.label_writers import coco_document, cvat, cvat_image, labelme, shape
from utils.datasets.dataset import Datasets
from utils.datasets.fields import describe_from_labels
from utils.inference.results import Result
from utils.inference.tracking.tracker import Tracker
from utils.labels.label_type import LABEL_TYPES, Task
from utils.training import Targets
from utils.training.criterion import Criterion
from utils.training.matching import Routing

FIELD = FIELDS["attributes"]
SCHEMA = Schema((Definition("helmet", ("false", "true")), Definition("view", ("front", "left", "right"))))
# The third object lacks its view.
OBJECTS = [{"view": "left", "helmet": True}, {"view": "right", "helmet": False}, {"helmet": False}]
BOXES = [[5 + 30 * index, 5, 25 + 30 * index, 40] for index in range(3)]
BOOKKEEPING = [
    {"occluded": index == 1, "rotation": 0.0, "track_id": index, "keyframe": index == 0} for index in range(3)
]


def as_cvat():
    def box(corners, values):
        inside = "".join(f'<attribute name="{k}">{str(v).lower()}</attribute>' for k, v in values.items())
        return '<box label="dog" xtl="{}" ytl="{}" xbr="{}" ybr="{}" occluded="0">{}</box>'.format(*corners, inside)

    return "x.xml", cvat(cvat_image("a.jpg", "".join(map(box, BOXES, OBJECTS))))


def as_coco():
    rows = zip(BOXES, OBJECTS, BOOKKEEPING, strict=True)
    entries = ({"bbox": [x, y, 20, 35], "attributes": own | kept | {"site": "A"}} for (x, y, *_), own, kept in rows)
    return "x.json", coco_document(*entries)


def as_voc():
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>dog</name><pose>{own.get('view', 'Unspecified')}</pose><difficult>0</difficult>"
        f"<truncated>{int(own['helmet'])}</truncated>{box.format(*corners)}</object>"
        for corners, own in zip(BOXES, OBJECTS, strict=True)
    )
    return "a.xml", f"<annotation><size><width>100</width><height>50</height></size>{objects}</annotation>"


def as_csv():
    rows = (
        f"a.jpg,100,50,dog,{','.join(map(str, corners))},{own.get('view', '')},{'yes' if own['helmet'] else 'no'}"
        for corners, own in zip(BOXES, OBJECTS, strict=True)
    )
    return "_annotations.csv", "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax,view,helmet", *rows])


def as_labelme():
    flags = ({"helmet": own["helmet"]} for own in OBJECTS)
    return "a.json", labelme([shape("dog", "rectangle", [box[:2], box[2:]], flags=next(flags)) for box in BOXES])


def read(name, content, yaml=""):
    """The task's schema, and the training objects' labels as the loss gets them."""
    for split in ("train", "val"):
        write_image(Path("set", split, "a.jpg"))
        write(Path("set", split, name), content)
    path = write(Path("set/data.yaml"), yaml or "train: train\nval: val")
    data = Datasets([path.parent], fields={"attributes": ()}).checked()
    describe_from_labels(data)
    schema, objects = data.tasks[0].fields["attributes"], data.train[0].objects
    return schema, FIELD.collate(objects.attributes[objects.has("attributes")], schema).tolist()


@pytest.mark.parametrize("written", [as_cvat, as_coco, as_csv])
def test_values_are_read_and_bookkeeping_and_constants_are_not(written):
    schema, labels = read(*written())
    assert schema.columns == [("helmet", "false"), ("helmet", "true"), ("view", "left"), ("view", "right")]
    assert labels == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 0]]


def test_vocs_pose_and_truncated_and_labelmes_flags_are_read(tmp_path, monkeypatch):
    schema, labels = read(*as_voc())
    assert (schema.names, labels) == (["pose", "truncated"], [[1, 0, 0, 1], [0, 1, 1, 0], [0, 0, 1, 0]])
    monkeypatch.chdir(write(tmp_path / "other/empty", "").parent)
    schema, labels = read(*as_labelme())
    assert (schema.names, labels) == (["helmet"], [[0, 1], [1, 0], [1, 0]])


def test_a_yaml_picks_attributes_and_a_wrong_name_is_refused():
    assert read(*as_coco(), "attributes: [view]")[0].names == ["view"]
    with pytest.raises(UserError, match="'veiw'"):
        read(*as_coco(), "attributes: [helmet, veiw]")


def test_a_flip_swaps_left_and_right_and_a_second_swaps_them_back():
    values = FIELD.stack([ObjectAttributes.label([("view", view), ("helmet", "true")]) for view in ("left", "front")])
    flip, boxes = np.array([[-1.0, 0, 9], [0, 1, 0]]), np.zeros((2, 4))
    once = FIELD.warp(values, flip, boxes, boxes)
    assert FIELD.collate(once, SCHEMA).tolist() == [[0, 1, 0, 0, 1], [0, 1, 1, 0, 0]]
    assert FIELD.collate(FIELD.warp(once, flip, boxes, boxes), SCHEMA).tolist() == [[0, 1, 0, 1, 0], [0, 1, 1, 0, 0]]


def test_a_missing_attribute_and_another_tasks_objects_teach_nothing():
    def gradient(entries):
        model = build(KINDS).train()
        outputs, targets = model(pictures(1), ["round", "angular"]), Targets.from_dicts([entries], model.tasks)
        sum(Criterion(model, Routing(NAMES))(outputs, targets, dict.fromkeys(outputs, 1)).tasks.values()).backward()
        layer = model.layers[model.graph.branches["angular/attributes"].layer]
        return sum(torch.zeros(5) if (bias := scale.output.bias).grad is None else bias.grad for scale in layer.scales)

    box = {"boxes": torch.tensor([[10.0, 10, 40, 40]]), "labels": torch.tensor([0])}
    only_helmet = gradient({"angular": box | {"attributes": np.array([[0, 1, 0, 0, 0]])}})
    assert only_helmet[0] > 0 > only_helmet[1]
    assert not only_helmet[2:].any()
    assert not gradient({"round": box}).any()


def predicted(*probabilities, classes=0, schema=SCHEMA):
    logits = np.log(probabilities)
    return decode_attributes(logits, np.zeros(len(logits), int) + classes, schema)


def test_an_object_gets_only_the_attributes_that_its_class_was_labelled_with():
    schema = Schema((Definition("helmet", ("false", "true"), (0,)), Definition("view", ("left", "right"), (0, 1))))
    person, car, tree = predicted(*[[0.2, 0.8, 0.9, 0.1]] * 3, classes=np.arange(3), schema=schema)
    assert person["helmet"] == ("true", pytest.approx(0.8))
    assert (list(person), list(car), tree) == (["helmet", "view"], ["view"], None)


def test_accuracy_counts_the_found_objects_that_have_the_attribute():
    views = [[("view", "left")], [("view", "right")], [("helmet", "true")], [("view", "front")]]
    boxes = np.array([[20.0 * index, 0, 20 * index + 10, 10] for index in range(4)])
    labels = Instances(boxes, np.zeros(4, int)).replace(attributes=FIELD.stack([*map(ObjectAttributes.label, views)]))
    found = Instances(boxes[:3], np.zeros(3, int), np.full(3, 0.9))
    found = found.replace(attributes=predicted(*[[0.1, 0.9, 0.1, 0.8, 0.1]] * 3))
    task = Task("a", ["dog"], fields={"attributes": SCHEMA})
    scores = LABEL_TYPES.pick(task.labels).evaluate([labels], [found], task, [(100, 50)], 100)
    assert scores.parts["view"].confusion.tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert (scores.parts["helmet"]["accuracy"], scores["attribute_accuracy"]) == (100, pytest.approx(200 / 3))


class Scripted:
    """Stands for a detector that sees one still object, with these chances of a helmet in turn."""

    detection_classes = {"a": ["dog"]}  # noqa: RUF012

    def __init__(self, chances):
        self.chances = iter(chances)

    def predict(self, images, down_to):
        chance = next(self.chances)
        found = Instances(np.array([[10.0, 10, 40, 40]]), np.zeros(1, int), np.array([0.9]))
        return [{"a": found.replace(attributes=predicted([1 - chance, chance, 0.2, 0.7, 0.1]))}]

    def result_of(self, predictions, size):
        return Result.of(predictions, self.detection_classes, size, {})


def test_a_track_keeps_its_attribute_through_a_flicker_and_follows_a_lasting_change():
    chances = [0.9] * 10 + [0.05] + [0.9] * 4 + [0.1] * 45
    tracker, frame = Tracker(Scripted(chances), fps=10), np.zeros((50, 50, 3), np.uint8)
    labels = [tracker(frame).detections[0].attributes["helmet"].label for _ in chances]
    assert (set(labels[:15]), set(labels[-20:])) == ({"true"}, {"false"})


def test_any_names_and_values_come_back_from_a_cfg():
    attributes = (Definition("größe, #1", ("a|b", "50% ; off"), (0, 3)), Definition("b", ("x", "y")))
    assert read_schema(Section("attributes").edited(**write_schema(attributes))).attributes == attributes
