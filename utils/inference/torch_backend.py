"""Inference in PyTorch, with selection and NMS for the whole batch on its device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert

from models.darknet import Darknet, DataParallel
from utils.devices import upload
from utils.inference.backend import MAX_CANDIDATES, Prediction, Thresholds
from utils.inference.voting import MIN_VOTER_LOGIT, vote


class TorchBackend:
    """Runs a fused copy of the model; several CUDA devices share each batch through DataParallel.

    Args:
        half: mixed precision, on CUDA.
        compile: run through torch.compile, which on CUDA replays the network as a CUDA graph.
    """

    name = "torch"
    streams = 1

    def __init__(
        self, model: Darknet, devices: Sequence[torch.device] = (), half: bool = False, compile: bool = False
    ) -> None:
        self.description = model.description
        self.device = devices[0] if devices else torch.device("cpu")
        self.batch_size = 4 if self.device.type == "cpu" else 16 * len(devices)
        self.half = half and self.device.type == "cuda"
        fused = model.fused().to(self.device).to(memory_format=torch.channels_last)
        self.network: nn.Module = DataParallel(fused, list(devices)) if len(devices) > 1 else fused
        if compile:
            self.network.compile(mode="reduce-overhead" if self.device.type == "cuda" else None)

    @torch.inference_mode()
    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Prediction]:
        batch = upload(torch.from_numpy(images), self.device).permute(0, 3, 1, 2) / 255
        with torch.autocast("cuda", torch.float16, enabled=self.half):
            outputs = self.network(batch, list(tasks))
        by_task = {}
        for task, layers in outputs.items():
            if task in self.description.classifiers:
                by_task[task] = list(layers[0].float().softmax(-1).cpu().numpy())
            else:
                output = torch.cat([layer.flatten(1, 3) for layer in layers], dim=1)
                found = select_boxes(output, thresholds)
                by_task[task] = list(map(vote, found, _voters(output))) if task in self.description.voting else found
        return [{task: rows[index] for task, rows in by_task.items()} for index in range(len(images))]


def select_boxes(output: Tensor, thresholds: Thresholds) -> list[np.ndarray]:
    """From (batch, predictions, 5 + classes) to each image's (n, 6) detections."""
    output = output.cpu() if output.device.type == "mps" else output
    batch, classes = len(output), output.shape[2] - 5
    image, position = torch.nonzero(output[..., 4].sigmoid() > thresholds.score, as_tuple=True)
    if not len(image):
        return [np.zeros((0, 6), np.float32) for _ in range(batch)]
    likely = output[image, position]
    scores = likely[:, 4:5].sigmoid() * likely[:, 5:].sigmoid()
    row, label = torch.nonzero(scores > thresholds.score, as_tuple=True)
    image, scores = image[row], scores[row, label]
    kept = _best_per_image(image, scores.argsort(descending=True, stable=True), MAX_CANDIDATES)

    boxes = box_convert(likely[row, :4], "cxcywh", "xyxy")
    # NMS keeps groups apart by shifting their boxes, which in float32 would round a result by its place in the batch.
    kept = kept[
        batched_nms(boxes[kept].double(), scores[kept].double(), (image * classes + label)[kept], thresholds.iou)
    ]
    kept = kept.sort().values
    kept = _best_per_image(image, kept[scores[kept].argsort(descending=True, stable=True)], thresholds.detections)
    rows = torch.column_stack([boxes[kept], scores[kept], label[kept]]).cpu()
    return [part.numpy() for part in rows.split(image[kept].bincount(minlength=batch).tolist())]


def _voters(output: Tensor) -> list[np.ndarray]:
    """Each image's predictions that can vote. Only these few leave the device."""
    can_vote = output[..., 4] > MIN_VOTER_LOGIT
    return [part.numpy() for part in output[can_vote].cpu().split(can_vote.sum(1).tolist())]


def _best_per_image(image: Tensor, by_score: Tensor, limit: int) -> Tensor:
    """The first `limit` of the indices `by_score` in each image, ordered by image."""
    images, order = image[by_score].sort(stable=True)
    place = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
    return by_score[order][place < limit]
