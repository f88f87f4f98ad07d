"""Which head of which model teaches which task, and what the student takes from its teachers before it trains."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from models.cfg.task_names import DEFAULT_TASK, check_task_name
from models.class_names import class_keys
from models.darknet import Darknet
from models.errors import UserError
from models.graph.graph import Graph
from models.heads.branch import branch_kind, branch_name
from models.heads.kind import HeadKind
from models.surgery.adding import Head, add_branch
from models.surgery.transfer import format_ranges, transfer_head
from utils.datasets.records import Data
from utils.labels.label_type import Task
from utils.training.settings import Settings
from utils.training.setup.branches import with_head_fields
from utils.training.setup.choice import Base, ModelChoice
from utils.training.setup.heads import adopt_class_order, plan_heads
from utils.training.setup.unlabelled import shows_scenes_of
from utils.training.teaching.teacher import FrozenModel, Teacher

log = logging.getLogger("multiyolo")


def plan_teaching(
    choice: ModelChoice, base: Base, data: Data, settings: Settings
) -> tuple[list[Teacher], list[Head], list[Task]]:
    """Return the run's teachers, its heads, and the new tasks that only a teacher trains.

    The model as it was teaches a head that gains classes, and a kept head whose scenes `--unlabelled` shows.
    """
    graph, source, with_labels = base.graph, base.source, [task.name for task in data.tasks]
    known = source.model.class_names if source else {}
    named = {
        head.task: known[head.template]
        for head in plan_heads(graph, replace(data, tasks=[]), False, choice.keep_base)
        if head.template in known
    }
    teachers = [each for each in choice.teachers if isinstance(each, Teacher)]
    teachers = teachers or _choose_teachers(base.teachers, data, named)
    taught = [teacher.task for teacher in teachers]
    if twice := [task for task in taught if taught.count(task) > 1]:
        raise UserError(f"Task {twice[0]} has two teachers. Give each a task of its own with --teachers TASK=MODEL.")
    new = _new_tasks(teachers, [*with_labels, *named])
    heads = plan_heads(graph, replace(data, tasks=[*data.tasks, *new]), not choice.cfg, choice.keep_base)

    if new and not with_labels and not named and known:
        log.info("The weights' own head makes way for %s. --keep-base NAME keeps it too.", ", ".join(taught))

    start = None
    for task, template, kept, *_ in (head for head in heads if head.task in named and head.task not in taught):
        assert source and template
        has_scenes, grows = shows_scenes_of(choice.unlabelled, task), choice.add_classes and not kept
        if grows and not has_scenes and not settings.forget:
            raise UserError(
                f"--add-classes keeps the old classes of {task} only on images that show them. Give some, without "
                "labels, with --unlabelled FOLDER_OR_VIDEO. If you have none, leave out --add-classes: a new head "
                "beside the old one keeps it exactly, with --keep-base NAME or --data NEW_NAME=DATASET."
            )
        if grows or (kept and has_scenes and graph.kind(template).learns_from(source.model.graph.kind(template))):
            if source.covered < len(source.model.layers) or base.untrained:
                raise UserError(f"{choice.weights} lacks some layers' weights, so it cannot teach {task}.")
            start = start or FrozenModel(base.files, source.model)
            teachers.append(Teacher(task, start, template, is_start=True))
    return teachers, heads, new


def _choose_teachers(
    models: Sequence[tuple[str, FrozenModel]], data: Data, heads: Mapping[str, Sequence[str]]
) -> list[Teacher]:
    """Turn each `[TASK=]MODEL` of `--teachers` into teachers. `heads` has the classes of the student's named heads.

    Without `TASK=`, a head teaches the task of its own name. Failing that, a model's only head teaches the one dataset,
    or else the one head, that has any of its classes. Any other head gets a new task.
    """
    datasets, teachers = {task.name: task.names for task in data.tasks}, []
    for task, model in models:
        own = model.description.tasks
        if task and task not in own and len(own) > 1:
            raise UserError(f"--teachers: {model.name} has no head '{task}'. It has {', '.join(own)}.")
        if task:
            teachers.append(Teacher(check_task_name(task), model, task if task in own else own[0]))
            continue
        for teacher in (Teacher(task_name(model, head), model, head) for head in own):
            alike = [name for name, classes in (datasets or heads).items() if teacher.shared_classes(classes)]
            is_placed = len(own) == len(alike) == 1 and teacher.task not in (*datasets, *heads)
            teachers.append(replace(teacher, task=alike[0]) if is_placed else teacher)
    return teachers


def task_name(model: FrozenModel, head: str) -> str:
    """Return the name of a task that is to learn this head: the head's, or its file's if the head has none."""
    if head != DEFAULT_TASK or not model.files:
        return head
    return check_task_name((model.files.zoo_name or Path(model.name).stem).replace("#", "_").strip())


def _new_tasks(teachers: Sequence[Teacher], taken: Collection[str]) -> list[Task]:
    """Return a task like its teacher's for each teacher whose task is not yet `taken` by a head or a dataset."""
    tasks = []
    for teacher in (teacher for teacher in teachers if teacher.task not in taken):
        _require_teachable(kind := teacher.model.description.kind(teacher.head), teacher)
        tasks.append(Task(teacher.task, teacher.names, kind.labels))
    return tasks


def _require_teachable(student: HeadKind, teacher: Teacher) -> None:
    description = teacher.model.description
    if not student.learns_from(description.kind(teacher.head)):
        section = description.kinds[teacher.head]
        raise UserError(f"The [{section}] head of {teacher.model.name} cannot teach the head of task {teacher.task}.")


def grow_heads(data: Data, source: Darknet, unnamed: Collection[str], base: str | None) -> tuple[Data, str | None]:
    """For `--add-classes`: give each dataset its head's name, and that head's classes followed by its own new ones.

    Also returns `base`, the name that the model's unnamed head is to have, if it is the one that grows.
    """
    heads = {base if base and head == DEFAULT_TASK else head: head for head in source.tasks}
    if len(heads) == len(data.tasks) == 1:
        (task,), (head,) = data.tasks, source.tasks
        name = base or (task.name if head == DEFAULT_TASK and task.name not in unnamed else head)
        data, heads = replace(data, tasks=[replace(task, name=name)]), {name: head}
        base = name if head == DEFAULT_TASK else base
    if not heads.keys() & {task.name for task in data.tasks}:
        raise UserError(
            f"--add-classes needs a dataset that is named after a head, as in --data {next(iter(heads))}=DATASET."
        )
    for index, task in enumerate(data.tasks):
        if task.name not in heads:
            continue
        old = source.class_names[heads[task.name]]
        if not task.label_type.can_add_classes:
            raise UserError(
                f"--add-classes cannot add to {task.name}: {task.label_type.title} would teach the head that its old "
                "classes are not there. Give the dataset a head of its own, with --data NEW_NAME=DATASET."
            )
        if all(names == list(map(str, range(len(names)))) for names in (old, task.names)):
            raise UserError(
                f"--add-classes cannot tell the old classes of {task.name} from the new, since both are only numbered. "
                "Name the model's with --names, or the dataset's in its yaml."
            )
        key = class_keys(old, task.names)
        added = [name for name in task.names if key(name) not in set(map(key, old))]
        adopt_class_order(data, index, [*old, *added])
        log.info("Task %s keeps its classes, and gains %s.", task.name, ", ".join(added) or "none")
    return data, base


def fit_to_teachers(graph: Graph, teachers: Sequence[Teacher], new: Collection[str]) -> Graph:
    """Give each `new` task its teacher's fields and tiles, and the model all its teachers' licences."""
    for teacher in teachers:
        task, description = teacher.task, teacher.model.description
        _require_teachable(graph.kind(task), teacher)
        if task not in new:
            continue
        if (wanted := description.kind(teacher.head).fields) != graph.kind(task).fields:
            darknet = teacher.model.darknet
            graph = with_head_fields(graph, task, wanted, darknet.graph.output(teacher.head) if darknet else None)
        if tiling := description.preprocessing.tilings.get(teacher.head):
            graph = graph.tiled({task: tiling} | graph.tilings)
        for field, metadata in description.fields(teacher.head).items():
            if not branch_kind(field).can_be_taught:
                raise UserError(f"The [{field}] branch of {teacher.model.name} cannot teach: it has no `soft_labels`.")
            graph = graph if field in graph.branches_of(task) else add_branch(graph, task, field)
            layer, served = graph.branches_of(task)[field], description.branches[teacher.head][field]["classes"]
            keys = branch_kind(field).fit(graph.nodes[layer].section, metadata, False)
            graph = graph.edited({layer: keys | {"for_classes": ",".join(map(str, served)) or None}})
    licences = dict.fromkeys([*graph.licences, *(name for teacher in teachers for name in teacher.model.licences)])
    return graph.edited({}, license="; ".join(licences)) if licences else graph


def classes_served(teachers: Sequence[Teacher], data: Data) -> dict[str, set[int]]:
    """Return, by `TASK/FIELD`, the ids of a dataset's classes whose objects get that field from the task's teacher."""
    served, datasets = {}, {task.name: task for task in data.tasks}
    for teacher in (teacher for teacher in teachers if teacher.task in datasets):
        shared = teacher.shared_classes(datasets[teacher.task].names)
        for field, options in teacher.model.description.branches.get(teacher.head, {}).items():
            ids = options["classes"] or shared.values()
            served[branch_name(teacher.task, field)] = {number for number, own in shared.items() if own in ids}
    return served


def start_from_teachers(model: Darknet, teachers: Sequence[Teacher], new: Collection[str]) -> set[int]:
    """Give each `new` head its teacher's own weights, where they suit the trunk. Returns the layers that got them."""
    loaded: set[int] = set()
    for teacher in (teacher for teacher in teachers if teacher.task in new and teacher.model.darknet):
        assert teacher.model.darknet
        if layers := transfer_head(teacher.model.darknet, teacher.head, model, teacher.task):
            log.info("%s starts from its teacher instead, in layers %s.", teacher.task, format_ranges(layers))
            loaded |= layers
    return loaded


def taught_tasks(teachers: Sequence[Teacher], model: Darknet) -> list[Task]:
    """Return each teacher's task as the student has it, with the fields that are taught."""
    description, tasks = model.description, []
    for teacher in teachers:
        name, names = teacher.task, model.class_names[teacher.task]
        if not teacher.shared_classes(names):
            raise UserError(
                f"{teacher.model.name} knows no class of task {name}. It has {', '.join(teacher.names[:8])}; "
                f"the task has {', '.join(names[:8])}. heads.py import --names gives a model's classes their names."
            )
        fields = {field: description.fields(name)[field] for field in teacher.shared_fields(description)}
        tasks.append(Task(name, names, description.kind(name).labels, fields=fields))
    return tasks
