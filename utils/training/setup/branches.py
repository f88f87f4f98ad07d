"""Which tasks learn which fields, in their heads or in instance branches, and fitting each branch to its dataset."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import product

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK, plain_spaces
from models.class_names import class_keys
from models.errors import UserError, did_you_mean
from models.graph.description import Description
from models.graph.graph import Graph
from models.heads.branch import branch_kind, branch_name
from models.structures.fields import FIELDS
from models.surgery.adding import Head, add_branch, convert_head, remove_branch
from utils.datasets.fields import any_with_field, branch_fields, drop_field, optional_fields
from utils.datasets.records import TASK, Data
from utils.labels.label_type import Task

log = logging.getLogger("multiyolo")


def labelled_tasks(data: Data) -> dict[str, list[str]]:
    """Return, for each field that can be learnt, the tasks whose training images have such labels."""
    return {
        field: [task.name for index, task in enumerate(data.tasks) if any_with_field(data.train, index, field)]
        for field in optional_fields()
    }


def asked_tasks(flags: Mapping[str, Sequence[str]], data: Data, before: Data) -> dict[str, list[str]]:
    """Return, by field, the tasks that its flag means. `before` has the names that the datasets came with."""
    names = {
        old.name: new.name for tasks in (before.tasks, data.tasks) for old, new in zip(tasks, data.tasks, strict=True)
    }
    asked, labelled = {}, labelled_tasks(data)
    for field, named in flags.items():
        for name in map(plain_spaces, named):
            if name not in names:
                hint = did_you_mean(name, names) or f" There are: {', '.join(names)}."
                raise UserError(f"--{FIELDS[field].flag} names '{name}', which is no dataset of this run.{hint}")
        asked[field] = [names[plain_spaces(name)] for name in named] or labelled[field]
        lacking = [task for task in asked[field] if task not in labelled[field]]
        if lacking or not asked[field]:
            who = f"task '{lacking[0]}' has none" if lacking else "no dataset has any"
            raise UserError(
                f"--{FIELDS[field].flag} needs such labels in the training images, and {who}. "
                + FIELDS[field].source_hint
            )
    return asked


def copied_branches(heads: Sequence[Head], data: Data, asked: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """Return, for each copy of a head, the fields that it takes along if the original has them.

    A model without named tasks hands its fields to each dataset that has such labels. A named task's stay its own,
    unless a flag asks.
    """
    labelled, copied = labelled_tasks(data), {}
    for task, template, kept, *_ in heads:
        if not kept and task != template:
            wanted = labelled if template == DEFAULT_TASK else asked
            copied[task] = [field for field, tasks in wanted.items() if task in tasks]
    return copied


def fit_head_fields(
    graph: Graph,
    data: Data,
    asked: Mapping[str, Collection[str]],
    copied: Mapping[str, Collection[str]],
    taught: Collection[str],
    may_forget: bool,
) -> Graph:
    """Change the kind of each head that is to gain or lose a field of its own, as an upright one gains angles.

    A head that is in `copied` keeps those fields only. Any other is refused if neither labels nor a teacher give one.
    """
    labelled, of_branches = labelled_tasks(data), branch_fields()
    for task in (task.name for task in data.tasks if task.is_detection):
        fields = set(graph.kind(task).fields)
        wanted = {field for field in fields if field in copied.get(task, fields)}
        wanted |= {field for field in asked if task in asked[field] and field not in of_branches}
        for field in [field for field in wanted if task not in labelled[field] and task not in taught]:
            if not may_forget:
                raise UserError(
                    f"Task {task} has an [{graph.output(task).kind}] head, and its training images have no {field}. "
                    f"{FIELDS[field].source_hint} Give the dataset a head of its own with --data NEW_NAME=DATASET, or "
                    f"let the {field} go with --forget."
                )
            wanted.remove(field)
        graph = graph if wanted == fields else with_head_fields(graph, task, wanted)
    return graph


def with_head_fields(graph: Graph, task: str, fields: Collection[str], like: Section | None = None) -> Graph:
    """Return what `convert_head` does, or refuse a head that cannot be converted."""
    if converted := convert_head(graph, task, fields, like):
        return converted
    flag = FIELDS[next(iter(fields or graph.kind(task).fields))].flag
    raise UserError(
        f"The [{graph.output(task).kind}] head of task {task} cannot be made {flag}. Start from a model with an "
        f"[anchor_free] head, such as yolox-nano, or write the task's head in a cfg as [{flag}]."
    )


def fit_branches(
    graph: Graph,
    data: Data,
    asked: Mapping[str, Collection[str]],
    is_written: bool,
    trained: Description | None,
    taught: Mapping[str, set[int]],
) -> Graph:
    """Add the branches that were asked for, and fit every branch to its dataset.

    A branch serves the classes that have such labels. If none has, it serves those that it did in the `trained` model.
    It also serves those that are `taught` it, by the branch's name.
    A cfg that `is_written` by the user is refused if it does not suit its datasets.
    """
    labelled = labelled_tasks(data)
    adopt_column_orders(graph, data)
    for (index, task), field in product(enumerate(data.tasks), branch_fields()):
        if task.name in asked.get(field, ()) and field not in graph.branches_of(task.name):
            graph = add_branch(graph, task.name, field)
        layer, is_labelled = graph.branches_of(task.name).get(field), task.name in labelled[field]
        if layer is None:
            if is_labelled:
                log.info("Task %s: its %s are not used. --%s trains on them.", task.name, field, FIELDS[field].flag)
            continue
        section, name = graph.nodes[layer].section, branch_name(task.name, field)
        if is_written and not is_labelled and name not in taught:
            raise section.error(
                f"the training images of task '{task.name}' have no {field}. {FIELDS[field].source_hint}"
            )
        classes = _classes_with_field(data, index, field) or _classes_served(trained, task, field)
        classes |= taught.get(name, set())
        if not classes:
            log.info("%s is left out: none of the task's classes has had such labels.", name)
            graph = remove_branch(graph, task.name, field)
            continue
        kind, new_ids = branch_kind(field), _new_ids(trained, task, field)
        keys = kind.renumber(section, new_ids) if new_ids or is_labelled else {}
        keys |= kind.fit(section.edited(**keys), task.fields[field], is_written) if is_labelled else {}
        keys["for_classes"] = ",".join(map(str, sorted(classes))) if len(classes) < len(task.names) else None
        graph = graph.edited({layer: keys})
    return graph


def adopt_column_orders(graph: Graph, data: Data) -> None:
    """Put the columns of each dataset's fields in the order that its task's branches have, if they are the same."""
    samples = {id(sample): sample for sample in data.train + data.val}.values()  # --overfit has each in both splits.
    for index, task in enumerate(data.tasks):
        for field, metadata in task.fields.items():
            if (
                not metadata
                or FIELDS[field].self_describing
                or (name := branch_name(task.name, field)) not in graph.branches
            ):
                continue
            order = FIELDS[field].from_options(graph.branch_options(name)).order_in(metadata)
            if order and order != sorted(order):
                task.fields[field] = metadata.reordered(order)
                for sample in samples:
                    values, rows = (sample.fields or {}).get(field), sample.labels[:, TASK] == index
                    if values is not None and rows.any():
                        values[rows, : len(order)] = values[rows][:, order]


def drop_unused_fields(graph: Graph, data: Data) -> None:
    """Drop the labels of each field that nothing trains on, so that they change nothing in the run.

    Self-describing labels that stay are collated as their branch needs them.
    """
    for field, tasks in labelled_tasks(data).items():
        for index, task in enumerate(data.tasks):
            if field in task.fields and not (task.name in tasks and field in graph.fields_of(task.name)):
                drop_field(data.train + data.val, index, field)
                del task.fields[field]
            elif field in task.fields and FIELDS[field].self_describing:
                task.fields[field] = FIELDS[field].from_options(graph.branch_options(branch_name(task.name, field)))


def _classes_with_field(data: Data, task: int, field: str) -> set[int]:
    """Return the task's classes that have a training label of this field."""
    by_image = (sample.objects_of(task) for sample in data.train if sample.fields)
    return {label for objects in by_image for label in objects.classes[objects.has(field)].tolist()}


def _new_ids(trained: Description | None, task: Task, field: str) -> dict[int, int]:
    """Return the task's id of each class of the trained task of its name, by the old id, if that has this branch."""
    if trained is None or field not in trained.branches.get(task.name, ()):
        return {}
    key = class_keys(old_names := trained.class_names[task.name], task.names)
    ids = {key(name): index for index, name in enumerate(task.names)}
    return {old: ids[key(name)] for old, name in enumerate(old_names) if key(name) in ids}


def _classes_served(trained: Description | None, task: Task, field: str) -> set[int]:
    """Return the task's classes that, by name, get this field from the trained model's task of the same name."""
    served = trained and trained.branches.get(task.name, {}).get(field, {}).get("classes")
    return {new for old, new in _new_ids(trained, task, field).items() if not served or old in served}
