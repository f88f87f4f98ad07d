"""Tiles in detection, against a finder whose predictions are exact; and in training, against the pixels."""

from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np
import pytest
from PIL import Image

import detect
import multiyolo
import train
import val
from models.graph.description import Description, Preprocessing
from models.graph.tiling import Tiling
from models.heads.masks.mask import Mask
from models.heads.predictions import Thresholds
from models.structures.boxes import pairwise_iou
from models.structures.instances import Instances
from tests.helpers import BRANCHES, FIXTURES, ONE_HEAD, TRAINED, build, call, read_jsonl, same_weights, saved, write
from tests.wedges import write_rich
from utils.datasets.dataset import Datasets
from utils.datasets.loading import batches, sampler
from utils.datasets.loading.augmentation import Augmentation
from utils.datasets.loading.tiles import with_tiles
from utils.images import read_image
from utils.inference.backends.backend import Backend
from utils.inference.tiles import predict_tiled, tile_grid

PREPROCESSING = Preprocessing((128, 128), 8, True, 3, tilings={"paint": Tiling(128, (128, 128))})


class PaintFinder(Backend):
    """Stands for a network. Each object is painted in a red of its own, and its keypoint is a green dot."""

    batch_size, streams = 3, 1
    description = Description(PREPROCESSING, {"paint": ["patch"]}, {"paint": "yolo"}, {"paint": {}})

    def predict(self, images, tasks, thresholds):
        return [{"paint": self._find(image)} for image in images]

    def _find(self, image):
        reds, counts = np.unique(image[..., 0][image[..., 2] == 255], return_counts=True)
        boxes, masks, points = [], np.empty(len(reds), object), np.zeros((len(reds), 1, 3))
        for row, red in enumerate(reds):
            pixels = (image[..., 0] == red) & (image[..., 2] == 255)
            left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
            boxes.append([left, top, left + width, top + height])
            masks[row] = pixels[top : top + height, left : left + width] * np.uint8(255)
            if len(dot := np.argwhere(pixels & (image[..., 1] == 255))):
                points[row] = *dot.mean(0)[::-1] + 0.5, 1
        found = Instances(np.array(boxes, float).reshape(-1, 4), np.zeros(len(reds), int), 0.5 + reds / 600)
        return found.replace(masks=masks, keypoints=points)[(counts > 8) & (reds % 10 == 0)]


class NearSighted(PaintFinder):
    """Finds nothing in the whole image, which it knows by its margin."""

    def _find(self, image):
        return super()._find(image * ((image[-1, -1] != 128).any()))


def paint(boxes, size=(600, 400)):
    image, masks = np.zeros((size[1], size[0], 3), np.uint8), []
    for number, (x1, y1, x2, y2) in enumerate(boxes, start=1):
        rows, columns = np.mgrid[: size[1], : size[0]] + 0.5
        masks.append(np.hypot((2 * columns - x1 - x2) / (x2 - x1), (2 * rows - y1 - y2) / (y2 - y1)) <= 1)
        image[masks[-1]] = 10 * number, 0, 255
        image[(y1 + y2) // 2 - 3 : (y1 + y2) // 2 + 3, (x1 + x2) // 2 - 3 : (x1 + x2) // 2 + 3, 1] = 255
    return image, masks


def find(image, backend=PaintFinder):
    return predict_tiled(backend(), image, PREPROCESSING, ["paint"], Thresholds())["paint"]


@pytest.mark.parametrize("backend", [PaintFinder, NearSighted])
@pytest.mark.parametrize("seed", range(12))
def test_objects_of_any_size_and_place_come_out_once_with_their_masks_and_points(seed, backend):
    rng, boxes = np.random.default_rng(seed), []
    for side in (220, 110, 70, 50, 50, 36, 36, 20, 20, 12):
        corner, sides = rng.integers(0, np.subtract((600, 400), side)), side * rng.uniform(0.7, 1, 2)
        box = np.concatenate([corner, corner + sides]).astype(int)
        boxes += [box] * (not pairwise_iou(box[None] + [-6, -6, 6, 6], np.reshape(boxes, (-1, 4))).any())
    image, masks = paint(boxes)
    found = find(image, backend)
    assert len(found) == len(boxes)
    for box, mask in zip(boxes, masks, strict=True):
        nearest = found[int(pairwise_iou(box[None], found.boxes).argmax())]
        pixels = np.asarray(Mask(nearest.masks[0], tuple(nearest.boxes[0]), (600, 400)))
        assert pairwise_iou(box[None], nearest.boxes) > 0.8
        assert (pixels & mask).sum() / (pixels | mask).sum() > 0.8
        assert nearest.keypoints[0, 0, 2] == 0 or abs(nearest.keypoints[0, 0, :2] - (box[:2] + box[2:]) / 2).max() < 5
    assert found.keypoints[..., 2].mean() >= 0.8


@pytest.mark.parametrize("small", [(200, 150, 216, 166), (180, 160, 240, 220), (270, 170, 330, 230)])
def test_a_small_object_in_front_of_a_large_one_stays(small):
    boxes = np.array([(100, 40, 480, 380), small])
    found = find(paint(boxes)[0])
    assert len(found) == 2 and pairwise_iou(boxes, found.boxes).max(1).min() > 0.85


@pytest.mark.parametrize("size", [(128, 128), (129, 50), (1000, 333), (4000, 3000)])
def test_tiles_cover_the_image_and_overlap(size):
    tiles, covered = tile_grid(size, PREPROCESSING.tile_in("paint", size)), np.zeros(size[::-1], int)
    for x1, y1, x2, y2 in tiles:
        covered[y1:y2, x1:x2] += 1
    assert covered.min() == 1 and tiles[:, 2:].max(0).tolist() == list(size)
    assert np.diff(np.unique(tiles[:, 0])).max(initial=0) <= 0.8 * 128 + 1


def test_a_real_model_finds_in_tiles_what_it_finds_in_the_parts_and_reports_its_cap(tmp_path, capsys):
    part = cv2.resize(read_image(FIXTURES / "shapes.png"), multiyolo.Detector(TRAINED).preprocessing.size)
    alone = multiyolo.Detector(TRAINED, conf_thres=0.4)(part)
    assert multiyolo.Detector(TRAINED, conf_thres=0.4, tile=500)(part) == alone
    Image.fromarray(np.tile(part, (6, 6, 1))).save("large.png")
    flags = ["--weights", TRAINED, "--source", "large.png", "--save-json", "--conf-thres", 0.4]
    for out, more in {"whole": [], "tiled": ["--tile", len(part)]}.items():
        assert call(detect, *flags, *more, "--out", out) == 0
    whole, tiled = (len(read_jsonl(tmp_path / out)[0]["detections"]) for out in ("whole", "tiled"))
    assert whole < 0.3 * 36 * len(alone.detections) and 0.75 < tiled / (36 * len(alone.detections)) < 1.25
    assert call(detect, *flags, "--tile", len(part), "--max-detections", 5) == 0
    assert "reached the cap of 5" in capsys.readouterr().err


def write_large(folder, count=3, size=(256, 192), side=20):
    """White squares on black, as YOLO labels."""
    for number in range(count):
        image, rows, rng = np.zeros((*size[::-1], 3), np.uint8), "", np.random.default_rng(number)
        for left, top in np.mgrid[: size[0] - 47 : 48, : size[1] - 47 : 48].reshape(2, -1).T + rng.integers(0, 24, 2):
            image[top : top + side, left : left + side] = 255
            rows += f"0 {(left + side / 2) / size[0]} {(top + side / 2) / size[1]} {side / size[0]} {side / size[1]}\n"
        for root, corner in ((folder, 0), (folder / "val", 1)):  # An exact copy of a training image is not scored.
            image[-1, -1] = corner
            write(root / f"labels/{number}.txt", rows)
            (root / "images").mkdir(exist_ok=True)
            Image.fromarray(image).save(root / f"images/{number}.png")
    return write(folder / "data.yaml", "train: images\nval: val/images\nnames: [square]\n")


def tile_batches(data, **augmentation):
    preprocessing = Preprocessing((64, 64), 8, True, 3).tiled(64, [data.tasks[0].name])
    data = replace(data, train=with_tiles(data, preprocessing.tilings))
    return batches.StepBatches(
        data, sampler.TaskSampler(data.train, 13, 0), preprocessing, Augmentation(**augmentation)
    )


def test_an_epoch_of_tiles_covers_each_image_once_at_its_resolution_and_slivers_are_ignored(tmp_path):
    steps = tile_batches(Datasets([write_large(tmp_path)]).checked(), translate=0.1)
    assert len(steps.data.train) == 3 * (4 * 3 + 1) and steps.sampler.steps_per_epoch == 3
    areas, ignored = [], []
    for step in range(6):
        ((images, targets, _),) = steps[step]
        for place in np.flatnonzero([bool(steps.data.train[index].cell) for index in steps.sampler.step(step)]):
            objects, drawn = targets.objects_in(place), np.zeros((64, 64), bool)
            for x1, y1, x2, y2 in objects.boxes.round().astype(int):
                drawn[y1:y2, x1:x2] = True
            assert np.array_equal(drawn, images[place, ..., 0] > 127)
            areas += (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(1).round().tolist()
            ignored += objects.ignored.tolist()
    assert max(areas) == 400 and any(ignored)
    assert all(flag == (area < 100) for area, flag in zip(areas, ignored, strict=True) if area != 100)


def test_tiles_carry_masks_and_keypoints(tmp_path):
    datasets = Datasets([write_rich(tmp_path, ["masks", "keypoints"], 4)], fields={"masks": (), "keypoints": ()})
    steps, checked = tile_batches(datasets.checked(), translate=0.1, scale=0.3), 0
    for step in range(4):
        ((images, targets, _),) = steps[step]
        for place, image in enumerate(images.numpy()):
            objects, bright = targets.objects_in(place), image[..., 0] > 180
            for values, box, points in zip(objects.masks, objects.boxes, objects.keypoints, strict=True):
                if values is not None:
                    pixels = np.asarray(Mask(values, tuple(box), (64, 64)))
                    assert bright[pixels].mean() > 0.7
                    near = cv2.distanceTransform((~pixels).view(np.uint8), cv2.DIST_L2, 3)
                    assert all(near[min(int(y), 63), min(int(x), 63)] < 5 for x, y, seen in points if seen)
                    checked += 1
    assert checked > 30


def test_each_image_is_decoded_once_an_epoch_though_few_fit_in_memory(tmp_path, monkeypatch):
    for module in (batches, sampler):
        monkeypatch.setattr(module, "POOL_BYTES", 2 * 256 * 192 * 3)
    reads = []
    monkeypatch.setattr(batches, "read_image", lambda path: reads.append(path) or read_image(path))
    steps = tile_batches(Datasets([write_large(tmp_path, 8)]).checked())
    order = np.concatenate([steps.sampler.step(step) for step in range(8)])
    assert sorted(order) == list(range(8 * 13)) and len(set(order[:13] // 13)) == 2
    for step in range(8):
        steps[step]
    assert len(reads) == 8 and len(steps._pool) == 2


def test_a_model_remembers_its_tiles_through_resuming_export_and_validation(tmp_path):
    data, cfg = write_large(tmp_path / "set"), write(tmp_path / "a.cfg", ONE_HEAD.replace("classes=2", "classes=1"))
    options = {"cfg": cfg, "data": data, "tile": 48, "batch_size": 8, "lr": 0.01, "device": "cpu", "val_every": 4}
    run = multiyolo.train(**options, epochs=12, out="a")
    assert run.model.graph.size == (48, 48) and "tile=48" in (run.folder / "model.cfg").read_text()
    (scores,) = run.scores.values()
    multiyolo.export_onnx(run.model, "a.onnx")
    again, whole = (next(iter(multiyolo.validate("a.onnx", data, tile=tile).values())) for tile in (None, 0))
    assert scores["AP50"] > 80 > whole["AP50"] and again["AP50"] == pytest.approx(scores["AP50"], abs=0.5)

    def stop(trainer, row):
        raise InterruptedError

    stop.__name__ = "on_epoch"
    with pytest.raises(InterruptedError):
        multiyolo.train(**options, epochs=2, mosaic=0.5, out="b", callbacks=[stop])
    unbroken = multiyolo.train(**options, epochs=2, mosaic=0.5, cache=True)
    assert same_weights(multiyolo.train(resume="b", device="cpu").last, unbroken.last)
    (tmp_path / "set/images/1.png").unlink()
    assert len(multiyolo.train(resume="b", epochs=3, device="cpu").history) == 3
    assert saved("b/last.pt")["training"]["sizes"] == [(256, 192)] * 3  # The next resume needs the lost one's too.
    assert not multiyolo.train(run.best, data, tile=0, epochs=1).model.graph.tilings


def test_tiles_run_with_masks_keypoints_and_attributes_in_each_back_end():
    model, image = build(BRANCHES), np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)
    options = {"conf_thres": 1e-4, "tile": 64, "max_detections": 20}
    results = [multiyolo.Detector(model, backend=name, **options)(image) for name in ("torch", "onnx")]
    for result in results:
        assert result.attributes["light"].label == multiyolo.Detector(model)(image).attributes["light"].label
        assert result.objects("round").masks.shape == (20,) and result.objects("angular").keypoints.shape == (20, 3, 3)
    for first, second in combinations(results, 2):
        np.testing.assert_allclose(first.objects().scores, second.objects().scores, atol=1e-3)


@pytest.mark.parametrize(("flags", "is_suggested"), [([], True), (["--tile", 64], False), (["--img-size", 256], False)])
@pytest.mark.parametrize("job", [["--check"], ["--epochs", 1]])
def test_tiles_are_suggested_for_boxes_that_shrink_too_far(tmp_path, capsys, flags, job, is_suggested):
    data, cfg = write_large(tmp_path / "set", 2, side=12), write(tmp_path / "a.cfg", ONE_HEAD)
    assert call(train, "--cfg", cfg, "--data", data, *job, *flags) == 0
    assert ("--tile 64 trains on crops" in capsys.readouterr().err) == is_suggested


@pytest.mark.parametrize("tile", [-1, 5, 10**7])
def test_a_bad_tile_is_named(shapes, capsys, tile):
    for command, flags in (
        (detect, ["--source", FIXTURES / "shapes.png"]),
        (val, ["--data", shapes]),
        (train, ["--data", shapes]),
    ):
        assert call(command, "--weights", TRAINED, *flags, "--tile", tile) == 2
        assert capsys.readouterr().err.startswith("Error: --tile is a whole number")


def test_a_large_image_is_read_in_strips_as_a_small_one_is(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (37, 20, 4), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("a.png", exif=exif)
    Image.fromarray(pixels[..., :3]).quantize(8).save("b.png", transparency=1)
    whole = [read_image(name) for name in ("a.png", "b.png")]
    monkeypatch.setattr("utils.images.STRIP_PIXELS", 100)
    assert whole[0].shape == (20, 37, 3) and all(map(np.array_equal, whole, map(read_image, ("a.png", "b.png"))))
