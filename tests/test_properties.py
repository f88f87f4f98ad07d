"""Seeded random input: a reader gives a result or a UserError, and geometry can be undone."""

import json
import random
import re

import numpy as np
import pytest

from models import UserError, load_darknet_weights
from models.cfg.section import parse_cfg
from models.graph.graph import Graph
from models.weights.darknet_weights import write_darknet_weights
from tests.helpers import WITH_CLASSIFIER, build, write, write_image
from tests.test_label_files import coco, voc_object
from utils.datasets.dataset import Datasets
from utils.geometry import Fit

WORDS = [
    *[
        "0",
        "1",
        "-1",
        "2",
        "-9",
        "1e999",
        "1e30",
        "nan",
        "0,5",
        ".5",
        "auto",
        "top",
        "²",
        "٣",
        "猫",
        "null",
        "true",
        "[]",
        "{}",
        "*",
        "&a",
        "!",
        "%",
        "../",
        "[net]",
        "[yolo]",
        "[route]",
        "[maxpool]",
    ],
    *[
        "[shortcut]",
        "[avgpool]",
        "[upsample]",
        "[reorg3d]",
        "[sam]",
        "groups=",
        "from=",
        "stride=",
        "mask=",
        "branch_at=",
        "names:",
        "tasks:",
    ],
    *["", " ", "\n", ",", "=", ":", '"', "#", "<", "\0", "\t", "9" * 5000],
]


def mutations(text, count):
    rng, tokens = random.Random(0), re.findall(r"[\w.]+|\W", text)
    for _ in range(count):
        changed = list(tokens)
        for _ in range(rng.randint(1, 3)):
            changed[rng.randrange(len(changed))] = rng.choice(WORDS + tokens[:20])
        yield "".join(changed)


def assert_results_and_refusals(read, inputs):
    outcomes = set()
    for content in inputs:
        try:
            read(content)
            outcomes.add("result")
        except UserError:
            outcomes.add("refusal")
    assert outcomes == {"result", "refusal"}


def test_any_cfg_text():
    assert_results_and_refusals(lambda text: Graph(parse_cfg(text)), mutations(WITH_CLASSIFIER, 3000))


@pytest.mark.parametrize(
    ("name", "text", "entry"),
    [
        ("a.txt", "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.5 0.1 0.3 0.4\n", "."),
        ("a.xml", f"<annotation><size><width>100</width><height>50</height></size>{voc_object('a')}</annotation>", "."),
        ("a.json", json.dumps(coco()), "a.json"),
        ("a.csv", "image,light\na.jpg,dim\n", "a.csv"),
        (
            "a.yaml",
            "tasks:\n  t:\n    val: [b.json]\n    names: {0: dog}\n    weight: 2\noverlaps: [[t, t]]\n",
            "a.yaml",
        ),
        ("a.data", "classes=2\nvalid=b.json\nnames=b.names\n", "a.data"),
    ],
)
def test_any_label_text(tmp_path, name, text, entry):
    write_image(tmp_path / "set/a.jpg")
    if entry != ".":
        write(tmp_path / "set/b.json", coco())
        write(tmp_path / "set/b.names", "cat\ndog")

    def read(content):
        write(tmp_path / "set" / name, content)
        for sample in Datasets([tmp_path / "set" / entry], training=False).checked().val:
            assert ((sample.labels[:, 3:] >= 0) & (sample.labels[:, 3:] <= 1)).all()

    assert_results_and_refusals(read, mutations(text, 800))


def test_any_weights_bytes(tmp_path):
    model, rng = build(), random.Random(0)
    with open(tmp_path / "a.weights", "wb") as file:
        write_darknet_weights(model, file)
    whole = (tmp_path / "a.weights").read_bytes()
    cuts = [rng.choice([rng.randrange(40), rng.randrange(len(whole))]) for _ in range(200)]
    inputs = [whole[:cut] for cut in cuts] + [whole[:cut] + rng.randbytes(8) + whole[cut + 8 :] for cut in cuts]
    assert_results_and_refusals(lambda data: load_darknet_weights(model, write(tmp_path / "b.weights", data)), inputs)


@pytest.mark.parametrize("letterbox", [False, True])
def test_boxes_survive_resizing_and_its_inverse(letterbox):
    rng = np.random.default_rng(0)
    for _ in range(300):
        source, canvas = tuple(rng.integers(1, 3000, 2).tolist()), tuple((32 * rng.integers(1, 20, 2)).tolist())
        fit, boxes = Fit.of(source, canvas, letterbox), rng.random((5, 4)) * (source * 2)
        np.testing.assert_allclose(fit.to_source(fit.to_input(boxes)), boxes, atol=1e-6)


@pytest.mark.parametrize("letterbox", [False, True])
def test_a_box_moves_with_its_pixels(letterbox):
    image, fit = np.zeros((100, 300, 3), np.uint8), Fit.of((300, 100), (96, 64), letterbox)
    image[25:75, 50:200] = 255
    rows, columns = np.nonzero(fit.image(image)[..., 0] > 200)
    found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert found == fit.to_input(np.array([50, 25, 200, 75])).round().tolist()
