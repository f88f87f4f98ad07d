"""Users' code that is called as a run goes on: the `Callback` interface, and loading callbacks from files."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from models.errors import UserError, did_you_mean
from models.plugins import load_plugin
from utils.datasets.loading.batches import Batch
from utils.metrics.scores import Scores
from utils.training.trackers import TRACKERS

EVENTS = (
    "on_train_start",
    "on_batch",
    "on_gradients",
    "on_step",
    "on_validation",
    "on_save",
    "on_epoch",
    "on_train_end",
)
# What these change would otherwise make the ranks' models differ.
ON_EVERY_RANK = ("on_batch", "on_gradients")


class Callback:
    """Override any of the methods. An object that has some of them, or a function named like one, serves too.

    Each gets the run's `Trainer`. An epoch's files are written before its callbacks run, so a failure loses nothing.

    Attributes:
        every_rank: whether it runs on every rank, as one that changes the model or the optimizer must. Otherwise it
            runs on the first. `on_batch` and `on_gradients` always run on every rank.
    """

    every_rank = False

    def on_train_start(self, trainer: Any) -> None:
        """Called before the first step, also of a resumed run."""

    def on_batch(self, trainer: Any, batch: Batch) -> Batch | None:
        """Called with each batch, on the CPU, before its forward pass. Return a `Batch` to train on that instead."""

    def on_gradients(self, trainer: Any) -> None:
        """Called when `.grad` holds the whole step's unscaled gradients, before clipping. It may change them."""

    def on_step(self, trainer: Any, losses: Mapping[str, float]) -> None:
        """Called after each optimizer step, with the whole step's losses by their columns in metrics.csv."""

    def on_validation(self, trainer: Any, scores: Mapping[str, Scores]) -> None:
        """Called after each validation, with the scores by task."""

    def on_save(self, trainer: Any, path: Path) -> None:
        """Called on the first rank after best.pt or last.pt is written."""

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        """Called after each epoch, with its row of metrics.csv."""

    def on_train_end(self, trainer: Any) -> None:
        """Called once the run has finished and its results are written, or has been stopped by a signal and saved."""


class Callbacks:
    """One rank's callbacks, by event.

    Attributes:
        wanted: the events that have a callback on any rank.
    """

    def __init__(self, callbacks: Iterable[object] = (), trainer: object = None, is_first_rank: bool = True) -> None:
        self.wanted: set[str] = set()
        self._trainer = trainer
        self._methods: dict[str, list[Callable[..., Any]]] = {event: [] for event in EVENTS}
        for callback in callbacks:
            for event, method in _methods_of(callback).items():
                self.wanted.add(event)
                if is_first_rank or event in ON_EVERY_RANK or getattr(callback, "every_rank", False):
                    self._methods[event].append(method)

    def call(self, event: str, *values: object) -> None:
        for method in self._methods[event]:
            method(self._trainer, *values)

    def on_batch(self, batch: Batch) -> Batch:
        """Pass a batch through each `on_batch` in turn."""
        for method in self._methods["on_batch"]:
            changed = method(self._trainer, batch)
            batch = batch if changed is None else changed
            if not isinstance(batch, Batch) or batch.images.dtype != torch.uint8:
                raise UserError("on_batch must return None or a Batch with uint8 images, as from batch._replace(...).")
        return batch


def load_callbacks(callbacks: Iterable[object]) -> list[object]:
    """Replace each tracker's name and each `FILE_OR_MODULE[:NAME]` in the list with its callbacks, and check all."""
    loaded: list[object] = []
    for callback in callbacks:
        if isinstance(callback, str) and callback.lower() in TRACKERS:
            loaded.append(TRACKERS[callback.lower()]())
        else:
            loaded += _defined_in(os.fspath(callback)) if isinstance(callback, str | os.PathLike) else [callback]
    Callbacks(loaded)
    return loaded


def _defined_in(reference: str) -> list[object]:
    """Return the named callback, or else every `Callback` subclass and event function that the module defines."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():  # The colon may be a Windows drive's.
        source, name = reference, ""
    module = load_plugin(source)
    defined = {key: value for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    if name and not hasattr(module, name):
        raise UserError(f"{source} has no callback '{name}'.{did_you_mean(name, defined)}")
    classes = [value for value in defined.values() if isinstance(value, type) and issubclass(value, Callback)]
    # A base class of another would run its methods twice.
    classes = [kind for kind in classes if not any(other is not kind and issubclass(other, kind) for other in classes)]
    functions = [value for key, value in defined.items() if key.startswith("on_")]
    chosen = [getattr(module, name)] if name else classes + functions
    if not chosen:
        raise UserError(f"{source} defines no subclass of multiyolo.Callback, and no function named like its methods.")
    try:
        return [callback() if isinstance(callback, type) else callback for callback in chosen]
    except TypeError as error:
        raise UserError(f"{source}: {error}. Make an instance in that file, and give it as {source}:NAME.") from error


def _methods_of(callback: Any) -> dict[str, Callable[..., object]]:
    """Return the methods that a callback overrides, by event. A misnamed one is refused."""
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
