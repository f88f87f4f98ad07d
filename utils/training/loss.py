"""Each task's loss, as a sum over images divided by a count over the whole step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from models.darknet import unwrap
from models.errors import UserError
from models.heads.supervision import OTHER, LossTerm
from utils.datasets.records import Task
from utils.datasets.sampler import TaskSampler
from utils.datasets.targets import Targets
from utils.training.loss_terms import build_terms
from utils.training.matching import build_targets
from utils.training.routing import Routing
from utils.training.settings import Settings


@dataclass
class Loss:
    """Since only the labels decide the divisor, the parts of a step add up to the same loss however it is split.

    Attributes:
        weights: by task; 1 if absent.
        terms: by task and name.
        latest: by (task, name), each term's part of the losses that were last returned, without a gradient.
    """

    model: nn.Module
    routing: Routing
    settings: Settings = field(default_factory=Settings)
    weights: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.terms = build_terms(unwrap(self.model).graph, self.settings)
        self.latest: dict[tuple[str, str], Tensor] = {}

    def modules(self, tasks: Collection[str] | None = None) -> dict[str, nn.Module]:
        """The terms that may have parameters, as "task/name"; of all tasks for None."""
        return {
            f"{task}/{name}": term.compute
            for task, terms in self.terms.items()
            for name, term in terms.items()
            if isinstance(term.compute, nn.Module) and (tasks is None or task in tasks)
        }

    def parameters(self, tasks: Collection[str] | None = None) -> list[nn.Parameter]:
        """Those that learn."""
        parameters = nn.ModuleList(self.modules(tasks).values()).parameters()
        return [parameter for parameter in parameters if parameter.requires_grad]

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
        graph, outputs = unwrap(self.model).graph, {task: list(map(_widened, own)) for task, own in predictions.items()}
        matches = build_targets(self.model, outputs, targets, self.routing, self.settings, whole_images=True)
        # Together the whole-image tasks weigh as much as one detection task, however many there are.
        whole_image = [task for task in targets.tasks if not graph.is_detection(task)]
        losses, self.latest = {}, {}
        for task, sections in outputs.items():
            terms = torch.stack([_total(*named, sections, matches[task]) for named in self.terms[task].items()])
            terms = terms / len(whole_image) if task in whole_image else terms
            terms = terms * (self.weights.get(task, 1.0) / counts[task])
            losses[task] = terms.sum()
            self.latest.update(zip(((task, name) for name in self.terms[task]), terms.detach(), strict=True))
        return losses


def task_weights(tasks: Sequence[Task], sampler: TaskSampler, by_size: bool) -> dict[str, float]:
    """Each task's own weight, times, for a detection task, its images per epoch over the mean of those tasks.

    Each loss is a mean, so without this a small dataset's few images would pull on the trunk as hard as a large one's.
    """
    weights = {task.name: task.weight for task in tasks}
    sizes = {
        task.name: sampler.images_per_epoch(index) for index, task in enumerate(tasks) if not task.labels.per_image
    }
    for name, size in sizes.items() if by_size else ():
        weights[name] *= size * len(sizes) / max(sum(sizes.values()), 1)
    return weights


def _total(name: str, term: LossTerm, outputs: Sequence[Tensor], matches: Sequence[Any]) -> Tensor:
    parts = [term.compute(*pair) for pair in zip(outputs, matches, strict=True)]
    if not all(map(torch.is_tensor, parts)):
        raise UserError(f"The loss term '{name}' must return a tensor, also for a batch with nothing to learn from.")
    return term.gain * torch.stack([part.sum() for part in parts]).sum()


def _widened(output: Tensor) -> Tensor:
    """Under mixed precision a head may give 16 bits, which are too few for a loss."""
    return output.to(torch.promote_types(output.dtype, torch.float32))
