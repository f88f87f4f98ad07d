"""Each task's loss, as a sum over images divided by a count over the whole step."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.darknet import unwrap
from models.errors import UserError
from models.graph.graph import Graph
from models.heads.branch import branch_kind
from models.heads.branch_layers import ride
from models.heads.sync_free import upload
from models.heads.targets import DEFAULT_SECTIONS, OTHER, Details, JointTerm, Labels, LossTerm
from models.registry import Registry, Thing
from utils.datasets.loading.sampler import TaskSampler
from utils.datasets.loading.targets import Targets
from utils.datasets.records import Task
from utils.training.matching import Routing, alike_heads, build_targets, on_device
from utils.training.settings import Settings


@dataclass
class Criterion:
    """Since only the labels decide the divisor, the parts of a step add up to the same loss however it is split.

    Attributes:
        weights: by task; 1 if absent.
        terms: by task or rider, and name.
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

    def riders(self, tasks: Collection[str]) -> list[str]:
        """The names of these tasks' riders."""
        return [name for name, rider in unwrap(self.model).graph.riders.items() if rider.task in tasks]

    def term_names(self, task: str) -> list[str]:
        """With those of its riders."""
        return [name for part in (task, *self.riders([task])) for name in self.terms[part]]

    def count(self, targets: Targets) -> Tensor:
        """How much there is to learn from, for each task and then for each of their `riders`. Zero means no signal.

        A task counts labelled images plus boxes, and a rider the objects that have its label.
        """
        counts = targets.labelled.sum(0)
        for index, task in enumerate(targets.tasks):
            if unwrap(self.model).graph.is_detection(task):
                counts[index] += (self.routing.roles(task, targets) >= OTHER).sum()
        riding = [
            len(targets.details[name].rows) if name in targets.details else 0 for name in self.riders(targets.tasks)
        ]
        return torch.cat([counts, counts.new_tensor(riding)])

    def __call__(
        self, predictions: Mapping[str, Sequence[Tensor]], targets: Targets, counts: Mapping[str, int]
    ) -> dict[str, Tensor]:
        """The weighted loss of each predicted task, with its riders'. `counts` are the whole step's, on all ranks."""
        graph, outputs = unwrap(self.model).graph, {task: list(map(_widened, own)) for task, own in predictions.items()}
        matches = build_targets(self.model, outputs, targets, self.routing, self.settings, whole_images=True)
        # Together the whole-image tasks weigh as much as one detection task, however many there are.
        whole_image = [task for task in targets.tasks if not graph.is_detection(task)]
        heads = {task: own for task, own in outputs.items() if task not in graph.riders}
        losses: dict[str, Tensor] = {}
        self.latest = {}
        for alike in alike_heads(unwrap(self.model), heads, self.settings):
            is_same = all(list(self.terms[task]) == list(self.terms[alike[0]]) for task in alike)
            for tasks in [alike] if is_same else [[task] for task in alike]:
                terms = self._head_terms(tasks, outputs, matches)
                divisors = [counts[task] * (len(whole_image) if task in whole_image else 1) for task in tasks]
                terms = self._weighted(terms, tasks, tasks, divisors)
                losses.update(zip(tasks, terms.sum(1).unbind(), strict=True))
        for task in heads:
            for rider in (rider for rider in self.riders([task]) if counts.get(rider)):
                terms = self._rider_terms(rider, outputs[rider], matches[task], targets)
                losses[task] = losses[task] + self._weighted(terms[None], [task], [rider], [counts[rider]]).sum()
        return {task: losses[task] for task in heads}

    def _weighted(self, sums: Tensor, tasks: list[str], parts: list[str], divisors: list[int]) -> Tensor:
        """From the (parts, terms) sums of some heads or riders, to their shares of their tasks' losses."""
        gains = torch.tensor(
            [[float(term.gain) for term in self.terms[part].values()] for part in parts], dtype=torch.float64
        )
        weights = [self.weights.get(task, 1.0) / divisor for task, divisor in zip(tasks, divisors, strict=True)]
        terms = sums * upload(gains * gains.new_tensor(weights)[:, None], sums)
        names = ((task, name) for task, part in zip(tasks, parts, strict=True) for name in self.terms[part])
        self.latest.update(zip(names, terms.detach().flatten().unbind(), strict=True))
        return terms

    def _head_terms(self, tasks: list[str], outputs: Mapping[str, Any], matches: Mapping[str, Any]) -> Tensor:
        """(tasks, terms) sums."""
        prepared, columns = {}, []
        for name, (joint, _) in self.terms[tasks[0]].items():
            own = [self.terms[task][name] for task in tasks]
            if isinstance(joint, JointTerm) and all(term.compute == joint for term in own):
                if joint.prepare not in prepared:
                    prepared[joint.prepare] = joint.prepare(
                        *([by[task] for task in tasks] for by in (outputs, matches))
                    )
                columns.append(joint.finish(prepared[joint.prepare]))
            else:
                pairs = zip(tasks, own, strict=True)
                columns.append(torch.stack([_total(name, term, outputs[task], matches[task]) for task, term in pairs]))
        return torch.stack(columns, dim=1)

    def _rider_terms(self, name: str, outputs: Sequence[Tensor], matches: Sequence[Any], targets: Targets) -> Tensor:
        """(terms,) sums. A share without such labels gives zeros, so that every rank has the gradients."""
        if name not in targets.details or not len(targets.details[name].rows):
            return torch.stack([output[:0].sum() for output in outputs]).sum().expand(len(self.terms[name]))
        own = self.routing.targets_for(unwrap(self.model).graph.riders[name].task, targets.on_host())
        details = Details(*(upload(values, outputs[0]) for values in targets.details[name]))
        riding = ride(matches, on_device(own, outputs[0]), details)
        return torch.stack([_total(*named, [outputs], [riding]) for named in self.terms[name].items()])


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


def _total(name: str, term: LossTerm, outputs: Sequence[Any], matches: Sequence[Any]) -> Tensor:
    parts = [term.compute(*pair) for pair in zip(outputs, matches, strict=True)]
    if not all(map(torch.is_tensor, parts)):
        raise UserError(f"The loss term '{name}' must return a tensor, also for a batch with nothing to learn from.")
    return torch.stack([part.sum() for part in parts]).sum()


def _widened(output: Tensor) -> Tensor:
    """Under mixed precision a head may give 16 bits, which are too few for a loss."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


class AddedTerm(NamedTuple):
    """`head` is the section whose tasks get the term."""

    head: str
    term: Any


LOSS_TERMS: Registry[AddedTerm] = Registry("loss term", __name__)


def register_loss_term(name: str, head: str = DEFAULT_SECTIONS[Labels.BOXES]) -> Callable[[Thing], Thing]:
    """Decorates a function like `LossTerm.compute`, which the setting `loss_terms` adds to each task of this `head`.

    Or an `nn.Module` class with such a `forward`. Each task gets its own, built from its number of classes.
    """
    return LOSS_TERMS.decorator(name, lambda term: AddedTerm(head.lower(), term))


def build_terms(graph: Graph, settings: Settings) -> dict[str, dict[str, LossTerm]]:
    """By task or rider, then by name."""
    terms = {
        task: {
            name: term if isinstance(term, LossTerm) else LossTerm(term)
            for name, term in graph.kind(task).loss_terms(settings).items()
        }
        for task in graph.tasks
    }
    sections = {task: graph.output(task).kind for task in graph.tasks}
    for name, rider in graph.riders.items():
        terms[name], sections[name] = (
            branch_kind(rider.field).loss_terms(settings, graph.branch_options(name)),
            rider.field,
        )
    for name, gain in settings.loss_gains.items():
        head, term = LOSS_TERMS.pick(name)
        tasks = [task for task, kind in sections.items() if kind == head]
        if not tasks:
            raise UserError(f"The loss term '{name}' is for [{head}] heads, and the model has none.")
        for task in tasks:
            if name in terms[task]:
                raise UserError(f"[{head}] has a loss term '{name}' of its own. Register yours under another name.")
            classes = graph.classes(graph.riders[task].task if task in graph.riders else task)
            terms[task][name] = LossTerm(_built(name, term, classes), gain)
    return terms


def _built(name: str, term: Any, classes: int) -> Any:
    try:
        return term(classes) if isinstance(term, type) else term
    except TypeError as error:
        raise UserError(f"The loss term '{name}' is built as {term.__name__}(classes): {error}") from error
