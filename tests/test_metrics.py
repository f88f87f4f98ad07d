"""Against pycocotools."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import val
from multiyolo import Instances
from tests.helpers import TRAINED, call, flagged_rows, write
from utils.datasets.dataset import Datasets
from utils.evaluation.validation import label_of
from utils.metrics.scores import score_classes, score_detections


def reference(truth, results):
    labels = COCO()
    labels.dataset = {"info": {}, **truth}
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def score_rows(truths, found, names):
    labels = [Instances(rows[:, :4], rows[:, 5].astype(int), ignore=rows[:, 4] > 0) for rows in truths]
    return score_detections(labels, list(map(Instances.from_rows, found)), names)


def as_coco(images, fifth, image_id=lambda index: index, category_id=int):
    rows = [(index, *row) for index, own in enumerate(images) for row in own.tolist()]
    return [
        {
            "id": number + 1,
            "image_id": image_id(index),
            "category_id": category_id(label),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            fifth: value if fifth == "score" else int(value),
        }
        for number, (index, x1, y1, x2, y2, value, label) in enumerate(rows)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_pycocotools_with_crowds_ties_and_absent_classes(seed):
    rng, truths, found = np.random.default_rng(seed), [], []
    for count in rng.integers(0, 8, 30):
        origins = rng.uniform(0, 80, (count, 2))
        corners = np.hstack([origins, origins + rng.uniform(20, 60, (count, 2))])
        truths.append(np.column_stack([corners, rng.random(count) < 0.2, rng.integers(0, 3, count)]))
        guesses = np.repeat(truths[-1], rng.choice([0, 2, 3, 60]), axis=0)
        guesses[:, :4] += rng.uniform(-9, 9, (len(guesses), 4))
        guesses[:, 4] = rng.integers(1, 50, len(guesses)) / 50
        guesses[rng.random(len(guesses)) < 0.2, 5] = rng.integers(0, 4)
        found.append(guesses)
    listed = {key: [{"id": index} for index in range(count)] for key, count in (("images", 30), ("categories", 4))}
    theirs = reference({**listed, "annotations": as_coco(truths, "iscrowd")}, as_coco(found, "score"))
    ours = score_rows(truths, found, list("abcd"))
    assert [ours.overall["AP"], ours.overall["AP50"]] == pytest.approx(theirs.stats[:2] * 100, abs=1e-9)
    np.testing.assert_allclose(ours.by_class["AP"][:3], theirs.eval["precision"][:, :, :3, 0, 2].mean((0, 1)) * 100)
    assert np.isnan(ours.by_class["AP"][3])


def test_val_writes_results_with_the_datasets_own_ids_that_pycocotools_scores_alike(shapes, tmp_path):
    samples = Datasets([shapes.parent / "round"], training=False).data.val
    ids = {"image_id": lambda index: 900 - 7 * index, "category_id": lambda label: 50 - int(label) * 10}
    truth = {
        "images": [{"id": ids["image_id"](index), "file_name": sample.path} for index, sample in enumerate(samples)],
        "categories": [{"id": 40, "name": "Ring"}, {"id": 50, "name": "circle"}],
        "annotations": as_coco([flagged_rows(label_of(sample, 0)) for sample in samples], "iscrowd", **ids),
    }
    assert (
        call(val, "--weights", TRAINED, "--data", write(tmp_path / "val.json", truth), "--save-json", "--out", "v") == 0
    )
    theirs = reference(truth, json.loads((tmp_path / "v/coco_results_val.json").read_text())).stats[:2] * 100
    ap50, ap = map(float, (tmp_path / "v/metrics.csv").read_text().splitlines()[1].split(",")[3:])
    assert [ap, ap50] == pytest.approx(theirs, abs=1e-3)
    assert ap50 > 50


def test_the_confusion_matrix_counts_mix_ups_misses_and_false_alarms():
    truths = np.array([[0, 0, 10, 10, 0, 0], [20, 0, 30, 10, 0, 1], [40, 0, 50, 10, 0, 1], [60, 0, 70, 10, 1, 0]])
    found = np.array([[0, 0, 10, 10, 0.9, 0], [20, 0, 30, 10, 0.8, 0], [60, 0, 70, 10, 0.7, 0], [0, 0, 9, 9, 0.6, 1]])
    assert score_rows([truths], [found], ["a", "b"]).confusion.tolist() == [[1, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_no_detections_score_zero():
    assert score_rows([np.array([[0, 0, 9, 9, 0, 0]])], [np.zeros((0, 6))], ["a"]).overall == {"AP50": 0, "AP": 0}


def test_accuracy_and_macro_f1():
    overall = score_classes([0, 0, 0, 1, 2], [0, 0, 1, 1, 0], list("abcd")).overall
    assert overall == pytest.approx({"accuracy": 60, "F1": (2 / 3 + 2 / 3 + 0) / 3 * 100})
