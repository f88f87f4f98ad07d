"""The rule against forgetting: what a run is given to keep, or has no labels for, keeps its score.

A teacher counts as labels for the classes and branches that it has. A head or an instance branch with neither is kept
by freezing every layer that it reads, unless `--freeze none` is given. A class with neither shares its head or branch
with classes that train, so freezing cannot keep it. The run is refused, unless `--forget` is given.
"""

import logging
from collections.abc import Collection, Mapping, Sequence

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.class_names import class_keys
from models.darknet import Darknet
from models.errors import UserError
from models.graph.description import Preprocessing
from models.graph.graph import Graph
from models.structures.fields import FIELDS
from models.surgery.costs import describe_parts
from models.surgery.transfer import Transfer, format_ranges
from utils.datasets.records import Data
from utils.datasets.summary import unlabelled_classes
from utils.training.settings import Settings
from utils.training.setup.branches import labelled_tasks
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")

# On a frozen trunk, a new head learns about twice as well with its own copy of the layers past this stride.
FORK_STRIDE = 8
MAX_NAMED_CLASSES = 5


def keep(
    model: Darknet, source: Darknet, loaded: Collection[int], data: Data, base: str | None, settings: Settings
) -> set[int]:
    """Return the layers to freeze so that `model` keeps what `source` knew, or refuse the run.

    Args:
        loaded: the layers of `model` that start from trained weights.
        base: the task that `--keep-base` names.
    """
    graph, trained = model.graph, [task.name for task in data.trained]
    known = [task for task in graph.tasks if (graph.paths[task] & graph.sized_by_classes()).intersection(loaded)]
    kept = [task for task in known if task not in trained]
    for task in (task for task in graph.tasks if task not in trained and task not in kept):
        log.warning("%s: no dataset in this run and no trained outputs, so this head will be of no use.", task)
    if absent := _absent_outputs(graph, source.graph):
        log.info("This model has no %s. The weights' own file keeps that.", ", ".join(absent))

    fixed = frozen_heads(graph, data, settings)
    for task in trained:
        may_forget = task not in known or settings.forget or settings.fresh_classes
        if may_forget and task != base:
            continue
        if task not in fixed and (lost := _lost_classes(model, source, task, kept)):
            raise UserError(_lost_message(task, "", lost, task in source.tasks, task == base))
        for field, before in source.description.fields(task).items():
            now = model.description.fields(task).get(field)
            if before and now and _loses_columns(source.graph, graph, task, field, before.order_in(now)):
                problem = f"Task {task} would forget {field} of the weights that its dataset does not label."
                raise UserError(f"{problem} {_remedies(True, task == base)}")
            if lost := _classes_that_lose(field, model, source, task):
                raise UserError(_lost_message(task, field, lost, True, task == base))

    labelled, taught = labelled_tasks(data), {(task.name, field) for task in data.taught for field in task.fields}
    branches = [
        name
        for name, (task, field, layer) in graph.branches.items()
        if task in trained and task not in labelled[field] and (task, field) not in taught and layer in loaded
    ]
    _check_input(graph, source.graph, [*kept, *fixed, *([] if "none" in settings.freeze else branches)])
    frozen = (graph.needed_by(kept) | graph.run_for([*branches, *fixed])) & graph.needed_by(trained)
    if fixed and not (graph.needed_by(trained) - frozen) & model.layers_with_weights():
        raise UserError("--freeze detector leaves nothing to train. Ask for a branch, as with --object-attributes.")
    if fixed:
        log.info("Keeping the boxes of %s: layers %s are frozen.", ", ".join([*kept, *fixed]), format_ranges(frozen))
        return set(frozen)
    names = ", ".join([*kept, *branches])
    if frozen and "none" in settings.freeze:
        log.warning("%s: no labels in this run, so the outputs will drift under --freeze none.", names)
        return set()
    if frozen:
        log.info("Keeping %s: layers %s are frozen. --freeze none lets them learn.", names, format_ranges(frozen))
    return set(frozen)


def frozen_heads(graph: Graph, data: Data, settings: Settings) -> list[str]:
    """Return the tasks whose heads `--freeze detector` fixes, though they have a dataset."""
    if "detector" not in settings.freeze:
        return []
    if not (tasks := [task.name for task in data.tasks if task.is_detection]):
        raise UserError("--freeze detector is for datasets with boxes, and this run has none. See --freeze trunk.")
    return tasks


def require_trained_heads(model: Darknet, source: Darknet, transfer: Transfer, tasks: Collection[str]) -> None:
    """Refuse to freeze a head that has a class, a layer or a field which the weights have not learnt."""
    learnt = {field for task in source.tasks for field in source.graph.kind(task).fields}
    for task in tasks:
        known, total = transfer.known_classes.get(task, 0), model.graph.classes(task)
        if known < total or transfer.new & model.graph.run_for([task]) or set(model.graph.kind(task).fields) - learnt:
            raise UserError(
                f"--freeze detector would leave the head of {task} untrained: the weights have learnt {known} of its "
                f"{total} classes{'' if known < total else ', but not all that it predicts'}. See --freeze trunk."
            )


def _absent_outputs(graph: Graph, source: Graph) -> list[str]:
    """Return the named heads and instance branches of `source` that `graph` lacks."""
    heads = [task for task in source.tasks if task not in (*graph.tasks, DEFAULT_TASK)]
    branches = [name for name, branch in source.branches.items() if branch.task in graph.tasks]
    return [*heads, *(name for name in branches if name not in graph.branches)]


def _check_input(graph: Graph, source: Graph, kept: Sequence[str]) -> None:
    """Refuse to change the pixels of kept heads and branches. Their size changes only where the user states one."""
    if kept and any(getattr(graph, name) != getattr(source, name) for name in ("pixels", "letterbox", "margin")):
        keys = ", ".join(map("=".join, source.net.options.items()))
        raise UserError(
            f"This run would change the input of {', '.join(kept)}, which it keeps as it is. "
            f"Leave out --stretch, and give [net] the keys of the weights' cfg: {keys}."
        )
    for name in kept:
        task = graph.branches[name].task if name in graph.branches else name
        now, before = (Preprocessing.of(each).for_task(task) for each in (graph, source))
        if (now.size, now.tilings) != (before.size, before.tilings):
            size = " x ".join(map(str, before.size))
            tiles = f", in tiles of {before.tilings[task].tile} pixels" if before.tilings else ", without tiles"
            log.warning("%s: its input changes too. Its old results need %s%s.", name, size, tiles)


# ---- Classes ----


def mark_unlabelled(
    graph: Graph,
    data: Data,
    cross_task: bool,
    teachers: Sequence[Teacher],
    class_names: Mapping[str, Sequence[str]],
    frozen: Collection[str],
) -> Graph:
    """List in each trained head's sections the classes that no training image labels and no teacher knows.

    The key is `unlabelled`. A trained instance branch lists its columns there, such as points that no object has.
    The `frozen` heads stay as they are.
    """
    key, labelled = class_keys(*class_names.values()), {}
    for task in data.tasks:
        missing = unlabelled_classes(data, task)
        labelled[task.name] = {key(name) for number, name in enumerate(task.names) if number not in missing}
    with_boxes = set().union(*(labelled[task.name] for task in data.tasks if task.is_detection))
    learnt = {task.name: with_boxes if cross_task and task.is_detection else labelled[task.name] for task in data.tasks}
    taught_fields = set()
    for teacher in teachers:
        darknet = teacher.model.darknet
        known = _learnt_classes(darknet, [teacher.head]) if darknet else teacher.names
        learnt[teacher.task] = learnt.get(teacher.task, set()) | set(map(key, known))
        taught_fields |= {(teacher.task, field) for field in teacher.model.description.fields(teacher.head)}
    edits: dict[int, dict[str, str | None]] = {}
    for head, keys in learnt.items():
        unlabelled = ",".join(str(number) for number, name in enumerate(class_names[head]) if key(name) not in keys)
        edits |= {layer: {"unlabelled": unlabelled or None} for layer in graph.outputs[head] if head not in frozen}
    for index, task in enumerate(data.tasks):
        for field, layer in graph.branches_of(task.name).items():
            if (task.name, field) in taught_fields or FIELDS[field].self_describing:
                continue
            if task.fields.get(field) and (columns := _labelled_columns(data, index, field)):
                unlabelled = ",".join(str(column) for column in range(len(task.fields[field])) if column not in columns)
                edits[layer] = {"unlabelled": unlabelled or None}
    return graph.edited(edits)


def _labelled_columns(data: Data, task: int, field: str) -> set[int]:
    """Return the columns of a field that any of the task's training objects has."""
    columns = set(range(len(data.tasks[task].fields[field])))
    unseen = set(columns)
    for sample in data.train:
        if unseen and field in (sample.fields or ()):
            values = sample.objects_of(task).fields()[field]
            unseen = {column for column in unseen if not FIELDS[field].present(values[:, column : column + 1]).any()}
    return columns - unseen


def _unlabelled(section: Section) -> set[int]:
    return set(map(int, section.numbers("unlabelled"))) if "unlabelled" in section.options else set()


def _loses_columns(source: Graph, graph: Graph, task: str, field: str, order: Sequence[int] | None) -> bool:
    """Whether a branch would lose a column that it has learnt. `order` has each old column's new index, if all do."""
    before, now = (_unlabelled(each.nodes[each.branches_of(task)[field]].section) for each in (source, graph))
    return order is None or any(new in now for old, new in enumerate(order) if old not in before)


def _learnt_classes(model: Darknet, tasks: Collection[str]) -> list[str]:
    """Return the names of these tasks' classes, without those that `mark_unlabelled` listed."""
    names = []
    for task in tasks:
        unlabelled = _unlabelled(model.graph.output(task))
        names += [name for number, name in enumerate(model.class_names[task]) if number not in unlabelled]
    return names


def _lost_classes(model: Darknet, source: Darknet, task: str, kept: Collection[str]) -> list[str]:
    """Return the classes that `source` has learnt, and that training this task's head would erase.

    A head that goes on training is given all its classes to keep. A new head is given those that its dataset names
    and no kept head has.
    """
    key = class_keys(*source.class_names.values(), *model.class_names.values())
    if task in source.tasks:
        given = _learnt_classes(source, [task])
    else:
        known = set(map(key, _learnt_classes(source, source.tasks))) - set(map(key, _learnt_classes(model, kept)))
        given = [
            name for number, name in enumerate(model.class_names[task]) if key(name) in known and name != str(number)
        ]
    taught = set(map(key, _learnt_classes(model, [task])))
    return [name for name in given if key(name) not in taught]


def _classes_that_lose(field: str, model: Darknet, source: Darknet, task: str) -> list[str]:
    """Return the task's classes that get this field from `source`, and would not from the branch that goes on."""
    if field not in model.graph.branches_of(task):
        return []
    key = class_keys(source.class_names[task], model.class_names[task])
    before, now = (network.description.branch_classes(task, field) for network in (source, model))
    lost = set(map(key, _learnt_classes(source, [task]))) - set(map(key, now))
    return [name for name in before if key(name) in lost]


def _lost_message(task: str, field: str, lost: Sequence[str], is_old_head: bool, is_base: bool) -> str:
    names = ", ".join([*lost[:MAX_NAMED_CLASSES], *(["..."] if len(lost) > MAX_NAMED_CLASSES else [])])
    what = f"the {field} of {len(lost)}" if field else len(lost)
    problem = f"Task {task} would forget {what} of the weights' classes, which no training image labels: {names}."
    return f"{problem} {_remedies(is_old_head, is_base)}"


def _remedies(is_old_head: bool, is_base: bool) -> str:
    keeping = "give the dataset a new name with --data NEW_NAME=DATASET" if is_old_head else "add --keep-base NAME"
    growing = " To keep them in this head, add --add-classes and --unlabelled images of them." if is_old_head else ""
    return f"To keep them in a frozen head, {keeping}.{growing}" + ("" if is_base else " To let them go, add --forget.")


# ---- New heads beside kept ones ----


def early_fork(graph: Graph) -> int | None:
    """Return the trunk's last layer at up to FORK_STRIDE, or its [backbone]. None if the trunk ends no later."""
    if graph.stages:
        return 0
    coarse = (index for index in sorted(graph.trunk) if graph.nodes[index].layout.shape.stride > FORK_STRIDE)
    return next((index - 1 for index in coarse if index), None)


def late_fork(graph: Graph) -> int | None:
    """Return the end of the backbone, where a new head leaves one that is taught. None if the cfg does not mark it."""
    if graph.stages:
        return 0
    names = {graph.nodes[index].section.options.get("name"): index for index in graph.trunk}
    return names.get(f"stride{graph.stride}")


def log_cost(model: Darknet, new_tasks: Collection[str]) -> None:
    """Print where each new head branches, and what it adds to the FLOPs of the model without the new heads."""
    graph, flops = model.graph, {part.task: part.flops for part in describe_parts(model.eval())}
    before = max(sum(count for task, count in flops.items() if task not in new_tasks), 1)
    for task in filter(new_tasks.__contains__, graph.tasks):
        fork = graph.reference(max(graph.paths[task] & graph.trunk, default=0))
        share = 100 * flops[task] / before
        log.info("%s branches at layer %s, and adds %.0f%% to the FLOPs. See --branch-at.", task, fork, share)
