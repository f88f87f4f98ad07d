"""Every field of an image's objects moves together."""

import numpy as np
import pytest

from models.heads.masks.mask import EDGE
from multiyolo import Instances, Result
from utils.datasets.loading.augmentation import Augmentation, augment
from utils.datasets.records import Sample


def objects():
    masks = np.empty(2, object)
    masks[0], masks[1] = np.uint8([[255, 255, 0, 0]] * 2), None
    boxes, points = np.float32([[10, 10, 50, 30], [0, 0, 8, 8]]), np.float32([[[15, 20, 2]], [[4, 4, 1]]])
    return Instances(
        boxes, np.array([1, 0]), np.float32([0.5, 0.25]), masks=masks, keypoints=points, track_ids=np.array([7, 9])
    )


@pytest.mark.parametrize("index", [1, slice(1, None), [1], np.array([False, True])])
def test_indexing_takes_the_same_rows_of_every_field(index):
    chosen = {name: values.tolist() for name, values in objects()[index].fields().items()}
    expected = {"boxes": [[0, 0, 8, 8]], "classes": [0], "scores": [0.25], "masks": [None], "track_ids": [9]}
    assert chosen == expected | {"keypoints": [[[4, 4, 1]]]}


def test_a_flip_moves_the_box_its_mask_and_its_points():
    flipped = objects().warped([[-1, 0, 100], [0, 1, 0]])
    assert flipped.boxes[0].tolist() == [50, 10, 90, 30]
    assert flipped.keypoints[0].tolist() == [[85, 20, 2]]
    assert flipped.masks[0].tolist() == [[0, 0, 255, 255]] * 2


def test_clipping_cuts_the_mask_with_the_box_and_drops_points_outside():
    clipped = objects().scaled(1, (-30, 0)).clipped((100, 100))
    assert clipped.boxes[0].tolist() == [0, 10, 20, 30]
    assert clipped.masks[0].max() < EDGE
    assert clipped.keypoints[0, 0, 2] == 0


def test_joining_fills_what_a_part_lacks():
    joined = Instances.join([Instances(np.zeros((1, 4)), np.array([3])), objects()])
    assert joined.track_ids.tolist() == [0, 7, 9]
    assert np.isnan(joined.scores[0])
    assert joined.masks[0] is None


def test_fields_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match=r"classes \(3,\)"):
        Instances(np.zeros((2, 4)), np.zeros(3, int))


def test_every_field_passes_from_a_sample_through_augmentation_to_a_result():
    sample = Sample("a.png", (100, 50), np.zeros((0, 7), np.float32), (0,), {})
    sample.objects = objects().scaled((1 / 100, 1 / 50))
    source = np.zeros((50, 100, 3), np.uint8), sample.objects
    _, moved, _ = augment([source], (200, 100), False, Augmentation(flip=1), np.random.default_rng(0))
    width, height, (first, _), attributes = result = Result.of(
        {"a": moved}, {"a": ["cat", "dog"]}, (200, 100), {"a": "boxes"}
    )
    assert (width, height, attributes) == (200, 100, {})
    assert tuple(first) == ("a", "dog", 0.5, pytest.approx((100, 20, 180, 60)), 1)
    assert (first.track, first.mask.values.tolist()) == (7, [[0, 0, 255, 255]] * 2)
    np.testing.assert_allclose(result.objects().keypoints[0], [[170, 40, 2]], rtol=1e-6)
