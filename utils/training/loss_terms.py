"""The terms of a task's loss: those of its head's kind, and those that users add."""

from collections.abc import Callable
from typing import Any, NamedTuple

from models.cfg.graph import Graph
from models.errors import UserError
from models.heads.labels import DEFAULT_SECTIONS, Labels
from models.heads.riders.spec import rider_kind
from models.heads.supervision import LossTerm
from models.registry import Registry, Thing
from utils.training.settings import Settings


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
            rider_kind(rider.field).loss_terms(settings, graph.rider_options(name)),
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
