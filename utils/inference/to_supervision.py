"""A result as supervision's `Detections`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from models.errors import require

if TYPE_CHECKING:
    from utils.inference.results import Result


def to_supervision(result: "Result", task: str | None) -> Any:
    supervision = require("supervision", "Result.to_supervision")
    objects, found = result.objects(task), [one for one in result.detections if task in (None, one.task)]
    masks = None
    if any(one.mask is not None for one in found):
        masks = np.zeros((len(found), result.height, result.width), bool)
        for row, one in enumerate(found):
            masks[row] = False if one.mask is None else np.asarray(one.mask)
    data = {
        "class_name": np.array([one.label for one in found], str),
        "task": np.array([one.task for one in found], str),
    }
    starts = result.first_class_numbers()
    return supervision.Detections(
        xyxy=objects.boxes.astype(np.float32),
        mask=masks,
        confidence=np.asarray(objects.scores, np.float32),
        class_id=np.array([one.class_id + (starts[one.task] if task is None else 0) for one in found], int),
        tracker_id=None if result.trails is None else np.array([one.track or -1 for one in found], int),
        data=data if objects.keypoints is None else data | {"keypoints": objects.keypoints},
    )
