"""Which samples each step sees: a function of the seed and the step alone, so ranks and resumed runs agree."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from utils.datasets.records import Sample

# Tiles are shuffled among as many images as this holds, so that each is decoded once an epoch.
POOL_BYTES = 512_000_000


class Group(NamedTuple):
    """What samples have in common: the tasks that label them, those whose teachers teach them, and any label at all."""

    labelled: tuple[int, ...]
    taught: tuple[int, ...]
    has_labels: bool

    @classmethod
    def of(cls, sample: Sample, otherwise: Sequence[int] = ()) -> "Group":
        """Return a sample's group. One without boxes counts as labelled by the tasks in `otherwise`."""
        return cls(sample.labelled or tuple(otherwise), sample.taught, bool(sample.labelled or sample.image_labels))


class TaskSampler:
    """Shuffles each epoch so that every batch mixes the datasets in proportion.

    An epoch draws as many unlabelled images as labelled ones, so that neither drowns the other. Where several teachers
    have images of their own, each gets an equal part.

    Args:
        step_size: images per optimizer step, over all devices. An epoch's steps differ in size by at most one.
        balance: 0 shows each image once an epoch. Towards 1, small datasets repeat until they match the largest.
    """

    def __init__(self, samples: Sequence[Sample], step_size: int, seed: int, balance: float = 0.0) -> None:
        self.seed, self._samples = seed, samples
        # An image without boxes counts towards the smallest of the image-level tasks that label it.
        sizes = Counter(task for sample in samples for task in sample.image_labels if balance)
        groups: dict[Group, list[int]] = {}
        for index, sample in enumerate(samples):
            by_size = sorted(sizes.keys() & sample.image_labels, key=lambda task: (sizes[task], task)) if sizes else []
            groups.setdefault(Group.of(sample, by_size[:1]), []).append(index)
        self.groups = {group: np.array(indices) for group, indices in groups.items()}
        self._draws = _draws({group: len(indices) for group, indices in groups.items()}, sizes, balance)
        self.steps_per_epoch = -(-sum(self._draws) // step_size)
        self._shuffled: tuple[int, list[np.ndarray]] = (-1, [])

    def step(self, step: int) -> np.ndarray:
        """Return the indices of this step's samples."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = (epoch, np.array_split(self._order(epoch), self.steps_per_epoch))
        return self._shuffled[1][position]

    def images_per_epoch(self, task: int) -> float:
        """Return how many of an epoch's images, repeats included, are labelled for this task."""
        shares = (fmean(self._samples[index].is_labelled(task) for index in group) for group in self.groups.values())
        return sum(share * draws for share, draws in zip(shares, self._draws, strict=True))

    def _order(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        indices, positions = [], []
        for group, draws in zip(self.groups.values(), self._draws, strict=True):
            indices.append(np.resize(self._pooled(rng.permutation(group)), draws))
            positions.append((np.arange(draws) + rng.random(draws)) / draws)
        return np.concatenate(indices)[np.argsort(np.concatenate(positions), kind="stable")]

    def _pooled(self, shuffled: np.ndarray) -> np.ndarray:
        """Reorder shuffled indices so that the tiles of a few images come at a time. Without tiles, nothing moves."""
        samples = [self._samples[index] for index in shuffled]
        if not any(sample.cell for sample in samples):
            return shuffled
        # Pools follow the order of the whole images. By their first tile, images with more tiles would come sooner.
        pixels = {sample.path: math.prod(sample.known_size) for sample in samples if not sample.cell}
        pools, pool, held = {}, 0, 0
        for path, count in pixels.items():
            held += 3 * count
            if held > POOL_BYTES / len(self.groups):
                pool, held = pool + 1, 3 * count
            pools[path] = pool
        return shuffled[np.argsort([pools[sample.path] for sample in samples], kind="stable")]


def _draws(counts: Mapping[Group, int], sizes: Mapping[int, int], balance: float) -> list[int]:
    """Return how many samples an epoch draws from each group. `sizes` are those of the image-level tasks."""
    totals: Counter[tuple[int, ...]] = Counter()
    for group, count in counts.items():
        totals[group.labelled] += count * group.has_labels
    by_tasks = {tasks: sizes.get(tasks[0], total) if tasks else total for tasks, total in totals.items()}
    largest = max(by_tasks.values())
    labelled = {
        group: round(count * (largest / by_tasks[group.labelled]) ** balance)
        for group, count in counts.items()
        if group.has_labels
    }
    unlabelled = sum(labelled.values()) or sum(counts.values())
    return [labelled.get(group) or -(-unlabelled // (len(counts) - len(labelled))) for group in counts]
