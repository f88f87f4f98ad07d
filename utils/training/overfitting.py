"""The few images of `--overfit`."""

from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from models.errors import UserError
from utils.datasets.records import Data, Sample


def few_images(data: Data, count: int) -> Data:
    """`count` training images that are also the validation images. The tasks take turns, and no seed changes them."""
    order = np.random.default_rng(0).permutation(len(data.train)).tolist()
    by_task = [[index for index in order if _teaches(data.train[index], task)] for task in range(len(data.tasks))]
    in_turns = (index for index in chain.from_iterable(zip_longest(*by_task)) if index is not None)
    samples = [data.train[index] for index in list(dict.fromkeys(in_turns))[:count]]
    if not all(any(_teaches(sample, task) for sample in samples) for task in range(len(data.tasks))):
        raise UserError(f"--overfit {count} leaves a task without an image. Use at least {len(data.tasks)}.")
    return replace(data, train=samples, val=samples)


def _teaches(sample: Sample, task: int) -> bool:
    return task in sample.attributes or (task in sample.labelled and not sample.objects_of(task).ignored.all())
