"""Which tasks get masks and keypoints."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from models.cfg.task_names import DEFAULT_TASK, plain_spaces
from models.errors import UserError, did_you_mean
from models.graph.graph import Graph
from models.heads.branch import branch_kind, branch_name
from models.heads.keypoints.skeleton import Skeleton
from models.surgery.adding import Head, add_branch
from utils.datasets.fields import FIELDS, WHERE_FOUND, any_having, forget, having
from utils.datasets.records import Data

log = logging.getLogger("multiyolo")


def labelled_tasks(data: Data) -> dict[str, list[str]]:
    """By field, the tasks whose training images have such labels."""
    tasks = list(enumerate(data.tasks))
    return {field: [task.name for index, task in tasks if any_having(data.train, index, field)] for field in FIELDS}


def asked_tasks(flags: Mapping[str, Sequence[str]], data: Data, before: Data) -> dict[str, list[str]]:
    """By field, the tasks that `--masks` and `--keypoints` mean. `before` has the names that the datasets came with."""
    names = {
        old.name: new.name for tasks in (before.tasks, data.tasks) for old, new in zip(tasks, data.tasks, strict=True)
    }
    asked, labelled = {}, labelled_tasks(data)
    for field, named in flags.items():
        for name in map(plain_spaces, named):
            if name not in names:
                hint = did_you_mean(name, names) or f" There are: {', '.join(names)}."
                raise UserError(f"--{field} names '{name}', which is no dataset of this run.{hint}")
        asked[field] = [names[plain_spaces(name)] for name in named] or labelled[field]
        lacking = [task for task in asked[field] if task not in labelled[field]]
        if lacking or not asked[field]:
            who = f"task '{lacking[0]}' has none" if lacking else "no dataset has any"
            raise UserError(f"--{field} needs such labels in the training images, and {who}. {WHERE_FOUND[field]}")
    return asked


def carried_riders(heads: Sequence[Head], data: Data, asked: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """For each copy of a head, the riders that it takes along if that head has them.

    A model without named tasks hands them to each dataset that has such labels. Another task's stay its own, unless
    a flag asks.
    """
    labelled = labelled_tasks(data)
    return {
        task: [field for field in FIELDS if task in (labelled if template == DEFAULT_TASK else asked).get(field, ())]
        for task, template, kept in heads
        if not kept and task != template
    }


def settle_riders(graph: Graph, data: Data, asked: Mapping[str, Collection[str]], is_written: bool) -> Graph:
    """With the riders that were asked for, each fitted to its dataset.

    A cfg that `is_written` by the user must suit its datasets.
    """
    labelled = labelled_tasks(data)
    adopt_point_orders(graph, data)
    for index, task in enumerate(data.tasks):
        for field in FIELDS:
            if task.name in asked.get(field, ()) and field not in graph.branches_of(task.name):
                graph = add_branch(graph, task.name, field)
            layer, is_labelled = graph.branches_of(task.name).get(field), task.name in labelled[field]
            if layer is not None and is_labelled:
                section = graph.nodes[layer].section
                edits = branch_kind(field).fit(section, task.skeleton and _with_classes(task.skeleton, data, index))
                if is_written and section.options.get("points", "auto") not in ("auto", str(edits.get("points"))):
                    raise section.error(
                        f"task '{task.name}' has {edits['points']} points. Write points=auto.", "points"
                    )
                graph = graph.edited({layer: edits})
            elif layer is not None and is_written:
                problem = f"the training images of task '{task.name}' have no {field}. {WHERE_FOUND[field]}"
                raise graph.nodes[layer].section.error(problem)
            elif layer is not None:
                log.warning(
                    "%s: no such labels in this run, so they will drift as the head learns.",
                    branch_name(task.name, field),
                )
            elif is_labelled:
                log.info("Task %s: its %s are not used. --%s trains on them.", task.name, field, field)
    return graph


def adopt_point_orders(graph: Graph, data: Data) -> None:
    """Put each dataset's points in the order in which its task's [keypoints] names them, if they are the same."""
    for index, task in enumerate(data.tasks):
        if task.skeleton and (name := branch_name(task.name, "keypoints")) in graph.riders:
            order = Skeleton.from_json(graph.branch_options(name)["skeleton"]).order_in(task.skeleton)
            if order and order != sorted(order):
                task.skeleton = task.skeleton.reordered(order)
                _reorder_points(data, index, order)


def _reorder_points(data: Data, index: int, order: list[int]) -> None:
    for sample in {id(sample): sample for sample in data.train + data.val}.values():  # --overfit has each in both.
        points = (sample.details or {}).get("keypoints")
        if points is not None and (own := np.asarray(sample.objects.tasks) == index).any():
            points[own, : len(order)] = points[own][:, order]


def _with_classes(skeleton: Skeleton, data: Data, index: int) -> Skeleton:
    """For the classes that have labelled points."""
    objects = (sample.objects_of(index) for sample in data.train if sample.details)
    classes = sorted({label for own in objects for label in own.classes[having(own, "keypoints")].tolist()})
    return replace(skeleton, classes=() if len(classes) == len(data.tasks[index].names) else tuple(classes))


def keep_details_for(graph: Graph, data: Data) -> None:
    """Drop the masks and keypoints that no rider learns from, so that they change nothing in the run."""
    labelled = labelled_tasks(data)
    for index, task in enumerate(data.tasks):
        kept = tuple(field for field in graph.branches_of(task.name) if task.name in labelled[field])
        for field in set(task.details) - set(kept):
            forget(data.train + data.val, index, field)
        task.details = kept
