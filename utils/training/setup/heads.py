"""Choosing the head that each dataset trains."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.class_names import class_key, class_keys
from models.errors import UserError, did_you_mean
from models.graph.graph import Graph
from models.heads.targets import DEFAULT_SECTIONS
from models.surgery.adding import Head
from utils.datasets.records import ANY_CLASS, CLASS, TASK, Data

log = logging.getLogger("multiyolo")


def name_tasks(data: Data, graph: Graph, unnamed: Collection[str], trained: Mapping[str, list[str]]) -> Data:
    """Name the `unnamed` datasets after the graph's free tasks, in order, if there is exactly one for each.

    `trained` has the classes of trained heads. Nothing is renamed if a dataset shares no class with its head.
    """
    nameless = [task for task in data.tasks if task.name in unnamed and task.name not in graph.tasks]
    free = [name for name in graph.tasks if name not in {task.name for task in data.tasks}]
    if not nameless or len(nameless) != len(free) or free == [DEFAULT_TASK]:
        return data
    for task, name in zip(nameless, free, strict=True):
        if name in trained and not set(map(class_key, trained[name])) & set(map(class_key, task.names)):
            return data
    names = {task.name: name for task, name in zip(nameless, free, strict=True)}
    log.info("Datasets take the model's tasks in order: %s.", ", ".join(f"{new}={old}" for old, new in names.items()))
    return replace(data, tasks=[replace(task, name=names.get(task.name, task.name)) for task in data.tasks])


def plan_heads(graph: Graph, data: Data, can_grow: bool, keep_base: str | None) -> list[Head]:
    """Return the heads that the run's model is to have.

    A cfg without `task` keys is a template, copied for each dataset. Named tasks stay, with or without a dataset.
    A dataset with no head gets one if the graph `can_grow`, or if its labels have a default head.
    """
    datasets = {task.name: task for task in data.tasks}
    is_template = graph.tasks == [DEFAULT_TASK] and "task" not in graph.output(DEFAULT_TASK).options
    heads = [] if is_template else [Head(task, task, kept=task not in datasets) for task in graph.tasks]
    if keep_base is not None:
        base = DEFAULT_TASK if DEFAULT_TASK in graph.tasks else graph.tasks[0]
        if len(graph.tasks) > 1 and base != DEFAULT_TASK:
            raise UserError(
                f"--keep-base is for a model with one head. These are kept anyway: {', '.join(graph.tasks)}."
            )
        heads = [Head(keep_base, base, kept=keep_base not in datasets), *(head for head in heads if head.task != base)]

    templates = [task for task in graph.tasks if graph.is_detection(task)]
    for task in data.tasks:
        head = next((head for head in heads if head.task == task.name), None)
        if head is not None and graph.kind(head.template or "").labels != task.labels:
            problem = f"cannot learn task '{task.name}', which has {task.label_type.title}."
            raise graph.output(head.template or "").error(problem)
        if head is None and not task.is_detection:
            may_copy = is_template or task.labels not in DEFAULT_SECTIONS
            is_copy = may_copy and graph.kind(DEFAULT_TASK).labels == task.labels
            heads.append(Head(task.name, DEFAULT_TASK if is_copy else None, labels=task.labels))
        elif head is None and templates and (can_grow or is_template or keep_base is not None):
            heads.append(Head(task.name, templates[0]))
        elif head is None:
            raise UserError(
                f"{graph.net.source} has no head for the dataset '{task.name}'; it has {', '.join(graph.tasks)}. "
                f"Pass --data TASK=DATASET, or add a head with task={task.name}.{did_you_mean(task.name, graph.tasks)}"
            )
    return heads


def adopt_class_order(data: Data, index: int, names: list[str]) -> None:
    """Renumber a task's classes as a trained head has them, if that head knows every one."""
    task, key = data.tasks[index], class_keys(data.tasks[index].names, names)
    known = {key(name): row for row, name in enumerate(names)}
    can_renumber = task.is_detection or task.label_type.overrides("renumber")
    if task.names == names or not can_renumber or any(key(name) not in known for name in task.names):
        return
    rows = [known[key(name)] for name in task.names]
    renumbered = np.array([*rows, ANY_CLASS])  # ANY_CLASS is -1, so it maps to itself.
    for sample in data.train + data.val:
        of_task = slice(None) if sample.labelled == (index,) else sample.labels[:, TASK] == index
        sample.labels[of_task, CLASS] = renumbered[sample.labels[of_task, CLASS].astype(int)]
        if index in sample.image_labels:
            sample.image_labels[index] = task.label_type.renumber(sample.image_labels[index], rows)
    task.category_ids = {
        names[known[key(name)]]: value for name, value in task.category_ids.items() if key(name) in known
    }
    task.names = list(names)
