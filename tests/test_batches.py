from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import functional

from models.graph.description import Preprocessing
from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.datasets.loading.augmentation import Augmentation, augment, colour_matrix
from utils.datasets.loading.batches import StepBatches
from utils.datasets.loading.sampler import TaskSampler
from utils.datasets.loading.targets import Targets
from utils.datasets.records import Sample
from utils.images import read_image
from utils.labels.label_type import Task
from utils.training.builders import task_weights

STRONG = Augmentation(flip=0.5, scale=0.5, translate=0.2, hue=0.1, saturation=0.5, brightness=0.2)


def samples(*sizes):
    return [Sample("", (1, 1), np.zeros((0, 7)), (task,), {}) for task, size in enumerate(sizes) for _ in range(size)]


def batches(shapes, **options):
    data = Datasets([shapes]).checked()
    sampler, form = TaskSampler(data.train, 7, seed=3), Preprocessing((64, 64), 8, False, 3)
    return StepBatches(data, sampler, form, STRONG, **{"mosaic": 1, "mosaic_until": 99, "multi_scale": True, **options})


def test_an_epoch_shows_each_image_once_and_every_batch_mixes_the_tasks():
    sampler = TaskSampler(samples(90, 30), 8, seed=0)
    steps = [sampler.step(step) for step in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate(steps)) == list(range(120))
    assert {int((step >= 90).sum()) for step in steps} <= {1, 2, 3}


def test_a_step_depends_on_the_seed_and_its_number_alone():
    used, fresh, other = (TaskSampler(samples(20, 9), 4, seed) for seed in (1, 1, 2))
    in_turn = [used.step(step).tolist() for step in range(30)]
    assert [fresh.step(step).tolist() for step in reversed(range(30))] == in_turn[::-1]
    assert in_turn[0] not in (other.step(0).tolist(), in_turn[used.steps_per_epoch])


@pytest.mark.parametrize(
    ("balance", "by_size", "expected"), [(0, True, [1.8, 0.4, 3]), (1, True, [1, 2, 3]), (0, False, [1, 2, 3])]
)
def test_a_detection_task_weighs_as_its_share_of_an_epoch(balance, by_size, expected):
    tasks = [Task("large", []), Task("small", [], weight=2), Task("sky", [], labels="class", weight=3)]
    weights = task_weights(tasks, TaskSampler(samples(90, 10), 8, seed=0, balance=balance), by_size)
    assert list(weights.values()) == pytest.approx(expected)


def test_an_image_that_two_tasks_label_counts_for_both():
    sampler = TaskSampler([*samples(5, 2), Sample("", (1, 1), np.zeros((0, 7)), (0, 1), {})], 4, seed=0)
    assert [sampler.images_per_epoch(task) for task in (0, 1)] == [6, 3]


def test_balance_repeats_the_small_dataset():
    sampler = TaskSampler(samples(90, 10), 180, seed=0, balance=1)
    assert np.bincount(sampler.step(0))[[0, 95]].tolist() == [1, 9]


def test_ranks_workers_and_the_cache_see_the_pixels_of_one_process(shapes):
    (whole,), cached = batches(shapes)[5], batches(shapes)
    shares = [batches(shapes, rank=rank, ranks=2, accumulate=2)[5] for rank in (0, 1)]
    assert torch.equal(torch.cat([share[part].images for part in (0, 1) for share in shares]), whole.images)
    assert cached.fill_cache() == 24 * 64 * 64 * 3
    assert torch.equal(next(cached.load(range(5, 6), workers=1, pin_memory=False))[0].images, whole.images)


def test_multi_scale_varies_the_size_in_strides(shapes):
    source = batches(shapes)
    assert {source[step][0].images.shape[1] for step in range(30)} == {48, 56, 64, 72, 80}


def test_a_mosaic_stays_within_one_label_set_and_stops_on_time(shapes):
    source = batches(shapes, mosaic_until=4)
    source.augmentation = Augmentation()
    targets = [source[step][0].targets for step in range(8)]
    assert all(own.labelled[own.image, own.task].all() and (own.labelled.sum(1) == 1).all() for own in targets)
    whole = sum(len(sample.labels) for sample in source.data.train)
    assert sum(len(own.boxes) for own in targets[:4]) > whole == sum(len(own.boxes) for own in targets[4:])


def test_mixup_blends_two_inputs_of_one_label_set_with_all_their_boxes_and_stops_on_time(shapes):
    plain, mixed = (batches(shapes, mosaic=0, mosaic_until=2, mixup=chance) for chance in (0, 1))
    for step in range(2):
        (before,), (after,) = plain[step], mixed[step]
        assert after.targets.labelled[after.targets.image, after.targets.task].all()
        for image in range(len(after.images)):
            own, both = (batch.targets.objects_in(image).boxes.tolist() for batch in (before, after))
            assert both[: len(own)] == own
        assert len(after.targets.boxes) > 1.5 * len(before.targets.boxes)
        assert 0 < (after.images.float() - before.images).abs().max() < 0.75 * 255
    assert torch.equal(plain[2][0].images, mixed[2][0].images)


def test_a_step_of_mosaics_decodes_each_image_once(shapes, monkeypatch):
    data, decoded = Datasets([shapes.parent / "round"]).checked(), []
    monkeypatch.setattr(
        "utils.datasets.loading.batches.read_image", lambda path: decoded.append(path) or read_image(path)
    )
    sampler, form = TaskSampler(data.train, 6, seed=3), Preprocessing((64, 64), 8, False, 3)
    (batch,) = StepBatches(data, sampler, form, STRONG, mosaic=1, mosaic_until=9)[0]
    assert sorted(decoded) == sorted(data.train[index].path for index in sampler.step(0))
    assert len(batch.targets.boxes) > sum(len(data.train[index].labels) for index in sampler.step(0))


def test_the_colour_matrix_is_torchvisions_saturation_and_brightness_and_turns_the_hue():
    pixels = torch.rand(3, 9, 1, generator=torch.Generator().manual_seed(0)) * 0.3 + 0.3
    expected = functional.adjust_brightness(functional.adjust_saturation(pixels, 1.4), 0.8)
    np.testing.assert_allclose(colour_matrix(0, 1.4, 0.8) @ pixels[..., 0].numpy(), expected[..., 0], atol=1e-4)
    turned = functional.adjust_hue(pixels, 1 / 3)
    np.testing.assert_allclose(colour_matrix(1 / 3, 1, 1) @ pixels[..., 0].numpy(), turned[..., 0], atol=1e-4)


def test_threads_make_the_same_batches(shapes):
    alone, threaded = batches(shapes), batches(shapes)
    threaded.threads = 3
    assert torch.equal(alone[1][0].images, threaded[1][0].images)
    assert torch.equal(alone[1][0].targets.boxes, threaded[1][0].targets.boxes)


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("letterbox", [False, True])
def test_augmented_boxes_cover_exactly_the_objects_pixels(parts, letterbox):
    image, labels = np.zeros((60, 120, 3), np.uint8), Instances(np.float32([[0.25, 0.2, 0.5, 0.7]]), np.array([0]))
    image[12:42, 30:60] = 255
    geometry = Augmentation(flip=0.5, scale=0.5, translate=0.3)
    for seed in range(40):
        canvas, moved, _ = augment(
            [(image, labels)] * parts, (96, 64), letterbox, geometry, np.random.default_rng(seed)
        )
        inner, outer = np.zeros((2, 64, 96), bool)
        for x1, y1, x2, y2 in moved.boxes.round().astype(int):
            inner[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] = outer[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
        assert (canvas[inner] > 200).all()
        assert ((canvas[..., 0] > 200) & ~outer).sum() <= 64  # A sliver under a pixel wide has no box.


def test_a_crowded_image_gives_its_branch_a_bounded_choice_of_objects():
    def collated(*seeds):
        corners = [np.random.default_rng(seed).uniform(0, 50, (3000 if seed else 5, 2)) for seed in seeds]
        objects = [
            Instances(
                np.hstack([start, start + 9]),
                np.zeros(len(start), int),
                tasks=np.zeros(len(start), int),
                masks=np.fromiter([np.full((2, 2), 255, np.uint8)] * len(start), object),
            )
            for start in corners
        ]
        samples = [Sample("", (64, 64), np.zeros((0, 7)), (0,), {})] * len(seeds)
        targets = Targets.from_samples(samples, objects, [Task("a", ["cell"], fields={"masks": None})], (64, 64))
        return targets, targets.fields["a/masks"].rows

    targets, rows = collated(0, 1, 2)
    assert (len(targets.boxes), targets.image[rows].bincount().tolist()) == (6005, [5, 128, 128])
    assert (rows[5:133] - 5).tolist() == collated(1)[1].tolist() != (rows[133:] - 3005).tolist()


def test_a_share_of_each_teachers_unlabelled_images_is_taught_by_all(shapes):
    data = Datasets([shapes]).checked()
    data.taught = [Task("first", ["a"]), Task("second", ["b"])]
    labelled = [replace(sample, taught=(0,)) for sample in data.train[:6]]
    data.train = labelled + [replace(sample, labelled=(), labels=sample.labels[:0]) for sample in labelled]
    form = Preprocessing((32, 32), 8, False, 3)
    source = StepBatches(data, TaskSampler(data.train, 12, seed=0), form, Augmentation())
    targets = [source[step][0].targets for step in range(30)]
    has_labels = np.concatenate([own.labelled.any(1) for own in targets])
    first, second = (np.concatenate([own.taught[task] for own in targets]) for task in ("first", "second"))
    assert first.all()
    assert not second[has_labels].any()
    assert 0.15 < second[~has_labels].mean() < 0.35
