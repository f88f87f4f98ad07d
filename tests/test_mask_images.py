"""Telling images and their masks from the photos of two classes."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from models import UserError
from tests.helpers import write
from utils.datasets.dataset import Datasets
from utils.datasets.discovery.mask_images import find_masks


def pixels(kind, number):
    labels = np.zeros((48, 80), np.uint8)
    labels[10 + number : 30, 20 : 50 + number] = 1
    noise = np.random.default_rng(number).integers(0, 200, (48, 80, 3), np.uint8)
    return {
        "photo": noise,
        "grey photo": noise[..., 0],
        "drawing": np.array([[200, 190, 150], [30, 90, 200]], np.uint8)[labels],
        "tall drawing": np.array([[200, 190, 150], [30, 90, 200]], np.uint8)[labels[:, :30]],
        "ids": labels,
        "binary": labels * 255,
        "colours": np.array([[0, 0, 0], [128, 0, 0]], np.uint8)[labels],
    }[kind]


def save(pattern, kind):
    paths = {number: Path("set", pattern.format(number)) for number in (0, 9, 10)}
    for number, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(kind, number)).save(path)
    return list(map(str, paths.values()))


@pytest.mark.parametrize(
    ("image", "image_kind", "mask", "mask_kind"),
    [
        ("a/{}.jpg", "photo", "b/{}.png", "ids"),
        ("scans/img{:03}.png", "grey photo", "contours/cut_{}.jpg", "binary"),
        ("Fotos/haus_{}.jpg", "photo", "Wahrheit/haus_{}_1st.png", "colours"),
        ("images/{}.jpg", "photo", "mask/{}.png", "binary"),
        ("x/wall_{}.png", "drawing", "y/wall_{}.png", "ids"),
        ("x/wall_{}.png", "drawing", "y/wall_{}_mask.png", "colours"),
        ("rgb/rgb_{}.png", "photo", "depth/depth_{}.png", "grey photo"),
        ("photos/train/{}.jpg", "photo", "truth/train/{}.png", "binary"),
        ("case_{}/slice.tif", "photo", "case_{}/slice_mask.tif", "binary"),
        ("case_{}/images/a.png", "photo", "case_{}/masks/a.png", "binary"),
    ],
)
def test_images_and_their_masks_make_no_classifier(image, image_kind, mask, mask_kind):
    images, masks = save(image, image_kind), save(mask, mask_kind)
    assert find_masks(Path("set"), sorted(images + masks)) == dict(zip(masks, images, strict=True))
    if "depth" in mask:
        with pytest.raises(UserError, match=r"depth_\d+\.png"):
            Datasets(["set"]).checked()
    else:
        assert Datasets(["set"]).checked().tasks[0].labels == "regions"
    write(Path("set/data.yaml"), "format: folders")
    assert Datasets(["set"]).checked().tasks[0].labels == "class"


@pytest.mark.parametrize(
    ("first", "first_kind", "second", "second_kind"),
    [
        ("mask/{}.jpg", "photo", "no_mask/{}.jpg", "photo"),
        ("mask/mask_{}.png", "drawing", "no_mask/no_mask_{}.png", "drawing"),
        ("masks/{}.jpg", "photo", "no masks/{}.jpg", "photo"),
        ("mask/{}.jpg", "photo", "face/{}.jpg", "photo"),
        ("label/label_{}.jpg", "photo", "cap/cap_{}.jpg", "photo"),
        ("one/{}.png", "binary", "two/{}.png", "binary"),
        ("night/{}.png", "grey photo", "day/{}.png", "photo"),
        ("art/{}.png", "tall drawing", "real/{}.png", "photo"),
    ],
)
def test_classes_whose_files_are_numbered_alike_make_a_classifier(first, first_kind, second, second_kind):
    save(first, first_kind)
    save(second, second_kind)
    assert Datasets(["set"]).checked().tasks[0].names == sorted(path.partition("/")[0] for path in (first, second))


def test_the_fields_masks(shared):
    data = Datasets([shared / "field/images-and-masks"]).checked()
    assert data.tasks[0].names == ["background", "foreground"]
    assert all(Path(one.image_labels[0].path).stem == Path(one.path).stem + "_mask" for one in data.train + data.val)
