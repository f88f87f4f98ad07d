"""Semantic regions: every coding and layout of masks, augmentation, mIoU, and memory."""

import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import multiyolo
from models import UserError
from models.heads.semantic.decode import decode_regions
from models.structures.regions import NO_CLASS
from tests.bars import write_regions
from tests.helpers import TRUNK, write, write_image
from utils.datasets.dataset import Datasets
from utils.datasets.summary import summarise
from utils.labels.label_type import LABEL_TYPES, Task

REGIONS = LABEL_TYPES.pick("regions")
NAMES = ["sky", "road", "car"]
PALETTE = np.uint8([(70, 130, 180), (128, 64, 128), (0, 0, 142)])
IDS = np.zeros((50, 100), np.uint8)
IDS[25:], IDS[20:35, 10:40] = 1, 2
TABLE = "name,r,g,b\n" + "".join(f"{name},{r},{g},{b}\n" for name, (r, g, b) in zip(NAMES, PALETTE, strict=True))
YAML = f"train: images/train\nval: images/val\nnames: {NAMES}\n"


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(PALETTE.tobytes())
    return image


def write_set(mask, image_at="images/{split}/a{n}.jpg", mask_at="masks/{split}/a{n}.png", files=None, **options):
    for n, split in enumerate(("train", "val")):
        write_image(Path("set", image_at.format(split=split, n=n)), **options)
        mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
        mask.save(write(Path("set", mask_at.format(split=split, n=n)), b""))
    for name, text in (files or {}).items():
        write(Path("set", name), text)


def read(path="set"):
    """The class names, and the validation image's class map."""
    data = Datasets([path]).checked()
    (sample,) = data.val
    return data.tasks[0].names, sample.image_labels[0].class_map()


def assert_read(names, ids):
    read_names, class_map = read()
    assert read_names == names
    np.testing.assert_array_equal(class_map, ids)


@pytest.mark.parametrize(
    ("mask", "files"),
    [
        (IDS, {"data.yaml": YAML}),
        (IDS.astype(np.uint16), {"data.yaml": YAML}),
        (with_palette(IDS), {"data.yaml": YAML}),
        (np.dstack([IDS] * 3), {"data.yaml": YAML}),
        (PALETTE[IDS], {"class_dict.csv": TABLE}),
        (np.dstack([PALETTE[IDS], np.full_like(IDS, 255)]), {"class_dict.csv": TABLE}),
        (IDS * 10 + 7, {"data.yaml": YAML + "label_mapping: {7: 0, 17: 1, 27: 2}"}),
    ],
    ids=["indices", "16 bits", "palette", "grey as RGB", "colours", "RGBA", "label_mapping"],
)
def test_every_coding_gives_the_same_labels(mask, files):
    write_set(mask, files=files)
    assert_read(NAMES, IDS)


def test_255_is_ignored_among_classes_and_the_object_in_a_two_valued_mask():
    write_set(np.where(IDS == 1, 255, IDS).astype(np.uint8), files={"data.yaml": YAML})
    assert_read(NAMES, np.where(IDS == 1, NO_CLASS, IDS.astype(int)))
    Path("set/data.yaml").unlink()
    write_set((IDS == 2) * np.uint8(255))
    assert_read(["background", "foreground"], IDS == 2)


CVAT_TABLE = "# label:color_rgb:parts:actions\n" + "".join(
    f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(NAMES, PALETTE, strict=True)
)
LISTS = {"ImageSets/Segmentation/train.txt": "a0\n", "ImageSets/Segmentation/val.txt": "a1\n"}
ROBOFLOW = {f"{split}/_classes.csv": "Pixel Value, Class\n0, sky\n1, road\n2, car" for split in ("train", "val")}


@pytest.mark.parametrize(
    ("mask", "image_at", "mask_at", "files"),
    [
        (PALETTE[IDS], "JPEGImages/a{n}.jpg", "SegmentationClass/a{n}.png", LISTS | {"labelmap.txt": CVAT_TABLE}),
        (IDS, "{split}/a{n}_jpg.rf.9f.jpg", "{split}/a{n}_jpg.rf.9f_mask.png", ROBOFLOW),
        (PALETTE[IDS], "{split}/a{n}.png", "{split}_labels/a{n}_L.png", {"class_dict.csv": TABLE}),
        (PALETTE[IDS], "{split}/images/a{n}.jpg", "{split}/masks/a{n}_mask.png", {"class_dict.csv": TABLE}),
        (IDS, "images/{split}/a{n}.jpg", "truth/{split}/a{n}.png", {"data.yaml": YAML + "masks_dir: truth"}),
    ],
    ids=["VOC and CVAT", "Roboflow", "CamVid", "plain", "Ultralytics"],
)
def test_every_layout_gives_the_same_labels(mask, image_at, mask_at, files):
    write_set(mask, image_at, mask_at, files)
    assert_read(NAMES, IDS)


def test_cityscapes_gives_its_19_classes():
    image_at, mask_at = "leftImg8bit/{split}/ulm/ulm_{n}_leftImg8bit.png", "gtFine/{split}/ulm/ulm_{n}_gtFine_%s.png"
    for ending, mask in (("labelIds", np.uint8([23, 7, 1])[IDS]), ("color", PALETTE[IDS]), ("instanceIds", IDS)):
        write_set(mask, image_at, mask_at % ending)
    names, class_map = read()
    assert (len(names), names[0], names[10]) == (19, "road", "sky")
    np.testing.assert_array_equal(class_map, np.array([10, 0, NO_CLASS])[IDS])


@pytest.mark.parametrize(
    ("mask", "files", "message"),
    [
        (IDS[:, :50], {"data.yaml": YAML}, r"a\d\.png is 50 x 50 pixels.*a\d\.jpg"),
        (IDS * 2, {"data.yaml": YAML}, r"a\d\.png has the value 4"),
        (PALETTE[IDS] + (IDS == 2)[..., None], {"class_dict.csv": TABLE}, r"a\d\.png has the colour \(1, 1, 143\)"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused_by_name(mask, files, message):
    write_set(mask, files=files)
    with pytest.raises(UserError, match=message):
        read()


def test_a_smaller_mask_and_one_drawn_before_exif_turned_its_image_are_aligned():
    write_set(IDS[::2, ::2], files={"data.yaml": YAML})
    label = Datasets(["set"]).checked().val[0].image_labels[0]
    assert (REGIONS.warp(label, np.eye(2, 3), (100, 50)) == IDS[::2, ::2].repeat(2, 0).repeat(2, 1)).all()

    exif = Image.Exif()
    exif[0x0112] = 6
    write_set(IDS, exif=exif)
    Image.fromarray(IDS).save("turned.png", exif=exif)
    assert_read(NAMES, ImageOps.exif_transpose(Image.open("turned.png")))


def test_a_warp_makes_up_no_class_and_its_padding_has_none():
    write_set((IDS > 0) * np.uint8(2), files={"data.yaml": YAML})
    label = Datasets(["set"]).checked().val[0].image_labels[0]
    warped = REGIONS.warp(label, np.array([[0.7, 0.2, 10], [-0.2, 0.7, 40]]), (128, 128))
    assert set(np.unique(warped)) == {NO_CLASS, 0, 2}
    assert (warped != NO_CLASS).sum() == pytest.approx(IDS.size * 0.53, rel=0.02)


def as_prediction(ids):
    return REGIONS.as_prediction(ids.astype(np.int16), NAMES)


def test_miou_comes_from_one_table_over_the_split_without_absent_classes_or_ignored_pixels():
    rng = np.random.default_rng(0)
    labels = [rng.integers(-1, 3, size) for size in ((40, 60), (10, 10))]
    answers = [np.where(rng.random(each.shape) < 0.7, each.clip(0), rng.integers(0, 4, each.shape)) for each in labels]
    task = Task("a", [*NAMES, "absent"], labels="regions")
    scores = REGIONS.evaluate([*map(as_prediction, labels)], [*map(as_prediction, answers)], task, [], 100)
    truth, answer = (np.concatenate([each.ravel() for each in side]) for side in (labels, answers))
    truth, answer = truth[truth >= 0], answer[truth >= 0]
    ious = [100 * ((truth == k) & (answer == k)).sum() / ((truth == k) | (answer == k)).sum() for k in range(3)]
    assert scores.by_class["mIoU"][:3] == pytest.approx(ious)
    assert (scores["mIoU"], scores["accuracy"]) == pytest.approx((np.mean(ious), 100 * (truth == answer).mean()))


def test_a_prediction_is_enlarged_as_its_logits_would_be():
    logits = torch.randn(1, 5, 6, 8, generator=torch.Generator().manual_seed(0)) * 2
    expected = torch.nn.functional.interpolate(logits, scale_factor=8, mode="bilinear")[0].argmax(0).numpy()
    assert (np.asarray(decode_regions(logits[0].numpy(), 8)) == expected).mean() > 0.97


def test_memory_does_not_grow_as_classes_times_pixels():
    logits = np.random.default_rng(0).normal(size=(150, 20, 20)).astype(np.float32)
    regions = replace(decode_regions(logits, 4), size=(1000, 750))
    tracemalloc.start()
    classes = np.unique(regions.class_map())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(classes) > 100
    assert peak < 12 * 1000 * 750


def test_rare_classes_weigh_more_in_a_new_head(tmp_path):
    cfg = write(tmp_path / "a.cfg", TRUNK + "[semantic]\nlayers=top,middle\nclasses=auto\n")
    run = multiyolo.train(cfg=cfg, data=write_regions(tmp_path / "land"), epochs=1, epoch_steps=1, device="cpu")
    sky, ground, bar = run.model.graph.output("land").numbers("class_weights")
    assert bar > 1.3 > 1 > max(sky, ground)


def test_the_real_streets_load_as_published(shared):
    data = Datasets([shared / "data/streets"]).checked()
    assert (len(data.train), len(data.val), len(data.tasks[0].names)) == (367, 101, 11)
    stored = np.asarray(Image.open(data.val[0].image_labels[0].path)).astype(int)
    np.testing.assert_array_equal(data.val[0].image_labels[0].class_map(), np.where(stored == 11, NO_CLASS, stored))


def test_two_valued_masks_are_read_however_each_was_saved():
    write_set(np.dstack([np.zeros((50, 100, 3), np.uint8), (IDS == 2) * np.uint8(255)]))
    assert_read(["background", "foreground"], IDS == 2)
    Image.fromarray((IDS == 2) * np.uint8(1)).save("set/masks/train/a0.png")
    assert_read(["background", "foreground"], IDS == 2)


@pytest.mark.parametrize(
    ("mask", "files"), [(IDS, {}), (PALETTE[IDS], {"class_dict.csv": TABLE})], ids=["ids", "colours"]
)
def test_jpeg_masks_of_several_classes_are_refused(mask, files):
    write_set(mask, mask_at="masks/{split}/a{n}.jpg", files=files)
    with pytest.raises(UserError, match="is a JPEG.*as PNG"):
        read()


def test_a_yaml_without_splits_maps_the_values_and_the_summary_counts_ignored_pixels():
    write_set(np.uint8([0, 128, 255])[IDS])
    assert re.search(r"% of pixels ignored\) +9\.0 +9\.0", summarise(Datasets(["set"])))
    write(Path("set/data.yaml"), f"names: {NAMES}\nlabel_mapping: {{128: 1, 255: 2}}")
    assert_read(NAMES, IDS)
