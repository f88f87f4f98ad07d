"""The images and targets of each training step."""

import math
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from models.graph.description import Preprocessing
from models.plugins import Extensions
from models.structures.fields import load_fields
from models.structures.instances import Instances
from utils.datasets.loading.augmentation import Augmentation, Example, augment, mix
from utils.datasets.loading.mirroring import Mirror
from utils.datasets.loading.sampler import POOL_BYTES, Group, TaskSampler
from utils.datasets.loading.shared_memory import require_room_for_locks, share_batches
from utils.datasets.loading.targets import Targets
from utils.datasets.loading.tiles import cut_tile
from utils.datasets.records import Data, Sample
from utils.geometry import to_channels
from utils.images import UnreadableImageError, read_image

MULTI_SCALE_RANGE = 1.25
# The share of one teacher's unlabelled inputs that all teach. A head that never saw those scenes would fire in them.
SHARED_SCENES = 0.25

# An image's mosaic partners come from its block of so many images in the step, so each is decoded only once.
BLOCK = 16
# With fewer images of its kind in the block, they come from the whole dataset.
MIN_PARTNERS = 5

# A finished input, its objects, and its sample with the image-level labels warped.
LabelledInput = tuple[np.ndarray, Instances, Sample]


class Batch(NamedTuple):
    """A (batch, height, width, channels) uint8 tensor of images, its targets, and the images that were unreadable."""

    images: Tensor
    targets: Targets
    skipped: tuple[str, ...] = ()


@dataclass
class StepBatches(Dataset[list[Batch]]):
    """The dataset whose item `step` is this rank's share, maybe empty, of each of that step's `accumulate` batches.

    An image's augmentation depends on its position in the whole step, so any number of ranks sees the same pixels.
    `mosaic` and `mixup` are the chances of a mosaic and of a blend of two inputs, until step `mosaic_until`.
    """

    data: Data
    sampler: TaskSampler
    preprocessing: Preprocessing
    augmentation: Augmentation
    mosaic: float = 0.0
    mosaic_until: float = 0.0
    multi_scale: bool = False
    accumulate: int = 1
    rank: int = 0
    ranks: int = 1
    mirror: Mirror | None = None
    mixup: float = 0.0

    def __post_init__(self) -> None:
        self._cached: dict[str, np.ndarray] = {}
        self._pool: dict[str, np.ndarray] = {}
        self._recent: dict[str, np.ndarray] = {}
        self.threads, self._keeps_images = 1, False

    def __getitem__(self, step: int) -> list[Batch]:
        indices, size = self.sampler.step(step), self._size(step)

        def example(position: int) -> LabelledInput | UnreadableImageError:
            try:
                return self._example(self.data.train[indices[position]], size, step, position)
            except UnreadableImageError as error:
                return error

        batches = []
        with ThreadPoolExecutor(self.threads) if self.threads > 1 else nullcontext() as pool:
            for positions in np.array_split(np.arange(len(indices)), self.accumulate):
                share = np.array_split(positions, self.ranks)[self.rank]
                results = list((pool.map if pool else map)(example, share))
                examples = [result for result in results if isinstance(result, tuple)]
                skipped = tuple(str(result) for result in results if isinstance(result, UnreadableImageError))
                batches.append(Batch(*self._collate(examples, size), skipped))
        return batches

    def fill_cache(self) -> int:
        """Decode every image now, before workers share them. Returns the bytes held."""
        for sample in self.data.train:
            try:
                self._cached[sample.path] = self._decode(sample) if self.preprocessing.tilings else self._read(sample)
            except UnreadableImageError:
                continue  # Reported by the step that needs it.
        return sum(image.nbytes for image in self._cached.values())

    def load(self, steps: range, workers: int, pin_memory: bool) -> Iterator[list[Batch]]:
        """Return an iterator of these steps' batches. `workers` processes load them ahead; 0 loads each on demand."""
        # Without workers, threads use the idle cores. The tiles' image pool and plugins are not thread-safe.
        is_plain = not (workers or self.preprocessing.tilings or self.augmentation.augmentations)
        self.threads = torch.get_num_threads() if is_plain else 1
        # Mosaics may read each image four times an epoch, so a small dataset is kept as it is decoded.
        pixels = (math.prod(sample.size) for sample in self.data.train)
        self._keeps_images = is_plain and self.mosaic > 0 and 3 * sum(pixels) <= POOL_BYTES
        # Spawned ranks would spawn their workers too, and send each a copy of the data.
        is_forked = workers > 0 and platform.system() == "Linux"
        if is_forked:
            require_room_for_locks()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            collate_fn=share_batches if is_forked else None,
            pin_memory=pin_memory,
            worker_init_fn=partial(_start_worker, Extensions.capture() if workers and not is_forked else None),
            multiprocessing_context="fork" if is_forked else None,
            generator=torch.Generator(),
        )
        return iter(loader)

    def _size(self, step: int) -> tuple[int, int]:
        (width, height), stride = self.preprocessing.size, self.preprocessing.stride
        if not self.multi_scale:
            return width, height
        reach = max(round(min(width, height) * (MULTI_SCALE_RANGE - 1) / stride), 1)
        change = stride * int(np.random.default_rng([self.sampler.seed, step, 0, 1]).integers(-reach, reach + 1))
        return max(width + change, stride), max(height + change, stride)

    def _example(self, sample: Sample, size: tuple[int, int], step: int, position: int) -> LabelledInput:
        rng = np.random.default_rng([self.sampler.seed, step, position, 2])
        has_labels = bool(sample.labelled or sample.image_labels)
        image, objects, sample = self._input(sample, size, step, position, rng)
        # Drawn only where it is on, so that other runs keep their random numbers.
        if self.mixup and step < self.mosaic_until and _can_mix(sample) and rng.random() < self.mixup:
            partner = self.data.train[rng.choice(self._partners(sample, step, position))]
            image, objects = mix((image, objects), self._input(partner, size, step, position, rng)[:2], rng)
            sample = replace(sample, image_labels={})
        if sample.taught and not has_labels and rng.random() < SHARED_SCENES:
            sample = replace(sample, taught=tuple(range(len(self.data.taught))))
        return to_channels(image, self.preprocessing.channels), objects, sample

    def _input(
        self, sample: Sample, size: tuple[int, int], step: int, position: int, rng: np.random.Generator
    ) -> LabelledInput:
        parts = [sample]
        # Partners have the same label set, or their objects would become background. Mosaics drop image labels.
        if step < self.mosaic_until and rng.random() < self.mosaic and _can_mix(sample):
            parts += [self.data.train[index] for index in rng.choice(self._partners(sample, step, position), 3)]
            sample = replace(sample, image_labels={})
        sources = [self._source(part, rng) for part in parts]
        settings = self.augmentation
        if sample.cell:
            settings = replace(settings, scale=0, translate=0)  # `cut_tile` has done both.
        if self.mirror and not self.mirror.allows(sample):
            settings = replace(settings, flip=0)
        label_types = {task: self.data.tasks[task].label_type for task in sample.image_labels}
        if any(label_type.overrides("warp") for label_type in label_types.values()):
            settings = replace(settings, augmentations=())  # A plugin could move the pixels but not these labels.
        letterbox, margin = self.preprocessing.letterbox, self.preprocessing.margin
        image, objects, matrix = augment(sources, size, letterbox, settings, rng, margin, self.mirror)
        matrix = matrix / (*sample.size, 1)
        warped = {task: label_types[task].warp(label, matrix, size) for task, label in sample.image_labels.items()}
        return (
            image,
            objects,
            replace(sample, image_labels={task: label for task, label in warped.items() if label is not None}),
        )

    def _partners(self, sample: Sample, step: int, position: int) -> np.ndarray:
        """Return the indices of possible mosaic or mixup partners: mostly those that this step decodes anyway."""
        group, indices = Group.of(sample), self.sampler.step(step)
        if self.preprocessing.tilings:
            return np.intersect1d(self.sampler.groups[group], indices)
        block = np.delete(indices[position // BLOCK * BLOCK :][:BLOCK], position % BLOCK)
        near = block[[Group.of(self.data.train[index]) == group for index in block]] if len(block) else block
        return near if len(near) >= MIN_PARTNERS else self.sampler.groups[group]

    def _source(self, sample: Sample, rng: np.random.Generator) -> Example:
        if sample.cell:
            return cut_tile(self._decode(sample), sample, self.augmentation, rng)
        image = self._read(sample)
        return image, load_fields(sample.objects, image.shape[1::-1])

    def _read(self, sample: Sample) -> np.ndarray:
        """Return the whole image, shrunk to the most that the input can use."""
        if sample.path in self._cached and not self.preprocessing.tilings:
            return self._cached[sample.path]
        if (image := self._recent.get(sample.path)) is not None:
            return image
        image = self._decode(sample)
        shrink = 2 * max(self.preprocessing.size) / min(image.shape[:2])
        image = cv2.resize(image, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_LINEAR) if shrink < 1 else image
        if self._keeps_images:
            self._cached[sample.path] = image
        elif (self.mosaic or self.mixup) and not self.preprocessing.tilings:
            # A new dict each time, since other threads are reading this one.
            self._recent = dict([*self._recent.items(), (sample.path, image)][-2 * BLOCK :])
        return image

    def _decode(self, sample: Sample) -> np.ndarray:
        """Return the image at full size. For tiles, the latest are kept: POOL_BYTES, but one per dataset at least."""
        if sample.is_lost:
            raise UnreadableImageError(f"{sample.path}: missing or unreadable when the run resumed.")
        if sample.path in self._cached:
            return self._cached[sample.path]
        if not self.preprocessing.tilings:
            return read_image(sample.path)
        pool, path = self._pool, sample.path
        if path not in pool:
            room = POOL_BYTES - 3 * sample.size[0] * sample.size[1]
            while len(pool) >= len(self.sampler.groups) and sum(image.nbytes for image in pool.values()) > room:
                del pool[next(iter(pool))]
        pool[path] = pool.pop(path) if path in pool else read_image(path)
        return pool[path]

    def _collate(self, examples: list[LabelledInput], size: tuple[int, int]) -> tuple[Tensor, Targets]:
        images = np.empty((len(examples), size[1], size[0], self.preprocessing.channels), np.uint8)
        for index, (image, *_) in enumerate(examples):
            images[index] = image
        objects = [objects for _, objects, _ in examples]
        samples = [sample for *_, sample in examples]
        taught = {
            task.name: torch.tensor([index in sample.taught for sample in samples], dtype=torch.bool)
            for index, task in enumerate(self.data.taught)
        }
        targets = Targets.from_samples(samples, objects, self.data.tasks, size)
        return torch.from_numpy(images), replace(targets, taught=taught)


def _can_mix(sample: Sample) -> bool:
    """Return whether a mosaic or a blend of this image still teaches: it has boxes, or only teachers."""
    return bool(sample.labelled or not sample.image_labels)


def _start_worker(extensions: Extensions | None, _: int) -> None:
    if extensions:
        extensions.restore()
    cv2.setNumThreads(0)
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # A signal to the terminal's group must not end the workers before the run has saved.
