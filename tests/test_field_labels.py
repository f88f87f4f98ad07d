"""Masks and keypoints, from label files through augmentation to a batch."""

import base64
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco
from pycocotools.coco import COCO

import train
from models.heads.keypoints.skeleton import COCO as COCO_POINTS
from models.structures.fields import load_fields
from multiyolo import Instances, Mask, Skeleton, Targets, UserError
from tests.helpers import call, write, write_image
from tests.wedges import SIZE, write_rich
from utils.datasets.dataset import Datasets
from utils.datasets.loading.augmentation import Augmentation, augment
from utils.datasets.loading.mirroring import Mirror
from utils.datasets.records import Sample
from utils.datasets.summary import summarise
from utils.images import read_image
from utils.labels.label_type import Task

BOTH = {"masks": (), "keypoints": ()}
L_SHAPE = [10, 10, 40, 10, 40, 20, 20, 20, 20, 40, 10, 40]
L_PIXELS = np.zeros((50, 100), bool)
L_PIXELS[10:20, 10:40] = L_PIXELS[10:40, 10:20] = True


def read(path):
    return Datasets([path], training=False, fields=BOTH).checked()


def masks_of(sample):
    """Each as it is scored, after checking that it is drawn alike for training."""
    scored = [coco.decode(own.to_rle(sample.size)) > 0 if own else None for own in sample.objects.masks]
    drawn = load_fields(sample.objects, sample.size).scaled(sample.size)
    for truth, values, box in zip(scored, drawn.masks, drawn.boxes.tolist(), strict=True):
        assert truth is None or (np.asarray(Mask(values, box, sample.size)) != truth).sum() <= 0.06 * truth.sum()
    return scored


def coco_file(*annotations, category=None, size=(100, 50), **image):
    write_image(Path("set/a.jpg"), *image.pop("pixels", size), **image)
    listed = [
        {"id": n, "image_id": 1, "category_id": 1, "bbox": [10, 10, 30, 30]} | own for n, own in enumerate(annotations)
    ]
    images = [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}]
    return write(
        Path("set/a.json"),
        {"images": images, "annotations": listed, "categories": [{"id": 1, "name": "a"} | (category or {})]},
    )


def yolo_set(rows, keys=""):
    write_image(Path("set/images/a.png"))
    write(Path("set/labels/a.txt"), rows)
    return write(Path("set/data.yaml"), f"train: images\nval: images\nnames: [a]\n{keys}")


def runs(flat):
    return np.diff(np.flatnonzero(np.diff(flat, prepend=False)), prepend=0, append=len(flat)).tolist()


def packed(pixels):
    rle = coco.encode(np.asfortranarray(pixels, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def labelme(*shapes):
    write_image(Path("set/a.png"))
    write(
        Path("set/a.json"), {"shapes": [{"label": "a"} | own for own in shapes], "imageWidth": 100, "imageHeight": 50}
    )
    return "set"


def cvat(shapes):
    write_image(Path("set/images/a.png"))
    return write(
        Path("set/a.xml"), f'<annotations><image name="a.png" width="100" height="50">{shapes}</image></annotations>'
    )


def png(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


BARS = [[[10, 10], [40, 10], [40, 20], [10, 20]], [[10, 10], [20, 10], [20, 40], [10, 40]]]
CROP = L_PIXELS[10:40, 10:40]
WAYS = {
    "polygon": lambda: coco_file({"segmentation": [L_SHAPE]}),
    "bare polygon": lambda: coco_file({"segmentation": L_SHAPE}),
    "overlapping parts": lambda: coco_file({"segmentation": np.reshape(BARS, (2, 8)).tolist()}),
    "plain rle": lambda: coco_file({"segmentation": {"size": [50, 100], "counts": runs(L_PIXELS.T.ravel())}}),
    "packed rle without a box": lambda: coco_file({"segmentation": packed(L_PIXELS), "bbox": None}),
    "another size": lambda: coco_file(
        {"segmentation": [[2 * v for v in L_SHAPE]], "bbox": [20, 20, 60, 60]}, size=(200, 100), pixels=(100, 50)
    ),
    "yolo": lambda: yolo_set("0 " + " ".join(map(str, np.divide(L_SHAPE, (100, 50) * 6)))),
    "labelme group": lambda: labelme(*({"points": bar, "group_id": 3} for bar in BARS)),
    "labelme mask": lambda: labelme({"shape_type": "mask", "points": [[10, 10], [39, 39]], "mask": png(CROP)}),
    "cvat polygon": lambda: cvat('<polygon label="a" points="10,10;40,10;40,20;20,20;20,40;10,40"/>'),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_write_a_mask_gives_one_object_with_its_pixels(way):
    (sample,) = read(WAYS[way]()).val
    (mask,) = masks_of(sample)
    assert np.array_equal(mask, L_PIXELS)
    assert sample.objects.scaled(sample.size).boxes[0] == pytest.approx([10, 10, 40, 40])


def test_cvats_runs_go_along_the_rows_and_its_ellipses_turn():
    rle = ", ".join(map(str, runs(CROP[:20].ravel())))
    shapes = f'<mask label="a" rle="{rle}" left="10" top="10" width="30" height="20"/>'
    shapes += '<ellipse label="a" cx="70" cy="25" rx="20" ry="5" rotation="45"/>'
    shapes += '<box label="a" xtl="1" ytl="1" xbr="5" ybr="5"/>'
    mask, ellipse, box = masks_of(read(cvat(shapes)).val[0])
    assert np.array_equal(mask, L_PIXELS & (np.arange(50) < 30)[:, None])
    assert (ellipse[35, 80], ellipse[15, 80], box) == (True, False, None)
    assert ellipse.sum() == pytest.approx(np.pi * 100, rel=0.03)


def test_real_coco_masks_and_points_are_those_of_pycocotools(shared):
    path = shared / "data/coco-sample/annotations/person_keypoints_val2017.json"
    truth, data = COCO(path), read(path)
    assert data.tasks[0].fields["keypoints"].filled().sigmas == COCO_POINTS.sigmas
    assert set(map(frozenset, data.tasks[0].fields["keypoints"].links)) == set(map(frozenset, COCO_POINTS.links))
    assert any(sample.objects.ignored.any() for sample in data.val)
    for sample in (sample for sample in data.val if len(sample.labels)):
        objects, annotations = sample.objects.scaled(sample.size), truth.imgToAnns[data.tasks[0].image_ids[sample.path]]
        for outline, points, annotation in zip(objects.masks, objects.keypoints, annotations, strict=True):
            assert np.array_equal(coco.decode(outline.to_rle(sample.size)), truth.annToMask(annotation))
            np.testing.assert_allclose(points.ravel(), annotation["keypoints"], atol=1e-3)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("written", [[L_SHAPE], packed(L_PIXELS)], ids=["polygon", "rle"])
def test_labels_from_before_an_exif_turn_are_turned_with_the_image(orientation, written):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (sample,) = read(coco_file({"segmentation": written, "keypoints": [35.5, 12.5, 2]}, exif=exif)).val
    marked = L_PIXELS.astype(np.uint8)
    marked[12, 35] = 2
    Image.fromarray(marked).save("marked.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("marked.png")))
    assert np.array_equal(masks_of(sample)[0], upright > 0)
    np.testing.assert_allclose(
        sample.objects.scaled(sample.size).keypoints[0, 0, :2], np.argwhere(upright == 2)[0, ::-1] + 0.5, atol=1e-4
    )


@pytest.mark.parametrize(
    ("shape", "points", "expected"),
    [
        ("[3, 3]", ".2 .4 2 .3 .6 1 .5 .5 0", [[20, 20, 2], [30, 30, 1], [0, 0, 0]]),
        ("[3, 2]", ".2 .4 0 0 -1 -1", [[20, 20, 2], [0, 0, 0], [0, 0, 0]]),
        ("[2, 3]", ".2 .4 0.9 .3 .6 0.1", [[20, 20, 0.9], [0, 0, 0]]),
        ("[1, 3]", "", [[0, 0, 0]]),
    ],
)
def test_pose_rows_are_read_as_meant(shape, points, expected):
    (sample,) = read(yolo_set(f"0 .5 .5 .8 .8 {points}", f"kpt_shape: {shape}")).val
    np.testing.assert_allclose(sample.objects.scaled(sample.size).keypoints[0], expected, atol=1e-4)


def test_a_score_after_every_polygon_is_left_out():
    rows = "0 .1 .2 .4 .2 .4 .8 0.93\n0 .5 .2 .9 .2 .9 .8 .5 .8 0.41"
    assert [mask.sum() for mask in masks_of(read(yolo_set(rows)).val[0])] == pytest.approx([450, 1200], abs=20)


def test_points_in_other_units_than_their_box_are_pointed_out():
    datasets = Datasets([coco_file({"keypoints": [0.2, 0.4, 2], "bbox": [50, 20, 9, 9]})], training=False, fields=BOTH)
    assert "keypoints all lie far from its box" in summarise(datasets)


def test_categories_with_points_of_their_own_share_one_list():
    document = json.loads(
        coco_file({"keypoints": [11, 12, 2, 13, 14, 1]}, category={"keypoints": ["p", "q"]}).read_text()
    )
    document["categories"].append({"id": 2, "name": "b", "keypoints": ["r", "p"], "skeleton": [[1, 2]]})
    document["annotations"].append(document["annotations"][0] | {"category_id": 2})
    data = read(write(Path("set/a.json"), document))
    assert data.tasks[0].fields["keypoints"] == Skeleton(3, ("p", "q", "r"), ((2, 0),))
    points = data.val[0].objects.scaled((100, 50)).keypoints.round()
    assert points.tolist() == [[[11, 12, 2], [13, 14, 1], [0, 0, 0]], [[13, 14, 1], [0, 0, 0], [11, 12, 2]]]


def test_only_cocos_points_get_cocos_sigmas():
    keys = "kpt_shape: [2, 2]\nkpt_names: {0: [a, b]}\nkpt_oks_sigmas: [0.1, 0.2]\nskeleton: [[0, 1]]\nflip_idx: [1, 0]"
    assert read(yolo_set("0 .5 .5 .8 .8", keys)).tasks[0].fields["keypoints"] == Skeleton(
        2, ("a", "b"), ((0, 1),), (0.1, 0.2), (1, 0)
    )
    assert Skeleton(17).filled().sigmas == COCO_POINTS.sigmas
    for other in (Skeleton(17, tuple("abcdefghijklmnopq")), Skeleton(17, mirrored=tuple(range(17))), Skeleton(5)):
        assert (len(set(other.filled().sigmas)), other.filled().links) == (1, ())


POSE = "kpt_shape: [2, 3]\n"
MALFORMED = {
    r"a.json: annotation 0: the mask .* 7 numbers": lambda: coco_file({"segmentation": [L_SHAPE[:7]]}),
    r"annotation 0: the mask .* far outside": lambda: coco_file({"segmentation": [[*L_SHAPE, 1e12, 0]]}),
    r"annotation 0: the mask .* add up to 7": lambda: coco_file(
        {"segmentation": {"size": [50, 100], "counts": [3, 4]}}
    ),
    r"annotation 0: the mask .* RLE": lambda: coco_file({"segmentation": {"size": [50, 100], "counts": "zz~"}}),
    r"annotation 0: the mask .* may have 1 to": lambda: coco_file(
        {"segmentation": {"size": [10**6] * 2, "counts": "1"}}
    ),
    r"annotation 0: the mask .* no 'size'": lambda: coco_file({"segmentation": {"counts": [1]}}),
    r"annotation 0: the keypoints .* 6 numbers, not 3": lambda: coco_file(
        {"keypoints": [1, 1, 2]}, category={"keypoints": ["p", "q"]}
    ),
    r"a.json: its categories' .* do not fit": lambda: coco_file(
        {}, category={"keypoints": ["p"], "skeleton": [[1, 9]]}
    ),
    r"a.txt:2: the keypoints .* fractions": lambda: yolo_set("0 .1 .1 .1 .1\n0 .5 .5 .8 .8 20 30 2 0 0 0", POSE),
    r"a.txt:1: the keypoints .* not 7": lambda: yolo_set("0 .5 .5 .8 .8 .2 .3 7 0 0 0", POSE),
    r"data.yaml:5: `flip_idx`": lambda: yolo_set("0 .5 .5 .8 .8", POSE + "flip_idx: [0, 0]"),
    r"a.json: 'a': the mask .* PNG": lambda: labelme(
        {"shape_type": "mask", "points": [[1, 1], [9, 9]], "mask": "AAAA"}
    ),
    r"a.xml: a.png: 'a': the mask .* add up": lambda: cvat(
        '<mask label="a" rle="1, 2" left="1" top="1" width="9" height="9"/>'
    ),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_label_is_named_and_stops_only_a_run_that_uses_it(message):
    path = MALFORMED[message]()
    with pytest.raises(UserError, match=message):
        read(path)
    assert not Datasets([path], training=False).errors
    shown = Datasets([path], training=False, shows_fields=True)
    assert not shown.errors and "would refuse" in summarise(shown)


def test_the_summary_says_when_unused_labels_are_too_many_to_check(monkeypatch):
    monkeypatch.setattr("utils.datasets.dataset.MAX_IMAGES_WITH_SHOWN_FIELDS", 0)
    path = coco_file({"segmentation": [L_SHAPE[:-1]]})
    text = summarise(Datasets([path], training=False, shows_fields=True))
    assert "1 objects have masks, which are neither used nor, in so large a dataset, checked" in text
    assert Datasets([path], training=False, shows_fields=True, fields={"masks": ()}).errors


def test_the_summary_counts_unused_labels_and_objects_with_only_a_box():
    path = coco_file({"segmentation": [L_SHAPE]}, {"bbox": [1, 1, 5, 5], "segmentation": []}, {"bbox": [2, 2, 5, 5]})
    assert "1 objects have masks, which are not used" in summarise(Datasets([path], training=False))
    words = " ".join(summarise(Datasets([path], training=False, fields=BOTH)).split())
    assert "(with masks) 1 (without masks) 2" in words and "not used" not in words


@pytest.mark.parametrize("seed", range(12))
def test_augmentation_keeps_masks_boxes_and_points_on_their_pixels(tmp_path, seed):
    data = Datasets([write_rich(tmp_path, BOTH, 4)], fields=BOTH).checked()
    sources = [(read_image(one.path), load_fields(one.objects, SIZE)) for one in data.train[: 4 if seed % 2 else 1]]
    settings, rng = Augmentation(0.5, 0.5, 0.3, 30 * (seed % 3 == 0)), np.random.default_rng(seed)
    image, objects, _ = augment(sources, (192, 160), seed < 6, settings, rng, mirror=Mirror(data.tasks))
    painted, covered = (image[..., 0] > 140) & (image[..., 2] < 100), np.zeros((160, 192), bool)
    for values, box, points in zip(objects.masks, objects.boxes.tolist(), objects.keypoints, strict=True):
        covered |= (own := np.asarray(Mask(values, box, (192, 160))))
        if own.sum() > 50:
            places = np.argwhere(own)[:, ::-1]
            np.testing.assert_allclose([*places.min(0), *places.max(0) + 1], box, atol=3)
            assert all(np.hypot(*(places - (x, y)).T).min() < 5 for x, y, seen in points if seen)
        assert not points[:, 2].all() or points[1, 0] < points[2, 0]
    assert (covered & painted).sum() / (covered | painted).sum() > 0.85


def test_a_flip_swaps_classes_that_have_a_side_and_spares_tasks_that_cannot_be_swapped():
    names = ["left_mirror", "hood", "Right Mirror", "frontLeftDoor", "frontRightDoor", "left luggage", "L", "R"]
    posed = [Task("p", ["x"], fields={"keypoints": own}) for own in (Skeleton(17), Skeleton(2, ("l_eye", "r_eye")))]
    mirror = Mirror([Task("cars", names), *posed, Task("facing", ["left", "right"], labels="class")])
    objects = Instances(np.zeros((10, 4)), np.array([*range(8), -1, 0]), tasks=np.array([0] * 9 + [2]))
    swapped = mirror.swap(objects.replace(keypoints=np.arange(60).reshape(10, 2, 3)))
    assert swapped.classes.tolist() == [2, 1, 0, 4, 3, 5, 6, 7, -1, 0]
    assert swapped.keypoints[8:, :, 0].tolist() == [[48, 51], [57, 54]]
    samples = [Sample("", (1, 1), np.zeros((0, 7)), *own) for own in (((0, 2), {}), ((0, 1), {}), ((0,), {3: 0}))]
    assert list(map(mirror.allows, samples)) == [True, False, False]


def test_torchvisions_masks_and_keypoints_are_taken():
    entry = {"boxes": torch.tensor([[10.0, 10, 40, 40]] * 2), "labels": torch.tensor([0, 1])}
    rich = entry | {
        "masks": torch.tensor(np.stack([L_PIXELS & False, L_PIXELS])),
        "keypoints": torch.tensor([[[12.0, 13, 1]], [[0, 0, 0]]]),
    }
    targets = Targets.from_torchvision([entry, rich], "a")
    assert [own.rows.tolist() for own in targets.fields.values()] == [[3], [2]]
    objects = targets.objects_in(1)
    assert (np.asarray(Mask(objects.masks[1], (10, 10, 40, 40), (100, 50))) != L_PIXELS).sum() < 25
    assert objects.keypoints[0].tolist() == [[12, 13, 1]]
    with pytest.raises(ValueError, match="needs `masks` of"):
        Targets.from_torchvision([entry | {"masks": torch.zeros(1, 5, 5)}], "a")


def test_check_draws_masks_and_points(tmp_path):
    sheets = []
    for fields in ("", "masks", "keypoints"):
        assert (
            call(
                train,
                "--data",
                f"a={write_rich(tmp_path / f'set{fields}', fields, 1)}",
                "--check",
                "--out",
                f"o{fields}",
            )
            == 0
        )
        sheets.append(read_image(f"o{fields}/samples.jpg").astype(int))
    masked, pointed = ((abs(sheet - sheets[0]).max(2) > 25).sum() for sheet in sheets[1:])
    assert masked > 10_000 > pointed > 300


@pytest.mark.parametrize("seed", range(20))
def test_a_masks_rle_and_polygon_are_its_pixels(seed):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(-15, 20, 2)
    mask = Mask(np.uint8(rng.random((4, 5)) > 0.4) * 255, (*corner, *corner + rng.uniform(20, 70, 2)), (40, 30))
    pixels, polygon = np.asarray(mask), mask.to_polygon()
    assert mask.to_rle() == packed(pixels) and mask.area == pixels.sum()
    drawn = coco.decode(coco.frPyObjects([polygon.ravel().tolist()], 30, 40))[..., 0] if len(polygon) else False
    assert (drawn != pixels).sum() <= 0.03 * pixels.sum()


def test_a_masks_memory_follows_its_box():
    mask = Mask(np.full((8, 8), 255, np.uint8), (2000, 1000, 2100, 1100), (4000, 3000))
    mask.to_rle()
    tracemalloc.start()
    rle, _ = mask.to_rle(), mask.to_polygon()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert coco.toBbox(rle).tolist() == [2000, 1000, 100, 100] and peak < 500_000
