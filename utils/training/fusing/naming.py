"""The models to fuse as teachers, and what the names on the command line stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from models.cfg.task_names import check_task_name
from models.darknet import Darknet
from models.errors import UserError, did_you_mean
from models.weights.loading import lacks_class_names
from models.weights.model_files import locate_model
from utils.datasets.arguments import split_argument
from utils.training.setup.teachers import task_name
from utils.training.teaching.teacher import FrozenModel, Teacher


def load_teachers(
    models: Sequence[tuple[str, str | Darknet]], cfgs: Sequence[str], names: Sequence[str]
) -> tuple[list[Teacher], dict[str, list[str]]]:
    """Return a teacher for every head, and the tasks that each model's or task's name stands for.

    `NAME` names a model's only head, or goes before the names of its several. Tasks of one name are numbered.
    """
    if len(models) < 2:
        raise UserError("Fusing takes two or more models.")
    given = [check_task_name(name) for name, _ in models if name]
    if twice := [name for name in given if given.count(name) > 1]:
        raise UserError(f"Two models are named '{twice[0]}'.")
    files = [{name: str(path) for name, path in map(split_argument, arguments)} for arguments in (cfgs, names)]
    if unknown := [name for each in files for name in each if name and name not in given]:
        raise UserError(f"--cfg and --names take [NAME=]FILE, and no model is given as {unknown[0]}=MODEL.")

    teachers: list[Teacher] = []
    tasks_of: dict[str, list[str]] = {}
    for name, source in models:
        model, is_start = _load(name, source, *files), not teachers
        heads = model.description.tasks
        for head in heads:
            task = wanted = task_name(model, head) if not name else name if len(heads) == 1 else f"{name}-{head}"
            numbered = (f"{wanted}-{number}" for number in count(2))
            while task in [teacher.task for teacher in teachers] or (task != name and task in given):
                task = next(numbered)
            teachers.append(Teacher(check_task_name(task), model, head, is_start))
            for key in dict.fromkeys([name or task, task]):
                tasks_of.setdefault(key, []).append(task)
    return teachers, tasks_of


def _load(name: str, source: str | Darknet, cfgs: Mapping[str, str], names: Mapping[str, str]) -> FrozenModel:
    """Load a model with its cfg and names. Those without a `NAME=` serve any model that lacks its own."""
    if isinstance(source, Darknet):
        return FrozenModel.load(source)
    own_cfg, own_names = (files.get(name) if name else None for files in (cfgs, names))
    files = locate_model(source, own_cfg, own_names, fallback_cfg=cfgs.get(""))
    if "" in names and lacks_class_names(files):
        files = replace(files, names=Path(names[""]), names_guessed=False)
    return FrozenModel(files)


def for_each_task(argument: str, tasks_of: Mapping[str, list[str]]) -> list[str]:
    """Turn one `[NAME=]PATH` of images into an argument for each task that the name stands for."""
    name, path = split_argument(argument)
    if name and name not in tasks_of:
        raise UserError(
            f"--unlabelled names '{name}', and the models are {', '.join(tasks_of)}.{did_you_mean(name, tasks_of)}"
        )
    return [f"{task}={path.absolute()}" for task in tasks_of[name]] if name else [str(path.absolute())]
