"""From a model's outputs and a batch's labels to each task's loss.

A task's loss is a weighted sum of terms. Each term is summed over the batch, and divided by a count of the task's
labels in the whole step. So the batches of a step add up to the same loss however they are split over ranks.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.darknet import unwrap
from models.errors import UserError
from models.graph.graph import Graph
from models.heads.branch import branch_kind, branch_name
from models.heads.branch_layers import match_branch
from models.heads.detection.assignment import ASSIGNMENTS
from models.heads.sync_free import upload
from models.heads.targets import OTHER, LossTerm
from models.registry import Registry, Thing
from utils.datasets.loading.targets import Targets
from utils.training.matching import Routing, build_targets, route
from utils.training.settings import Settings
from utils.training.teaching.soft_targets import Taught

# For a head with more output values than this, copying them costs a CPU more than stacking saves.
MAX_STACKED_ON_CPU = 2**22


class Losses(NamedTuple):
    """One batch's share of the step's losses, as scalars.

    Attributes:
        tasks: by task, with a gradient.
        terms: the weighted terms that add up to those, without a gradient, by names such as `TASK/box_loss`.
    """

    tasks: dict[str, Tensor]
    terms: dict[str, Tensor]


@dataclass
class Criterion:
    """Computes the losses of all heads and instance branches.

    Attributes:
        weights: each task's weight; 1 if it has none.
        taught: the tasks that have a teacher.
        terms: the `LossTerm`s of each task and each branch, by name.
    """

    model: nn.Module
    routing: Routing
    settings: Settings = field(default_factory=Settings)
    weights: Mapping[str, float] = field(default_factory=dict)
    taught: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.darknet = unwrap(self.model)
        self.graph = self.darknet.graph
        self.terms = build_terms(self.graph, self.settings)

    def count(self, targets: Targets) -> np.ndarray:
        """Count a batch's labels, for each of its tasks and then each of their `branches`. These divide the losses.

        A task counts its labelled images plus its positive boxes. A branch counts the objects that have its label.
        """
        boxes = (self.routing.roles(targets.tasks, targets) >= OTHER).sum(1)
        counts = targets.labelled.numpy().sum(0) + boxes * list(map(self.graph.is_detection, targets.tasks))
        objects = [
            len(targets.fields[name].rows) if name in targets.fields else 0 for name in self.branches(targets.tasks)
        ]
        return np.array([*counts, *objects], np.int64)

    def __call__(
        self,
        predictions: Mapping[str, Sequence[Tensor]],
        targets: Targets,
        counts: Mapping[str, int],
        taught: Mapping[str, Taught] | None = None,
    ) -> Losses:
        """Return the loss of each task in `predictions`.

        `counts` are those of `count`, summed over the whole step. `taught` has what the tasks' teachers say.
        """
        targets, losses = targets.on_host(), Losses({}, {})
        # Under mixed precision a head may give 16 bits, which are too few for a loss.
        outputs = {name: [_at_least_float32(output) for output in predictions[name]] for name in predictions}
        stacks = self._stacks({task: outputs[task] for task in outputs if task in counts and task in self.graph.tasks})
        for name, tasks in stacks.items():
            if len(tasks) > 1:
                outputs[name] = [torch.cat(section) for section in zip(*(outputs[task] for task in tasks), strict=True)]

        matches = build_targets(self.model, outputs, targets, self.routing, self.settings, stacks)
        for task, from_teacher in (taught or {}).items():
            outputs[task] = self._distil(losses, task, outputs, matches.get(task), from_teacher)

        for name, tasks in stacks.items():
            # For [yolo] and [anchor_free], the terms and their one `LossInput` are in models/heads/detection/loss.py.
            arguments = self.graph.kind(name).loss_inputs(
                self.darknet, name, outputs[name], matches[name], self.settings
            )
            by_section = list(zip(outputs[name], matches[name], strict=True))
            sums = self._sum_terms(name, arguments, by_section, len(tasks))
            self._add(losses, sums, name, tasks, [counts[task] for task in tasks])
            for branch in filter(counts.get, self.branches([name])):
                sums = self._sum_branch_terms(branch, outputs[branch], matches[name], targets)
                self._add(losses, sums, branch, [name], [counts[branch]])
        return losses._replace(tasks={task: losses.tasks[task] for task in predictions if task in losses.tasks})

    def _stacks(self, outputs: Mapping[str, Sequence[Tensor]]) -> dict[str, list[str]]:
        """Group heads of one shape, which are matched and scored as one batch. Returns each group by its first task.

        That keeps the number of operations in a step almost flat in the number of heads. Users' loss terms and
        assigners see one head at a time, and so does a head with branches or a teacher.
        """
        has_plugins = bool(self.settings.loss_terms) or self.settings.assignment in ASSIGNMENTS.added
        groups: dict[Hashable, list[str]] = {}
        for task, sections in outputs.items():
            key, shapes = self.graph.kind(task).stack_key(self.darknet, task), [section.shape for section in sections]
            is_large = sections[0].is_cpu and sum(shape.numel() for shape in shapes) > MAX_STACKED_ON_CPU
            is_alone = key is None or has_plugins or is_large or self.graph.branches_of(task) or task in self.taught
            groups.setdefault(task if is_alone else (key, *self.terms[task].values(), *shapes), []).append(task)
        return {tasks[0]: tasks for tasks in groups.values()}

    def _distil(
        self,
        losses: Losses,
        task: str,
        outputs: Mapping[str, list[Tensor]],
        matches: Sequence[Any] | None,
        taught: Taught,
    ) -> list[Tensor]:
        """Add a task's loss against its teacher. Returns the outputs as the loss against labels is to see them."""
        # Zeros that depend on the outputs, so that a rank without a taught image has their gradients too.
        total = sum(output[:0].sum() for name in (task, *self.branches([task])) for output in outputs.get(name, ()))
        for_labels: Sequence[Tensor] = outputs[task]
        if taught.targets:
            loss, for_labels, branches = taught.targets.distil(
                self.darknet, task, outputs[task], matches, self.settings
            )
            total = total + loss
            for field_name, positives in branches.items():
                name = branch_name(task, field_name)
                terms = (term for key, term in self.terms[name].items() if key not in self.settings.loss_gains)
                total = total + sum(term.gain * term.compute(outputs[name], positives).sum() for term in terms)
        losses.tasks[task] = total * (self.settings.teacher_gain * self.weights.get(task, 1.0)) / taught.divisor
        losses.terms[f"{task}/teacher_loss"] = losses.tasks[task].detach()
        return list(for_labels)

    def _sum_terms(self, name: str, arguments: list[Any], by_section: list[Any], heads: int) -> Tensor:
        """Return the (heads, terms) sums. A kind's own terms take `arguments`, and users' take `by_section`."""
        by_term = []
        for term_name, term in self.terms[name].items():
            calls = (
                by_section
                if term_name in self.settings.loss_gains and _is_added(self.graph, name, term_name)
                else arguments
            )
            parts = [term.compute(*call) for call in calls]
            if not all(map(torch.is_tensor, parts)):
                raise UserError(f"The loss term '{term_name}' must return a tensor, also for a batch without labels.")
            if len(parts) > 1:
                parts = [torch.cat([part.reshape(heads, part.numel() // heads) for part in parts], dim=1)]
            by_term.append(parts[0].flatten())
        # Terms of one length, as the built-in ones are, are summed in one operation.
        if len({len(values) for values in by_term}) > 1:
            by_term = [values.view(heads, len(values) // heads).sum(1) for values in by_term]
        return torch.stack(by_term, dim=1).view(heads, len(by_term[0]) // heads, len(by_term)).sum(1)

    def _sum_branch_terms(
        self, name: str, outputs: Sequence[Tensor], matches: Sequence[Any], targets: Targets
    ) -> Tensor:
        """Return a branch's (1, terms) sums, at the positives that its head matched."""
        if name not in targets.fields:  # Zeros that depend on the outputs, so that every rank has their gradients.
            return torch.stack([output[:0].sum() for output in outputs]).sum().expand(1, len(self.terms[name]))
        task, field_name, _ = self.graph.branches[name]
        routed = route(self.darknet, [task], targets, self.routing, like=outputs[0])
        calls = [(outputs, match_branch(matches, routed, field_name))]
        return self._sum_terms(name, calls, calls, heads=1)

    def _add(self, losses: Losses, sums: Tensor, name: str, tasks: list[str], counts: list[int]) -> None:
        """Weigh the (tasks, terms) sums of a head or branch by gain and task, and add them to these tasks' losses."""
        weights = [self.weights.get(task, 1.0) / count for task, count in zip(tasks, counts, strict=True)]
        terms = sums * upload(np.outer(weights, [float(term.gain) for term in self.terms[name].values()]), sums)
        columns = (f"{task}/{term}_loss" for task in tasks for term in self.terms[name])
        losses.terms.update(zip(columns, terms.detach().flatten().unbind(), strict=True))
        for task, total in zip(tasks, terms.sum(1).unbind(), strict=True):
            losses.tasks[task] = losses.tasks[task] + total if task in losses.tasks else total

    def branches(self, tasks: Collection[str]) -> list[str]:
        """Return the names of these tasks' instance branches, such as `TASK/FIELD`."""
        return [name for name, branch in self.graph.branches.items() if branch.task in tasks]

    def columns(self, tasks: Sequence[str]) -> list[str]:
        """Return the names that the losses of these and the taught tasks, and then their terms, are logged under."""
        terms = [
            f"{task}/{term}_loss"
            for task in tasks
            for name in (task, *self.branches([task]))
            for term in self.terms[name]
        ]
        totals = (f"{task}/loss" for task in dict.fromkeys([*tasks, *self.taught]))
        return [*totals, *terms, *(f"{task}/teacher_loss" for task in self.taught)]

    def modules(self, tasks: Collection[str] | None = None) -> dict[str, nn.Module]:
        """Return the terms that may have parameters, by `TASK/NAME`. Without `tasks`, those of all."""
        return {
            f"{task}/{name}": term.compute
            for task, terms in self.terms.items()
            for name, term in terms.items()
            if isinstance(term.compute, nn.Module) and (tasks is None or task in tasks)
        }

    def parameters(self, tasks: Collection[str] | None = None) -> list[nn.Parameter]:
        """Return the trainable parameters of those terms."""
        parameters = nn.ModuleList(self.modules(tasks).values()).parameters()
        return [parameter for parameter in parameters if parameter.requires_grad]


def _at_least_float32(output: Tensor) -> Tensor:
    return output if output.dtype == torch.float64 else output.float()


# ---- The terms: each kind's own, and those that users add ----

# Each is the section that it is for, and a function or an `nn.Module` class.
LOSS_TERMS: Registry[tuple[str, Any]] = Registry("loss term", __name__)


def register_loss_term(name: str, head: str = "yolo") -> Callable[[Thing], Thing]:
    """Decorate a function like `LossTerm.compute`, which the setting `loss_terms` adds to every `[head]` section.

    It may also be an `nn.Module` class with such a `forward`. Each task gets one, built from its number of classes.
    """
    return LOSS_TERMS.decorator(name, lambda term: (head.lower(), term))


def build_terms(graph: Graph, settings: Settings) -> dict[str, dict[str, LossTerm]]:
    """Return the loss terms of each task and each instance branch, by name."""
    terms = {}
    for task in graph.tasks:
        of_kind = graph.kind(task).loss_terms(settings)
        terms[task] = {name: term if isinstance(term, LossTerm) else LossTerm(term) for name, term in of_kind.items()}
    for name, branch in graph.branches.items():
        terms[name] = branch_kind(branch.field).loss_terms(settings, graph.branch_options(name))

    for term_name, gain in settings.loss_gains.items():
        section, term = LOSS_TERMS.pick(term_name)
        names = [name for name in terms if _is_added(graph, name, term_name)]
        if not names:
            raise UserError(f"The loss term '{term_name}' is for [{section}] heads, and the model has none.")
        for name in names:
            if term_name in terms[name]:
                raise UserError(
                    f"[{section}] has a loss term '{term_name}' of its own. Register yours under another name."
                )
            classes = graph.classes(graph.branches[name].task if name in graph.branches else name)
            try:
                terms[name][term_name] = LossTerm(term(classes) if isinstance(term, type) else term, gain)
            except TypeError as error:
                raise UserError(f"The loss term '{term_name}' is built as {term.__name__}(classes): {error}") from error
    return terms


def _is_added(graph: Graph, name: str, term: str) -> bool:
    """Return whether a user's term is for the section of this task or branch."""
    section = graph.branches[name].field if name in graph.branches else graph.output(name).kind
    return LOSS_TERMS.pick(term)[0] == section
