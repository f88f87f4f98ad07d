"""`multiyolo.train`: training from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from inspect import signature
from numbers import Number
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from models.darknet import Darknet, copy_to_cpu, require_as_in_cfg
from models.errors import UserError, did_you_mean
from models.plugins import Plugin, load_plugins
from utils.console import INTERRUPTED, shown_log
from utils.datasets.arguments import DataArgument, as_arguments, split_argument
from utils.hardware import device_text
from utils.training.callbacks import Callbacks
from utils.training.distributed.rank_calls import call_on_ranks
from utils.training.request import Request, TrainedRun, train_on_rank
from utils.training.settings import Settings, checked_settings, read_hyp
from utils.training.setup.choice import ModelChoice

File = str | os.PathLike[str]
Model = File | nn.Module
Models = Model | Sequence[Model] | Mapping[str, Model]
Layers = str | int | Sequence[str | int] | Mapping[str, str | int]


@shown_log()
def train(
    weights: File | nn.Module | None = None,
    data: DataArgument | None = None,
    *,
    model: nn.Module | None = None,
    cfg: File | None = None,
    weights_cfg: File | None = None,
    names: File | None = None,
    branch_at: Layers | None = None,
    keep_base: str | None = None,
    masks: bool | str | Sequence[str] = False,
    keypoints: bool | str | Sequence[str] = False,
    object_attributes: bool | str | Sequence[str] = False,
    oriented: bool | str | Sequence[str] = False,
    tile: int | None = None,
    background: DataArgument = (),
    teachers: Models = (),
    unlabelled: DataArgument = (),
    add_classes: bool = False,
    device: str | int | Sequence[str | int] | None = None,
    parallel: Literal["ddp", "dp"] = "ddp",
    hyp: File | Mapping[str, Any] | None = None,
    out: File | None = None,
    resume: File | None = None,
    check: bool = False,
    plugins: Plugin | Sequence[Plugin] = (),
    callbacks: Iterable[object] = (),
    **settings: Any,
) -> TrainedRun:
    """Train as train.py does, and return the finished run. Its flags and the keys of `--hyp` are the keywords.

    Ctrl-C saves the run, then raises KeyboardInterrupt. With `check`, nothing is trained and None is returned.

    Args:
        weights, model: either may be a model in memory. A copy of it is trained, and the run's `model` is the result.
        data: a dataset or a yaml of tasks, a list of those, or a map from each task to its dataset.
        branch_at: a layer for all heads, a list of what the flag takes, or a map from tasks to layers.
        masks, keypoints, object_attributes, oriented: True for every task that has such labels, or some tasks' names.
        background, unlabelled: a folder or video, a list of what the flag takes, or a map from tasks to those.
        teachers: a model, a list of what `--teachers` takes, or a map from tasks to models. Any may be in memory.
        callbacks: each is a `Callback`, or what `--callbacks` takes.
    """
    command = as_call(train, locals())
    if model is not None and weights is not None:
        raise UserError("Give `model` or `weights`, not both.")
    if parallel not in ("ddp", "dp"):
        raise UserError(f"parallel is 'ddp' or 'dp', not {parallel!r}.")
    load_plugins(plugins)
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) and not isinstance(callbacks, str) else [callbacks]
    # A misnamed one is refused before any rank starts. Each rank loads the files for itself.
    Callbacks(callback for callback in callbacks if not isinstance(callback, str | os.PathLike))
    given = given_settings(train, hyp, settings)
    start = _starting_point(weights if model is None else model, weights_cfg, names, "freeze" in given)
    request = Request(
        ModelChoice(
            _text(cfg),
            start,
            _text(weights_cfg),
            _text(names),
            layer_arguments(branch_at),
            _text(keep_base),
            branches=_branches(masks=masks, keypoints=keypoints, attributes=object_attributes, corners=oriented),
            tile=tile,
            teachers=named_models(teachers),
            unlabelled=as_arguments(unlabelled or ()),
            add_classes=add_classes,
        ),
        None if data is None else as_arguments(data),
        given,
        out=Path(out).expanduser() if out else None,
        resume=Path(resume).expanduser() if resume else None,
        check=check,
        callbacks=callbacks,
        command=command,
        background=as_arguments(background or ()),
        hyp=Path(hyp) if isinstance(hyp, str | os.PathLike) else None,
    )
    status, run = call_on_ranks(partial(train_on_rank, request), "cpu" if check else device_text(device), parallel)
    if status:
        raise KeyboardInterrupt if status == INTERRUPTED else SystemExit(status)
    return cast(TrainedRun, run)


def named_models(models: Models) -> list[tuple[str, str | Darknet]]:
    """Return each of `[NAME=]MODEL ...` as its name, which may be empty, and its path or a copy of it."""
    if isinstance(models, Mapping):
        pairs: list[tuple[str, Any]] = list(models.items())
    else:
        listed = models if isinstance(models, list | tuple) else [models]
        pairs = [split_argument(model) if isinstance(model, str) else ("", model) for model in listed]
    return [
        (str(name), os.fspath(model) if isinstance(model, str | os.PathLike) else copy_to_cpu(model))
        for name, model in pairs
    ]


def layer_arguments(layers: Layers | None) -> list[str]:
    """Return the keyword `branch_at` as the flag's `[TASK=]LAYER ...`."""
    if isinstance(layers, Mapping):
        return [f"{task}={layer}" for task, layer in layers.items()]
    return [] if layers is None else list(map(str, layers if isinstance(layers, list | tuple) else [layers]))


def _starting_point(weights: object, cfg: File | None, names: File | None, states_freeze: bool) -> str | Darknet | None:
    if weights is None or isinstance(weights, str | os.PathLike):
        return _text(weights)
    model = copy_to_cpu(weights, cfg, names)
    require_as_in_cfg(model)
    if not states_freeze and len({parameter.requires_grad for parameter in model.parameters()}) > 1:
        raise UserError(
            "The model's requires_grad flags are not used, so its frozen layers would train. "
            'Say what stays fixed, as with freeze="trunk" or freeze="none".'
        )
    return model


def given_settings(
    function: Callable[..., Any], hyp: File | Mapping[str, Any] | None, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that a call of `function` gives by `hyp` and by its further keywords."""
    known = [*signature(function).parameters, *(setting.name for setting in fields(Settings))]
    for name in keywords:
        if name not in known:
            raise UserError(f"{function.__name__}() has no keyword '{name}'.{did_you_mean(name, known)}")
    from_hyp = hyp if isinstance(hyp, Mapping) else read_hyp(Path(hyp).expanduser()) if hyp else {}
    return checked_settings({**from_hyp, **{name: value for name, value in keywords.items() if value is not None}})


def _branches(**keywords: bool | str | Sequence[str] | None) -> dict[str, list[str]]:
    """Return the tasks that each branch's keyword names. An empty list means all that have such labels."""
    branches: dict[str, list[str]] = {}
    for field, chosen in keywords.items():
        if chosen is not None and not isinstance(chosen, int):
            branches[field] = [chosen] if isinstance(chosen, str) else list(map(str, chosen))
        elif chosen:
            branches[field] = []
    return branches


def _text(value: object) -> str | None:
    return None if value is None else os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def as_call(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    """Return a call of `function` as text, without the arguments that were left at their defaults."""

    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, os.PathLike | torch.device):
            return _text(value)
        if isinstance(value, str | Number | None):
            return value
        return f"<{getattr(value, '__name__', type(value).__name__)}>"

    defaults = {name: parameter.default for name, parameter in signature(function).parameters.items()}
    given = {name: value for name, value in arguments.items() if name != "settings" and value is not defaults[name]}
    keywords = (f"{name}={plain(value)!r}" for name, value in (given | arguments["settings"]).items())
    return f"multiyolo.{function.__name__}({', '.join(keywords)})"
