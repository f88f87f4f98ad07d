"""Users' code that is called as a run goes on."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from utils.metrics.scores import Scores
    from utils.training.loop import Trainer

EVENTS = ("on_step", "on_validation", "on_save", "on_epoch")


class Callback:
    """Override any of the methods. An object that only has some of them, or a function named like one, serves too.

    An epoch's files are written before its callbacks run, so one that fails loses nothing.

    Attributes:
        every_rank: whether it runs on every rank, as one that changes the model or the optimizer must.
    """

    every_rank = False

    def on_step(self, trainer: "Trainer", losses: Mapping[str, float]) -> None:
        """After an optimizer step. `losses` are those of the whole step, by their columns in metrics.csv."""

    def on_validation(self, trainer: "Trainer", scores: Mapping[str, "Scores"]) -> None:
        """`scores` are by task."""

    def on_save(self, trainer: "Trainer", path: Path) -> None:
        """After best.pt or last.pt is written, on the first rank."""

    def on_epoch(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        """`row` is the epoch's in metrics.csv."""


class Hooks:
    """The callbacks' methods, by event.

    Attributes:
        wanted: the events that have one on any rank.
    """

    def __init__(self, callbacks: Iterable[object], is_first_rank: bool = True) -> None:
        self.wanted: set[str] = set()
        self._methods: dict[str, list[Callable[..., object]]] = {event: [] for event in EVENTS}
        for callback in callbacks:
            for event, method in _methods_of(callback).items():
                self.wanted.add(event)
                if is_first_rank or getattr(callback, "every_rank", False):
                    self._methods[event].append(method)

    def call(self, event: str, trainer: "Trainer", value: object) -> None:
        for method in self._methods[event]:
            method(trainer, value)


def _methods_of(callback: Any) -> dict[str, Callable[..., object]]:
    if isinstance(callback, type):
        raise UserError(f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}().")
    methods = {name: getattr(callback, name) for name in dir(callback) if name.startswith("on_")}
    methods = {name: method for name, method in methods.items() if callable(method)}
    if not methods and callable(callback):
        methods = {getattr(callback, "__name__", repr(callback)): callback}
    for name in methods or [repr(callback)]:
        if name not in EVENTS:
            hint = did_you_mean(name, EVENTS)
            raise UserError(f"A callback's methods, or its own name, are {', '.join(EVENTS)}; not {name}.{hint}")
    return {
        name: method
        for name, method in methods.items()
        if getattr(method, "__func__", None) is not getattr(Callback, name)
    }
