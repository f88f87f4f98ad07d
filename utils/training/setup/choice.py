"""What the user asks to train, and loading the cfg, weights and teachers that this names."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from models.cfg.preprocessing import PIXEL_KEYS
from models.cfg.section import read_cfg
from models.cfg.task_names import check_task_name
from models.darknet import Darknet
from models.errors import UserError
from models.graph.graph import Graph, joint_licence
from models.weights.darknet_weights import layers_left_out
from models.weights.loading import Pretrained, load_pretrained
from models.weights.model_files import ModelFiles, locate_model
from utils.datasets.dataset import Datasets
from utils.training.teaching.teacher import FrozenModel, Teacher

log = logging.getLogger("multiyolo")


@dataclass(frozen=True)
class ModelChoice:
    """The flags of train.py that say what model to train. `weights` may be a model in memory.

    Attributes:
        branch_at: each is `[TASK=]LAYER`.
        branches: by field, the tasks that are to learn it. Empty means all that have such labels.
        tile: for the heads that the run trains. 0 ends their tiling.
        teachers: each is a task's name, which may be empty, with a model; or else a `Teacher` that is already chosen.
        unlabelled: the arguments of `--unlabelled`.
    """

    cfg: str | None = None
    weights: str | Darknet | None = None
    weights_cfg: str | None = None
    names: str | None = None
    branch_at: Sequence[str] = ()
    keep_base: str | None = None
    branches: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tile: int | None = None
    teachers: Sequence[tuple[str, str | Darknet] | Teacher] = ()
    unlabelled: Sequence[str] = ()
    add_classes: bool = False

    def load_teachers(self) -> list[tuple[str, FrozenModel]]:
        """Load the models of `teachers`, each with its task's name."""
        return [
            (each.task, each.model) if isinstance(each, Teacher) else (each[0], FrozenModel.load(each[1]))
            for each in self.teachers
        ]


class Base(NamedTuple):
    """The graph and any weights that a `ModelChoice` names.

    `untrained` are the layers that the weights lack, and `asked` is the choice's `branches`. `files` are those of the
    weights, and `teachers` are the choice's, loaded.
    """

    graph: Graph
    source: Pretrained | None = None
    untrained: Collection[int] = ()
    asked: Mapping[str, Sequence[str]] = {}
    files: ModelFiles | None = None
    teachers: Sequence[tuple[str, FrozenModel]] = ()

    @property
    def trained_on(self) -> frozenset[bytes]:
        """The images that the weights or a teacher were trained on. What a teacher saw, it may pass on."""
        of_weights = self.source.model.trained_on if self.source else frozenset()
        return of_weights.union(*(model.description.trained_on for _, model in self.teachers))

    def read_data(self, arguments: Sequence[str], **options: Any) -> Datasets:
        class_names = self.source.model.class_names if self.source else None
        predicted = [name for task in self.graph.tasks for name in self.graph.fields_of(task)]
        fields = {**self.asked, **dict.fromkeys(predicted, ())}
        options["trained_on"] = self.trained_on
        return Datasets(arguments, heads=self.graph.head_labels, class_names=class_names, fields=fields, **options)


def load_base(choice: ModelChoice) -> Base:
    if choice.keep_base is not None:
        check_task_name(choice.keep_base)
    source, untrained, files = None, set(), None
    if isinstance(choice.weights, Darknet):
        source = Pretrained(choice.weights, len(choice.weights.layers))
    elif choice.weights:
        files = locate_model(choice.weights, choice.weights_cfg, choice.names, fallback_cfg=choice.cfg)
        source = load_pretrained(files)
        untrained = layers_left_out(source.model) if files.cfg else set()
    elif choice.keep_base or choice.weights_cfg or choice.names or choice.add_classes:
        raise UserError("--keep-base, --add-classes, --weights-cfg and --names describe --weights, which is missing.")
    if choice.cfg:
        graph = Graph(read_cfg(choice.cfg))
        graph = _for_weights(graph, source.model.graph) if source else graph
    elif source:
        graph = source.model.graph
    else:
        raise UserError("Name a model: --cfg, --weights, or both.")
    return Base(graph, source, untrained, choice.branches, files, choice.load_teachers())


def _for_weights(graph: Graph, trained: Graph) -> Graph:
    """Return the user's graph under its weights' licence. If it does not say how to scale pixels, theirs does."""
    if graph.channels == trained.channels and not graph.net.options.keys() & PIXEL_KEYS:
        graph = graph.edited({}, **{key: trained.net.options.get(key) for key in PIXEL_KEYS})
    if graph.pixels != trained.pixels:
        keys = (f"{key}={value}" for key, value in trained.net.options.items() if key in PIXEL_KEYS)
        log.warning(
            "%s scales or orders its pixels otherwise than %s, whose [net] has %s. That costs accuracy.",
            *(graph.net.source, trained.net.source, ", ".join(keys) or f"none of {', '.join(PIXEL_KEYS)}"),
        )
    return graph.edited({}, license=joint_licence([graph, trained])) if trained.licences else graph
