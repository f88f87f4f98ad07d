"""Each task's loss, as a sum over images divided by a count over the whole step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.darknet import unwrap
from utils.datasets.records import Task
from utils.datasets.sampler import TaskSampler
from utils.datasets.targets import NOT_LABELLED, Targets
from utils.training.iou import distance_iou, iou, to_corners
from utils.training.matching import Matches, build_targets
from utils.training.routing import OTHER, Routing
from utils.training.settings import Settings


@dataclass
class Loss:
    """Since only the labels decide the divisor, the parts of a step add up to the same loss however it is split.

    Attributes:
        weights: by task; 1 if absent.
    """

    model: nn.Module
    routing: Routing
    settings: Settings = field(default_factory=Settings)
    weights: Mapping[str, float] = field(default_factory=dict)

    def count(self, targets: Targets) -> Tensor:
        """(tasks,) how much there is to learn from: labelled images plus boxes. Zero means no signal."""
        counts = targets.labelled.sum(0)
        for index, task in enumerate(targets.tasks):
            if unwrap(self.model).graph.is_detection(task):
                counts[index] += (self.routing.roles(task, targets) >= OTHER).sum()
        return counts

    def __call__(
        self, predictions: Mapping[str, Sequence[Tensor]], targets: Targets, counts: Mapping[str, int]
    ) -> dict[str, Tensor]:
        """The weighted loss of each predicted task. `counts` are those of the whole step, on all ranks."""
        matches = build_targets(self.model, predictions, targets, self.routing)
        # Together the classification tasks weigh as much as one detection task, however many there are.
        classifiers = sum(not unwrap(self.model).graph.is_detection(task) for task in targets.tasks)
        losses = {}
        for task, layers in predictions.items():
            if task in matches:
                total = torch.stack(list(map(self._detection, layers, matches[task]))).sum()
            else:
                logits = layers[0].to(torch.promote_types(layers[0].dtype, torch.float32))
                classes = targets.attributes[:, targets.tasks.index(task)]
                total = F.cross_entropy(logits, classes, ignore_index=NOT_LABELLED, reduction="sum") / classifiers
            losses[task] = total * (self.weights.get(task, 1.0) / counts[task])
        return losses

    def _detection(self, predicted: Tensor, matches: Matches) -> Tensor:
        boxes, objectness, classes = to_corners(predicted[..., :4]), predicted[..., 4], predicted[..., 5:]
        box_loss = 1 - distance_iou(boxes, matches.boxes)
        quality = iou(boxes.detach(), matches.boxes) * matches.positive
        object_loss = F.binary_cross_entropy_with_logits(objectness, quality, reduction="none")
        truth = matches.classes[..., None] == torch.arange(classes.shape[-1], device=classes.device)
        class_loss = F.binary_cross_entropy_with_logits(classes, truth.to(classes.dtype), reduction="none").sum(-1)
        # Detections are ranked by score. This is also the only term that shows the class outputs any background.
        scores = product_logit(objectness[..., None], classes)
        score_loss = F.binary_cross_entropy_with_logits(scores, quality[..., None] * truth, reduction="none").sum(-1)
        at_positives = self.settings.box_gain * box_loss + self.settings.class_gain * class_loss
        everywhere = self.settings.object_gain * object_loss + self.settings.score_gain * score_loss
        return (at_positives * matches.positive + everywhere * (matches.positive | matches.background)).sum()


def task_weights(tasks: Sequence[Task], sampler: TaskSampler, by_size: bool) -> dict[str, float]:
    """Each task's own weight, times, for a detection task, its images per epoch over the mean of those tasks.

    Each loss is a mean, so without this a small dataset's few images would pull on the trunk as hard as a large one's.
    """
    weights = {task.name: task.weight for task in tasks}
    sizes = {task.name: sampler.images_per_epoch(index) for index, task in enumerate(tasks) if not task.classifies}
    for name, size in sizes.items() if by_size else ():
        weights[name] *= size * len(sizes) / max(sum(sizes.values()), 1)
    return weights


def product_logit(first: Tensor, second: Tensor) -> Tensor:
    """The logit of sigmoid(first) * sigmoid(second), which stays finite where that product would round to 0 or 1."""
    return -torch.logaddexp(-first, -F.logsigmoid(first) - second)
