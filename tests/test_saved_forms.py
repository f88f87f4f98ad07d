"""Masks, keypoints and turned boxes give the same values however their files were saved."""

import json
import re

import numpy as np
import pytest
from pycocotools import mask as coco

from models import UserError
from tests.helpers import read_labels, write
from tests.label_writers import (
    THREE_D,
    coco_document,
    cvat,
    cvat_image,
    labelme,
    read_objects,
    shape,
    write_beside_image,
)

QUAD = [[10.5, 10], [40, 12], [38, 30], [12, 28]]
POSE = [[20.5, 15, 2], [30, 25, 1]]
FLAT = np.ravel(QUAD).tolist()
RLE = coco.frPyObjects([FLAT], 50, 100)[0]
BBOX = {"bbox": [10.5, 10, 29.5, 20]}
CVAT_POINTS = ";".join(f"{x},{y}" for x, y in QUAD)
CVAT_SHAPES = (
    f'<polygon label="chèvre" group_id="1" points="{CVAT_POINTS}"/><skeleton label="pose" group_id="1">'
    '<points label="œil" occluded="0" points="20.5,15"/><points label="nez" occluded="1" points="30,25"/></skeleton>'
)
LABELME_SHAPES = [
    shape("chèvre", "polygon", QUAD, 1),
    shape("œil", "point", [[20.5, 15]], 1),
    shape("nez", "point", [[30, 25]], 1, difficult=True),
]
COCO_OBJECT = BBOX | {"segmentation": [FLAT], "keypoints": np.ravel(POSE).tolist()}
COCO_RLE = BBOX | {"segmentation": RLE | {"counts": RLE["counts"].decode()}}


def as_json(document):
    return json.dumps(document, indent=1, ensure_ascii=False)


# The file's name and text, and the fields that it holds.
SAMPLES = {
    "yolo polygon": ("a.txt", "0 0.105 0.2 0.4 0.24 0.38 0.6 0.12 0.56\n", {"masks", "corners"}),
    "yolo pose": ("a.txt", "0 0.2525 0.4 0.295 0.4 0.205 0.3 2 0.3 0.5 1\n", {"keypoints"}),
    "dota": ("a.txt", "gsd:0.5\n10.5 10 40 12 38 30 12 28 chèvre 0\n", {"corners"}),
    "kitti": ("a.txt", f"chèvre 0.00 0 -1.2 10.5 10 40 30 {THREE_D}\n", set()),
    "coco": (
        "x.json",
        as_json(coco_document(COCO_OBJECT, name="chèvre", keypoints=["œil", "nez"])),
        {"masks", "keypoints"},
    ),
    "coco rle": ("x.json", as_json(coco_document(COCO_RLE, name="chèvre")), {"masks"}),
    "labelme": ("a.json", as_json(json.loads(labelme(LABELME_SHAPES))), {"masks", "keypoints"}),
    "cvat": ("x.xml", cvat(cvat_image("a.jpg", CVAT_SHAPES)).replace("><", ">\n<"), {"masks", "keypoints"}),
}


def decimal_commas(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text)


# By suffix, the ways in which tools and people rewrite such a file.
REWRITES = {
    "txt": [
        decimal_commas,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ","),
        lambda text: decimal_commas(text).replace(" ", ";"),
        lambda text: re.sub(r"(\S+)", r'"\1"', decimal_commas(text)).replace(" ", ","),
        lambda text: "Survey of 2024\n\n" + text.replace("\n", "  # checked\n \n"),
    ],
    "json": [
        lambda text: re.sub(r'"\w+":', lambda key: key[0].upper(), text),
        lambda text: re.sub(r"(?<=\s)(\d+)(?=[,\s])", r"\1.0", text),
        lambda text: re.sub(r"(?<=\s)([\d.]+|true)(?=[,\s])", lambda value: f'"{decimal_commas(value[0])}"', text),
    ],
    "xml": [
        lambda text: re.sub(r"</?\w+|\w+=", lambda name: name[0].upper(), text),
        lambda text: text.replace(";", "; ").replace(",", ", ").replace('occluded="1"', 'occluded="True"'),
    ],
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_label_file_gives_the_same_values_however_it_was_saved(sample):
    name, text, fields = SAMPLES[sample]
    stem, suffix = name.split(".")
    rng = np.random.default_rng(len(text))
    for number, encoding in enumerate(np.resize(rng.permutation(ENCODINGS), 6)):
        rewritten = REWRITES[suffix][number % len(REWRITES[suffix])](text).replace(
            "\n", rng.choice(["\r\n", "\r", "\n"])
        )
        name = f"{stem}.{rng.choice([suffix, suffix.upper()])}"
        folder = write_beside_image(name, rewritten.encode(encoding), f"set{number}")
        write(folder / "data.yaml", "val: .\nnames: [chèvre]\n" + "kpt_shape: [2, 3]" * (sample == "yolo pose"))
        data, by_name = read_objects(folder)
        objects = by_name["a.jpg"]
        assert data.class_names_of(objects) == ["chèvre"]
        np.testing.assert_allclose(objects.boxes, [[10.5, 10, 40, 30]], atol=1e-3)
        derived = {"corners"} if "masks" in fields else set()  # The rectangle around the outline.
        assert {field for field in objects.registered() if objects.has(field).any()} == fields | derived
        if "masks" in fields:
            assert objects.masks[0].to_rle((100, 50)) == RLE
        for field in fields - {"masks"}:
            np.testing.assert_allclose(getattr(objects, field), [QUAD if field == "corners" else POSE], atol=1e-3)


@pytest.mark.parametrize("point", ["{} {} 1", "{} {}"])
def test_poses_without_kpt_shape_are_not_taken_for_polygons(point):
    rng = np.random.default_rng(0)
    centres = rng.uniform(0.4, 0.8, (6, 2))

    def rows(box, point):
        return "\n".join(
            " ".join([box.format(*centre), *(point.format(*centre + rng.uniform(-0.04, 0.04, 2)) for _ in range(4))])
            for centre in centres
        )

    assert len(read_labels(write_beside_image("a.txt", rows("0", "{} {}")))["a.jpg"]) == 6
    with pytest.raises(UserError, match="a.txt:1: the rows look like boxes with points.*kpt_shape"):
        read_labels(write_beside_image("a.txt", rows("0 {} {} 0.1 0.1", point)))
