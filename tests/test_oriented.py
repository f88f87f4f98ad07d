"""Oriented boxes: overlaps, NMS and AP against shapely; the loss; augmentation; and tiles."""

import math

import cv2
import numpy as np
import pytest
import torch
from shapely import Polygon

import multiyolo
from models.graph.description import Description, Preprocessing
from models.graph.tiling import Tiling
from models.heads.oriented.decode import select_oriented
from models.heads.oriented.gaussians import angle_error, axes_of_corners, axes_of_predictions, bhattacharyya
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from models.structures.overlaps import cut_to, nms, object_iou
from models.structures.polygons import boxes_around, fit_rectangles, rectangle_corners
from tests.bars import write_bars
from tests.helpers import ONE_HEAD, write
from tests.label_writers import coco_document, read_objects, write_beside_image
from utils.datasets.dataset import Datasets
from utils.datasets.loading.augmentation import Augmentation, augment
from utils.images import read_image
from utils.inference.backends.backend import Backend
from utils.inference.tiles import predict_tiled
from utils.metrics.scores import score_detections


def random_rectangles(rng, count):
    return np.column_stack([rng.uniform(0, 60, (count, 2)), rng.uniform(2, 50, (count, 2)), rng.uniform(-4, 4, count)])


def objects(corners, scores=None, classes=0):
    corners = np.array(corners, float)
    return Instances(boxes_around(corners), np.zeros(len(corners), int) + classes, scores).replace(corners=corners)


def iou(first, second):
    first, second = Polygon(first), Polygon(second)
    return first.intersection(second).area / first.union(second).area


def degrees(corners):
    """The direction of the longer side, from -90 to 90."""
    x, y = max(np.diff(corners[:3], axis=0), key=np.linalg.norm)
    return (math.degrees(math.atan2(y, x)) + 90) % 180 - 90


def test_the_overlap_is_shapelys_also_where_edges_coincide_or_a_label_is_no_rectangle():
    rng = np.random.default_rng(0)
    on_a_grid = np.column_stack([rng.integers(1, 6, (15, 4)) * 8, rng.integers(0, 8, 15) * math.pi / 4])
    turned = rectangle_corners(np.concatenate([random_rectangles(rng, 25), on_a_grid]))
    corners = [
        *turned,
        *turned[:5, ::-1],
        [[0, 0], [50, 5], [20, 20], [5, 50]],
        [[10, 10], [50, 10], [40, 30], [20, 35]],
    ]
    expected = [[iou(first, second) for second in corners] for first in corners]
    np.testing.assert_allclose(object_iou(objects(corners), objects(corners)), expected, atol=1e-6)


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_nms_keeps_what_a_greedy_search_with_shapely_keeps(threshold):
    rng = np.random.default_rng(1)
    corners, classes, kept = rectangle_corners(random_rectangles(rng, 200)), rng.integers(0, 2, 200), []
    for row in range(200):
        kept += [row] * all(classes[at] != classes[row] or iou(corners[at], corners[row]) <= threshold for at in kept)
    assert 10 < len(kept) < 190
    assert nms(objects(corners, np.linspace(1, 0.1, 200), classes), threshold, 300).tolist() == kept


def test_thin_neighbours_at_45_degrees_are_all_kept_as_they_are():
    rectangles = np.array([[50 + 5 * step, 50 - 5 * step, 150, 6, math.pi / 4] for step in range(4)])
    output = np.column_stack([rectangles[:, :2], np.full((4, 2), 110), np.full((4, 2), 5), rectangles[:, 2:]])
    found = select_oriented(output, Thresholds(), objectness=True)
    np.testing.assert_allclose(found.corners[np.argsort(found.predictions)], rectangle_corners(rectangles))


def test_ap_counts_a_detection_at_the_thresholds_that_shapelys_overlap_passes():
    label = rectangle_corners(np.array([[50, 50, 80, 16, 0.6]]))
    for angle in (0.62, 0.7, 0.8, -0.6):
        found = rectangle_corners(np.array([[50, 50, 80, 16, angle]]))
        scores = score_detections([objects(label)], [objects(found, np.ones(1))], ["bar"])
        assert scores["AP"] == pytest.approx(100 * np.mean(iou(label[0], found[0]) >= np.linspace(0.5, 0.95, 10)))
    assert scores["AP50"] == 0  # Though its upright box is the label's.


def loss(prediction, corners):
    predicted, target = axes_of_predictions(torch.tensor(prediction).double()), axes_of_corners(torch.tensor(corners))
    return [bhattacharyya(predicted, target).item(), angle_error(predicted, target).item()]


@pytest.mark.parametrize("height", [8, 30])
def test_the_loss_is_one_however_a_box_is_written(height):
    corners = rectangle_corners(np.array([[20, 20, 30, height, 0.3]]))[0]
    expected = loss([22, 19, 26, 12, 0.5], corners)
    assert min(expected) > 0.01
    for start in range(4):
        for order in (np.roll(corners, start, axis=0), np.roll(corners[::-1], start, axis=0)):
            for prediction in ([26, 12, 0.5], [12, 26, 0.5 + math.pi / 2], [26, 12, 0.5 - math.pi]):
                assert loss([22, 19, *prediction], order) == pytest.approx(expected, rel=1e-5)
    assert loss([20, 20, 30, height, 0.3], corners) == pytest.approx([0, 0], abs=1e-3)


def test_the_loss_has_no_jump_where_the_angle_wraps_and_turns_a_square():
    square = rectangle_corners(np.array([[0.0, 0, 20, 20, 0]]))[0]
    losses = np.array([loss([0, 0, 20, 20, angle], square) for angle in np.radians(np.arange(-180, 181, 5))])
    assert abs(np.diff(losses, axis=0)).max() < 0.2
    assert losses[[36, 45, 54], 1] == pytest.approx([0, 1, 0], abs=1e-3)


@pytest.mark.parametrize("letterbox", [True, False], ids=["letterboxed", "stretched"])
def test_after_flips_turns_and_stretching_the_corners_are_a_rectangle_on_the_painted_bar(tmp_path, letterbox):
    data = Datasets([write_bars(tmp_path)], fields={"corners": ()}).checked()
    settings, rng, checked = Augmentation(flip=0.5, rotate=60, scale=0.1), np.random.default_rng(0), 0
    for sample in data.train[:12]:
        image, found, _ = augment([(read_image(sample.path), sample.objects)], (128, 128), letterbox, settings, rng)
        is_bar = np.ptp(image, axis=2) > 120
        for corners in found.corners[~found.ignored]:
            assert np.dot(corners[1] - corners[0], corners[2] - corners[1]) == pytest.approx(0, abs=0.1)
            inside = cv2.fillConvexPoly(np.zeros(is_bar.shape, np.uint8), np.int32((corners - 0.5) * 16), 1, shift=4)
            assert is_bar[inside > 0].mean() > 0.8
            checked += 1
    assert checked > 18


def test_a_crop_shortens_a_box_and_keeps_its_angle():
    whole = objects(rectangle_corners(np.array([[50, 50, 80, 10, math.radians(30)]])))
    (cut,) = cut_to(whole, np.array([0, 0, 50, 100])).corners
    assert degrees(cut) == pytest.approx(30, abs=0.01)
    assert fit_rectangles(cut[None])[0, 2:4] == pytest.approx([40 + 5 * math.tan(math.radians(30)), 10], abs=0.05)


def test_a_polygon_gives_the_smallest_rectangle_around_it():
    outline = [20, 10, 35, 15, 50, 20, 47, 29, 17, 19]
    folder = write_beside_image("x.json", coco_document({"bbox": [17, 10, 33, 19], "segmentation": [outline]}))
    (corners,) = read_objects(folder)[1]["a.jpg"].corners
    assert iou(corners, Polygon(np.reshape(outline, (-1, 2))).minimum_rotated_rectangle.exterior.coords) > 0.999


class BarFinder(Backend):
    """Stands for a network. Each bar is painted in a red of its own."""

    batch_size, streams = 3, 1
    preprocessing = Preprocessing((128, 128), 8, True, 3, tilings={"bars": Tiling(128, (128, 128))})
    description = Description(preprocessing, {"bars": ["bar"]}, {"bars": "oriented"}, {"bars": {}})

    def predict(self, images, tasks, thresholds):
        return [{"bars": self._find(image * (image[-1, -1] != 128).any())} for image in images]

    def _find(self, image):
        pixels = [np.argwhere(image[..., 0] == red)[:, ::-1] + 0.5 for red in range(50, 250, 50)]
        corners = [cv2.boxPoints(cv2.minAreaRect(np.float32(points))) for points in pixels if len(points) > 60]
        return objects(np.reshape(corners, (-1, 4, 2)), np.full(len(corners), 0.9))


def test_tiles_give_each_bar_once_though_it_crosses_several_and_lies_beside_another():
    rectangles = np.array([[190, 150, 260, 12, 0.7], [175, 170, 260, 12, 0.7], [330, 60, 60, 14, -0.4]])
    image, truths = np.zeros((300, 400, 3), np.uint8), rectangle_corners(rectangles)
    for number, corners in enumerate(truths, start=1):
        cv2.fillConvexPoly(image, np.int32((corners - 0.5) * 16), (50 * number, 0, 0), shift=4)
    found = predict_tiled(BarFinder(), image, BarFinder.preprocessing, ["bars"], Thresholds())["bars"]
    assert len(found) == 3
    assert min(max(iou(corners, truth) for corners in found.corners) for truth in truths) > 0.8


def test_oriented_is_refused_for_anchors_and_for_upright_labels(shapes, tmp_path):
    cfg = write(tmp_path / "a.cfg", ONE_HEAD)
    with pytest.raises(multiyolo.UserError, match=r"\[yolo\]"):
        multiyolo.train(cfg=cfg, data=write_bars(tmp_path / "bars"), oriented=True)
    with pytest.raises(multiyolo.UserError, match="DOTA"):
        multiyolo.train(cfg=cfg, data=shapes.parent / "round", oriented=True)
