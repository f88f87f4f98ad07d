"""From an arm to the models that it trains, and to all that their results depend on."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from models.cache import file_digest
from models.errors import UserError
from models.files import write_text
from models.plugins import load_plugins
from models.surgery.adding import Head, with_forks
from models.surgery.extracting import extract_graph, extract_tasks
from models.weights.checkpoint import save_checkpoint
from utils.ablation.study import ALONE, BY_TASK, FIELD_KEYS, Arm
from utils.datasets.arguments import parse_data_arguments, split_argument
from utils.datasets.discovery.paths import Finder
from utils.datasets.fields import describe_from_labels
from utils.datasets.index.fingerprint import fingerprints
from utils.datasets.records import Data
from utils.folders import safe_filename
from utils.training.api import named_models
from utils.training.run.state import registered_names
from utils.training.settings import Settings, new_settings, show
from utils.training.setup.branches import asked_tasks
from utils.training.setup.choice import Base, ModelChoice, load_base

Flags = dict[str, list[str]]
# Every setting and flag with its value as text, and a fingerprint of each file and of each task's data.
Recipe = dict[str, str]
# The contents of these flags' files are part of a recipe.
FILE_FLAGS = ("weights", "cfg", "weights_cfg", "names", "teachers", "plugins", "callbacks")
FRAMES_PER_TASK = 3


class Model(NamedTuple):
    """One model to train: its flags of train.py, and the recipe that a finished run must have to be reused."""

    flags: Flags
    recipe: Recipe


@dataclass(frozen=True)
class Plan:
    """What an arm trains for each seed.

    Attributes:
        models: by their tasks if each is alone. Otherwise the only one stands under "".
        recipe: that of the arm as a whole.
        frames: the paths of a few images of each task, to time the models on.
    """

    arm: Arm
    models: dict[str, Model]
    recipe: Recipe
    frames: list[str]


def plan_arm(arm: Arm, folder: Path) -> Plan:
    """Check an arm and read its data. `folder` is the arm's, for any cfg or weights that are cut down to one task."""
    load_plugins(arm.flags.get("plugins", ()))
    settings = new_settings(arm.settings)
    for registry, names in registered_names(settings):
        for name in names:
            registry.pick(name)
    if not arm.flags.get("data") and (arm.is_alone or not arm.flags.get("teachers")):
        raise UserError("it needs `data`.")
    base = load_base(_choice(arm.flags))
    data = _read(base, arm.flags)
    _check_forks(base, data, arm.flags)
    recipe = _recipe(arm.flags, settings, data)
    models = {"": Model(arm.flags, recipe)}
    if is_alone := arm.is_alone and len(data.tasks) > 1:
        models = {}
        for task, flags in _alone(arm.flags, data).items():
            # Read again, since another task's training images may have cost this one some of its validation images.
            of_task = _recipe(flags, settings, _read(base, flags))
            models[task] = Model(_without_other_heads(flags, base, task, data, folder), of_task)
            recipe = recipe | {f"data of {task}": of_task[f"data of {task}"]}
    images = data.val or data.train
    by_task = ([sample.path for sample in images if sample.is_labelled(index)] for index in range(len(data.tasks)))
    frames = [os.path.abspath(path) for paths in by_task for path in paths[:FRAMES_PER_TASK]]
    return Plan(arm, models, {ALONE: show(is_alone)} | recipe, frames)


def _recipe(flags: Flags, settings: Settings, data: Data) -> Recipe:
    recipe = {name: show(value) for name, value in asdict(settings).items() if name != "seed"}
    for key, words in flags.items():
        recipe[key] = " ".join(map(_with_digest, words) if key in FILE_FLAGS else words) or "on"
    recipe |= {f"data of {task}": fingerprint for task, fingerprint in fingerprints(data).items()}
    recipe |= {f"weight of {task.name}": f"{task.weight:g}" for task in data.tasks if task.weight != 1}
    overlaps = sorted(" and ".join(sorted(pair)) for pair in data.overlaps)
    return recipe | ({"overlaps": ", ".join(overlaps)} if overlaps else {})


def _choice(flags: Flags) -> ModelChoice:
    words = {key: flags[key][0] for key in ("cfg", "weights", "weights_cfg", "names", "keep_base") if key in flags}
    teachers = named_models(flags.get("teachers", []))
    return ModelChoice(**words, branches=_branches(flags), teachers=teachers)  # type: ignore[arg-type]


def _branches(flags: Flags) -> dict[str, list[str]]:
    return {field: flags[key] for key, field in FIELD_KEYS.items() if key in flags}


def _read(base: Base, flags: Flags) -> Data:
    data = base._replace(asked=_branches(flags)).read_data(flags.get("data", ()), for_scores=True).checked()
    describe_from_labels(data)
    return data


def _check_forks(base: Base, data: Data, flags: Flags) -> None:
    """Refuse an unknown layer or task in `branch_at` now, and not hours later when the arm's turn comes."""
    taught = (task for name, model in base.teachers for task in (name, *model.description.tasks))
    tasks = [*(task.name for task in data.tasks), *base.graph.tasks, *flags.get("keep_base", ()), *taught]
    with_forks(base.graph, [Head(task, None) for task in tasks], flags.get("branch_at", ()))


def _with_digest(word: str) -> str:
    path = split_argument(word)[1]
    return f"{word} ({file_digest(str(path))[:8]})" if path.is_file() else word


def _alone(flags: Flags, data: Data) -> dict[str, Flags]:
    """Return the flags that train each task alone: its own dataset, and nothing that is meant for another task."""
    datasets, asked = _dataset_of_each(flags["data"]), asked_tasks(_branches(flags), data, data)
    models = {}
    for task, dataset in datasets.items():
        others = datasets.keys() - {task}
        mine = {key: words for key, words in flags.items() if key not in (*BY_TASK, *FIELD_KEYS)}
        for key in flags.keys() & BY_TASK:
            if words := [word for word in flags[key] if split_argument(word)[0] not in others]:
                mine[key] = words
        mine |= {key: [task] for key, field in FIELD_KEYS.items() if task in asked.get(field, ())}
        models[task] = mine | {"data": [dataset]}
    return models


def _dataset_of_each(arguments: Sequence[str]) -> dict[str, str]:
    """Return, by task, the argument of `--data` that gives that task alone."""
    datasets: dict[str, str] = {}
    for argument in arguments:
        spec, path = parse_data_arguments([argument], Finder()), split_argument(argument)[1]
        if spec.unnamed:
            raise UserError(f"{ALONE} needs a name for each dataset. Write `data: {{NAME: {path}, ...}}`.")
        datasets |= {task.name: f"{task.name}={path}" for task in spec.tasks}
    return datasets


def _without_other_heads(flags: Flags, base: Base, task: str, data: Data, folder: Path) -> Flags:
    """Return flags whose model lacks the other datasets' heads. A run would freeze its trunk to keep those."""
    others, stem = {other.name for other in data.tasks} - {task}, folder / f"start-{safe_filename(task)}"
    kept = [head for head in base.graph.tasks if head not in others]
    if len(kept) == len(base.graph.tasks):
        return flags
    if not kept:
        raise UserError(f"{ALONE} needs a head for {task}. Add one first, with heads.py add.")
    if "cfg" in flags or not base.source:
        write_text(path := stem.with_suffix(".cfg"), extract_graph(base.graph, kept)[0].graph().to_text())
        read_with = {"weights_cfg": [str(base.files.cfg)]} if base.files and base.files.cfg else {}
        return flags | read_with | {"cfg": [str(path)]}
    save_checkpoint(path := stem.with_suffix(".pt"), extract_tasks(base.source.model, kept))
    rest = {key: words for key, words in flags.items() if key not in ("weights_cfg", "names")}
    return rest | {"weights": [str(path)]}


def differences(recipes: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Return each key in which some arms' recipes differ, with every arm's value. A key that one lacks reads `-`."""
    keys = dict.fromkeys(key for recipe in recipes.values() for key in recipe)
    values = {key: [recipe.get(key, "-") for recipe in recipes.values()] for key in keys}
    return {key: by_arm for key, by_arm in values.items() if len(set(by_arm)) > 1}
