"""Awkward global batches, and what a learner makes of its share of each.

`work` runs them on a real rank and saves its results.
"""

from dataclasses import replace

import numpy as np
import torch

from models.plugins import load_plugins
from models.structures.polygons import boxes_around, rectangle_corners
from tests.helpers import ANCHOR_FREE, BRANCHES, EXAMPLES, KINDS, NAMES, TWO_HEADS, WITH_CLASSIFIER, build
from utils.datasets.loading.batches import Batch
from utils.training import Targets
from utils.training.callbacks import Callbacks
from utils.training.criterion import Criterion
from utils.training.diagnosis.recording import Diagnosis
from utils.training.distributed.sync_batch_norm import synchronise_batch_norm
from utils.training.freezing import prepare_for_training
from utils.training.matching import Routing
from utils.training.run.logger import RunLogger
from utils.training.settings import Settings
from utils.training.step import Learner
from utils.training.teaching.soft_targets import Teachers
from utils.training.teaching.teacher import FrozenModel, Teacher

# A word is an image: r and a have boxes of that task, R is labelled for `round` but empty, l has an attribute,
# t is taught by the teachers, and + makes the image wider.
SCENARIOS = {
    "mixed": "r a rl a ra l",
    "a task on one rank": "r r r r r a",
    "a task on none": "r r r r r r",
    "background on a rank": "R R R r a rl",
    "uneven shards": "r a r al r",
    "fewer images than ranks": "a",
    "sizes differ": "r a r a r+ al+",
}
TAUGHT = {
    "with labels": "rt t at ra rlt lt",
    "taught on one rank": "r a r al r t",
    "no labels, fewer images than ranks": "t",
}
# The teacher's cfg: on the student's grids, and with another input.
TEACHERS = {"same": BRANCHES, "other": BRANCHES.replace("width=64", "width=96\nletter_box=1")}
TEACHERS |= {"other kinds": KINDS.replace("width=64", "width=96\nletter_box=1")}
CASES = [(name, accumulate, cross) for name in SCENARIOS for accumulate in (1, 2) for cross in (True, False)]
BALANCED = ("uncertainty", "pcgrad")


def skip_plots(patch):
    """Leave out the plots at the end of a run, which take longer than a short run's steps."""
    patch.setattr(RunLogger, "finish", lambda *_: None)


def example(word, seed, text=TWO_HEADS):
    """An image, and the labels that the model of this cfg can learn from."""
    rng, labels = np.random.default_rng(seed), {}
    for letter, task in (("r", "round"), ("a", "angular")):
        count = rng.integers(1, 4) * (letter in word)
        corners, sides = rng.uniform(0, 36, (count, 2)), rng.uniform(8, 28, (count, 2))
        if letter in word.lower():
            boxes, classes = np.hstack([corners, corners + sides]), rng.integers(0, 2, count)
            labels[task] = {"boxes": torch.tensor(boxes), "labels": classes, "iscrowd": np.arange(count) == 2}
        if letter in word and text == KINDS:
            if task == "round":
                turned = rectangle_corners(np.column_stack([corners + sides / 2, sides, rng.uniform(-1, 1, count)]))
                labels[task] |= {"boxes": torch.tensor(boxes_around(turned)), "corners": turned}
            else:
                labels[task]["attributes"] = np.array([[0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]])[:count]
        if letter in word and text == BRANCHES:
            field_rng = np.random.default_rng(seed)
            if task == "round":
                labels[task]["masks"] = field_rng.random((count, 64, 96)) > np.arange(count)[:, None, None] * 0.6 + 0.5
            else:
                points = corners[:, None] + sides[:, None] * field_rng.random((count, 3, 2))
                labels[task]["keypoints"] = np.dstack([points, field_rng.integers(0, 3, (count, 3))])
    shape = 64, 96 if "+" in word else 64
    if "l" in word:
        labels["light"] = rng.integers(-1, 3, shape, np.int16) if text == KINDS else int(rng.integers(3))
    return rng.integers(0, 256, (*shape, 3), np.uint8), labels


def share(words, accumulate, ranks, text=TWO_HEADS):
    """This rank's batches. Images of another size need a batch of their own, which on some ranks is empty."""
    words = words.split()
    examples = [example(word, seed, text) for seed, word in enumerate(words)]
    indices = np.array_split(np.arange(len(examples)), ranks.count)[ranks.rank]
    widths = sorted({image.shape[1] for image, _ in examples}, reverse=ranks.rank % 2 == 1)
    batches = []
    for part in np.array_split(indices, accumulate):
        for width in widths:
            rows = [index for index in part if examples[index][0].shape[1] == width]
            chosen, taught = [examples[row] for row in rows], torch.tensor(["t" in words[row] for row in rows]).bool()
            images = torch.tensor(np.array([image for image, _ in chosen], np.uint8).reshape(-1, 64, width, 3))
            targets = Targets.from_dicts([labels for _, labels in chosen], list(NAMES))
            batches.append(Batch(images, replace(targets, taught=dict.fromkeys(NAMES, taught))))
    return batches


def make_learner(ranks, cross_task=True, freeze=("bn",), sync_bn=False, text=WITH_CLASSIFIER, **changes):
    model, settings = build(text).double().to(ranks.device), Settings(freeze=freeze, amp=False, **changes)
    if sync_bn:
        synchronise_batch_norm(model)
    prepare_for_training(model, model.tasks, settings)
    return Learner(model, Criterion(model, Routing(NAMES, cross_task=cross_task), settings, {"angular": 2.0}), ranks)


def confident(text=BRANCHES, names=NAMES, seed=1):
    """A random model whose scores spread over the whole range, so that it finds objects in noise."""
    model = build(text, names, seed)
    with torch.no_grad():
        for index in model.graph.sized_by_classes():
            for module in model.layers[index].modules():
                if isinstance(module, torch.nn.Conv2d) and module.bias is not None and module.out_channels < 32:
                    module.bias.fill_(-0.5)
    return model


def taught_learner(ranks, student, teacher, unlabelled=(1,), **changes):
    """Every task of the student is taught. The datasets label all classes but the `unlabelled`."""
    model, settings = student.double().to(ranks.device), Settings(freeze=("bn",), amp=False, **changes)
    prepare_for_training(model, model.tasks, settings)
    frozen = FrozenModel.load(teacher)
    teachers = [Teacher(task, frozen, task) for task in model.tasks]
    teachers = Teachers(teachers, model, dict.fromkeys(model.tasks, unlabelled), ranks)
    return Learner(model, Criterion(model, Routing(NAMES), settings, taught=model.tasks), ranks, teachers=teachers)


def taught_gradients(ranks, name, grids, accumulate):
    text = KINDS if "kinds" in grids else BRANCHES
    learner = taught_learner(ranks, build(text), confident(TEACHERS[grids]))
    return unclipped_gradients(learner, share(TAUGHT[name], accumulate, ranks, text))


def unclipped_gradients(learner, batches):
    """By parameter, as a callback sees them. Those of the model have their names, and the others numbers."""
    by_parameter, others = {}, [*learner.loss.parameters(), *learner.balancer.parameters()]

    def on_gradients(trainer):
        parameters = [*learner.model.named_parameters(), *enumerate(others)]
        by_parameter.update({key: value.grad.clone() for key, value in parameters if value.grad is not None})

    learner.callbacks = Callbacks([on_gradients], is_first_rank=learner.ranks.is_first)
    learner.step(batches, 0, 0)
    return {key: gradient.cpu() for key, gradient in by_parameter.items()}


def gradients(ranks, name, accumulate, cross_task, **options):
    learner = make_learner(ranks, cross_task, **options)
    return unclipped_gradients(learner, share(SCENARIOS[name], accumulate, ranks, options.get("text")))


def relative_gap(actual, expected):
    assert list(actual) == list(expected)
    values, reference = (torch.cat([tensor.flatten() for tensor in side.values()]) for side in (actual, expected))
    return float((values - reference).norm() / reference.norm())


def snapshot(learner):
    moments = {name: learner.optimizer.state.get(value, {}) for name, value in learner.model.named_parameters()}
    tensors = {f"{name}.{key}": value for name, state in moments.items() for key, value in state.items()}
    return {name: tensor.cpu().clone() for name, tensor in (learner.model.state_dict() | tensors).items()}


def states(ranks, **options):
    """With batch norm learning: the state after a step with both detection tasks, then after one without `angular`."""
    learner, snapshots = make_learner(ranks, cross_task=False, freeze=(), **options), []
    for step, words in enumerate(["r a r a r a", "r r r r r r"]):
        learner.step(share(words, 1, ranks), step, 1e-2)
        snapshots.append(snapshot(learner))
    return snapshots


def branch_states(ranks):
    """After a step with masks and keypoints, then after one in which both heads learn from boxes alone."""
    learner, snapshots = make_learner(ranks, freeze=(), text=BRANCHES), []
    for step, text in enumerate([BRANCHES, TWO_HEADS]):
        learner.step(share("r a r a r a", 1, ranks, text), step, 1e-2)
        snapshots.append(snapshot(learner))
    return snapshots


def grids_under_stock_ddp(ranks):
    """Each rank has its own input size, and one head has run on the first rank only, with buffer broadcasts on."""
    model = build().to(ranks.device)
    images = torch.zeros(1, 3, *((32, 64) if ranks.rank % 2 else (64, 32)), device=ranks.device)
    model(images, None if ranks.is_first else ["round"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        wrapped(images, ["round"])["round"][0].sum().backward()
    return model.yolo_layers("round")[0].grid.cpu()


def gradients_with_plugins(ranks, name, accumulate):
    """The examples' head in the classifier's place, and their loss term, whose parameters are included."""
    load_plugins([EXAMPLES / "regress_head.py", EXAMPLES / "centre_loss.py"])
    names, settings = NAMES | {"light": ["0"]}, Settings(freeze=("bn",), amp=False, loss_terms=("centre",))
    model = build(TWO_HEADS + "[regress]\ntask=light\nlayers=middle,top\n", names).double().to(ranks.device)
    prepare_for_training(model, model.tasks, settings)
    learner = Learner(model, Criterion(model, Routing(names), settings), ranks)
    batches = share(SCENARIOS[name], accumulate, ranks)
    for batch in batches:
        labels = batch.targets.image_labels
        labels.update({task: classes[:, None].clamp(min=0).double() for task, classes in labels.items()})
    return unclipped_gradients(learner, batches)


def balanced(ranks, name, accumulate, balancer, **options):
    """The gradients of a step under this balancer, and the inner products that a diagnosis records of it."""
    learner = make_learner(ranks, balancer=balancer, **options)
    learner.diagnosis = Diagnosis(learner.model.graph, learner.model.tasks, learner.task_gradients, 1)
    with torch.no_grad():
        for index, parameter in enumerate(learner.balancer.parameters()):
            parameter.fill_(index - 0.5)
    by_parameter = unclipped_gradients(learner, share(SCENARIOS[name], accumulate, ranks))
    return by_parameter | {"products": learner.diagnosis.state()["products"]}


def work(folder, ranks):
    results = {"gradients": {case: gradients(ranks, *case) for case in CASES}, "states": states(ranks)}
    results["anchor-free"] = {name: gradients(ranks, name, 2, True, text=ANCHOR_FREE) for name in SCENARIOS}
    results["anchor-free states"] = states(ranks, text=ANCHOR_FREE)
    results["branches"] = {name: gradients(ranks, name, 2, True, text=BRANCHES) for name in SCENARIOS}
    results["kinds"] = {name: gradients(ranks, name, 2, True, text=KINDS) for name in SCENARIOS}
    results["branch states"] = branch_states(ranks)
    results["taught"] = {
        (name, grids): taught_gradients(ranks, name, grids, 2) for name in TAUGHT for grids in TEACHERS
    }
    results["plugins"] = {name: gradients_with_plugins(ranks, name, 2) for name in SCENARIOS}
    results["balanced"] = {(name, kind): balanced(ranks, name, 2, kind) for name in SCENARIOS for kind in BALANCED}
    torch.save(results | {"grid": grids_under_stock_ddp(ranks)}, folder / f"{ranks.rank}.pt")
    return 0
