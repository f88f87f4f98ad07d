"""Whether an epoch's scores can be compared with the others'."""

import math
from collections.abc import Collection, Mapping

from utils.datasets.records import Data
from utils.datasets.summary import is_labelled
from utils.evaluation.metrics import Scores

# A score over fewer of a task's validation images than this share is that of another test.
MIN_VALIDATED_SHARE = 0.9


def why_unranked(data: Data, scores: Mapping[str, Scores], validated: Collection[int]) -> str | None:
    """`scores` are those of the tasks that have validation labels. `validated` are indices into `data.val`."""
    for index, task in enumerate(data.tasks):
        if (own := scores.get(task.name)) is None:
            continue
        images = [number for number, sample in enumerate(data.val) if is_labelled(sample, index)]
        read = sum(number in validated for number in images)
        if read < MIN_VALIDATED_SHARE * len(images):
            return f"only {read} of the {len(images)} validation images of task {task.name} could be read"
        if broken := [name for name in own.ranked_by or own if not math.isfinite(own[name])]:
            return f"{broken[0]} of task {task.name} is not a number"
    return None
