"""Selection and NMS for a whole batch in torch, so that only what is kept leaves a GPU."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from models.heads.detection.decode import MIN_VOTER_LOGIT, NO_DETECTIONS
from models.heads.predictions import Thresholds
from models.structures.instances import Instances


def select_batch(output: Tensor, thresholds: Thresholds, objectness: bool = True) -> list[Instances]:
    """Return each image's detections, as `select_boxes` does, from (batch, predictions, 5 + classes)."""
    output = output.cpu() if output.device.type == "mps" else output
    batch, classes = len(output), output.shape[2] - 5
    image, position = torch.nonzero(output[..., 4].sigmoid() > thresholds.score, as_tuple=True)
    if not len(image):
        return [NO_DETECTIONS] * batch
    likely = output[image, position]
    scores = likely[:, 4:5].sigmoid() * likely[:, 5:].sigmoid() if objectness else likely[:, 5:].sigmoid()
    row, label = torch.nonzero(scores > thresholds.score, as_tuple=True)
    image, scores = image[row], scores[row, label]
    kept = _best_per_image(image, scores.argsort(descending=True, stable=True), thresholds.candidates)

    boxes = box_convert(likely[row, :4], "cxcywh", "xyxy")
    # NMS keeps groups apart by shifting their boxes, which in float32 would round a result by its index in the batch.
    kept = kept[
        batched_nms(boxes[kept].double(), scores[kept].double(), (image * classes + label)[kept], thresholds.iou)
    ]
    kept = kept.sort().values
    kept = _best_per_image(image, kept[scores[kept].argsort(descending=True, stable=True)], thresholds.detections)
    rows = torch.column_stack([boxes[kept], scores[kept], label[kept], position[row[kept]]]).cpu()
    parts = (part.numpy() for part in rows.split(image[kept].bincount(minlength=batch).tolist()))
    return [Instances.from_rows(part).replace(predictions=part[:, 6].astype(int)) for part in parts]


def voters(output: Tensor) -> list[np.ndarray]:
    """Return each image's predictions that take part in box voting. Only these few leave the device."""
    can_vote = output[..., 4] > MIN_VOTER_LOGIT
    return [part.numpy() for part in output[can_vote].cpu().split(can_vote.sum(1).tolist())]


def _best_per_image(image: Tensor, by_score: Tensor, limit: int) -> Tensor:
    """Return the first `limit` of the indices `by_score` in each image, ordered by image."""
    images, order = image[by_score].sort(stable=True)
    rank = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
    return by_score[order][rank < limit]
