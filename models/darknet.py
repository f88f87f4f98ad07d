"""The multi-head network that a cfg describes."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from models.cfg import read_cfg
from models.description import Description, Preprocessing
from models.errors import UserError
from models.graph import IMAGE, Graph
from models.layers import MODULES, Backbone, Convolution
from models.yolo_layer import YOLOLayer

OBJECT_PRIOR = 0.01


class Darknet(nn.Module):
    """One trunk and a head per task.

    Args:
        cfg: a cfg file, or its graph.
        class_names: each task's classes. They resolve `classes=auto`; a task without them gets "0", "1", ...
        pretrained: whether a [backbone] fetches its weights.
    """

    def __init__(
        self,
        cfg: str | Path | Graph,
        class_names: Mapping[str, Sequence[str]] | None = None,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        class_names = class_names or {}
        self.graph = graph = _resolve_classes(cfg if isinstance(cfg, Graph) else Graph(read_cfg(cfg)), class_names)
        self.class_names = {
            task: list(class_names.get(task) or map(str, range(graph.classes(task)))) for task in graph.tasks
        }
        self.layers = nn.ModuleList(MODULES[node.kind](**node.layout.arguments) for node in graph.nodes)
        for index, yolo in graph.output_convolutions().items():
            _prepare_output(cast(Convolution, self.layers[index]), cast(YOLOLayer, self.layers[yolo.index]))
        if pretrained:
            self.load_pretrained_backbone()

        # DistributedDataParallel broadcasts even non-persistent buffers, which would overwrite a rank's own grids.
        self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.named_buffers() if name.endswith(".grid")]
        self._schedules: dict[tuple[str, ...], list[tuple[int, list[int]]]] = {}

    @property
    def tasks(self) -> list[str]:
        return self.graph.tasks

    @property
    def description(self) -> Description:
        classifiers = [task for task in self.tasks if not self.graph.is_detection(task)]
        return Description(Preprocessing.of(self.graph), self.class_names, classifiers, self.graph.voting)

    def forward(self, images: Tensor, tasks: Iterable[str] | None = None) -> dict[str, list[Tensor]]:
        """Run the layers that `tasks` need on (batch, channels, height, width) RGB images in [0, 1].

        A detection task gives one (batch, anchors, rows, columns, 5 + classes) tensor per [yolo] section, as
        `YOLOLayer` describes. A classification task gives one (batch, classes) tensor of logits.
        """
        chosen = self.graph.check_tasks(tasks)
        size = (images.shape[3], images.shape[2])
        if not torch.jit.is_tracing():
            self.check_size(size)
        maps = {IMAGE: images}
        for index, finished in self._schedule(tuple(chosen)):
            node, layer = self.graph.nodes[index], self.layers[index]
            inputs = [maps[source] for source in node.inputs]
            if node.kind == "yolo":
                maps[index] = layer(*inputs, size)
            elif node.kind == "backbone":
                stages = layer(*inputs)
                maps.update({IMAGE - 1 - slot: stage for slot, stage in enumerate(stages)})
                maps[index] = stages[-1]
            else:
                maps[index] = layer(*inputs)
            for source in finished:
                del maps[source]
        return {task: [maps[index] for index in self.graph.outputs[task]] for task in chosen}

    def check_size(self, size: tuple[int, int]) -> None:
        stride = self.graph.stride
        if size[0] % stride or size[1] % stride:
            raise UserError(f"An input of {size[0]} x {size[1]} does not fit: sides must be multiples of {stride}.")

    def yolo_layers(self, task: str) -> list[YOLOLayer]:
        return [layer for index in self.graph.outputs[task] if isinstance(layer := self.layers[index], YOLOLayer)]

    def prepare_grids(self, size: tuple[int, int]) -> None:
        """Build every grid for an input of (width, height) now, so that replicas made next carry them."""
        self.check_size(size)
        for index, (rows, columns) in self.graph.grid_sizes(size).items():
            cast(YOLOLayer, self.layers[index]).ensure_grid(rows, columns)

    def load_pretrained_backbone(self) -> None:
        if isinstance(self.layers[0], Backbone) and self.graph.nodes[0].section.flag("pretrained", True):
            self.layers[0].load_pretrained()

    def fused(self) -> "Darknet":
        """A copy for inference, with batch norm folded into the convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for layer in model.layers:
            if isinstance(layer, Convolution):
                layer.fuse()
        return model

    def _schedule(self, tasks: tuple[str, ...]) -> list[tuple[int, list[int]]]:
        """The layers to run, each with the maps that nothing reads after it."""
        if tasks not in self._schedules:
            order = sorted(self.graph.needed_by(tasks))
            last_reader = {source: index for index in order for source in self.graph.nodes[index].inputs}
            self._schedules[tasks] = [
                (index, [source for source in set(self.graph.nodes[index].inputs) if last_reader[source] == index])
                for index in order
            ]
        return self._schedules[tasks]


class DataParallel(nn.DataParallel):
    """`nn.DataParallel` that builds grids on the master first. What a replica builds is thrown away with it."""

    def forward(self, images: Tensor, tasks: Iterable[str] | None = None) -> dict[str, list[Tensor]]:
        model = unwrap(self)
        model.prepare_grids((images.shape[3], images.shape[2]))
        chosen = frozenset(model.graph.check_tasks(tasks))
        return super().forward(images, chosen) if len(images) else model(images, chosen)

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        # Only the images are split, so a batch smaller than the device count uses fewer devices.
        shards, _ = super().scatter(inputs[:1], None, device_ids)
        return tuple((*shard, inputs[1]) for shard in shards), tuple({} for _ in shards)


def unwrap(model: nn.Module) -> Darknet:
    """The `Darknet` inside any nesting of DataParallel, DistributedDataParallel and torch.compile."""
    while not isinstance(model, Darknet):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None:
            raise TypeError(f"{type(model).__name__} is not a Darknet and wraps none")
        model = inner
    return model


def _resolve_classes(graph: Graph, class_names: Mapping[str, Sequence[str]]) -> Graph:
    sections, changed = graph.sections, False
    for task, outputs in graph.outputs.items():
        for index in outputs:
            section, names = graph.nodes[index].section, class_names.get(task)
            if section.is_auto("classes"):
                if not names:
                    raise section.error(f"classes=auto needs a dataset or class names for task '{task}'.", "classes")
                sections[index + 1], changed = section.edited(classes=len(names)), True
                if section.kind == "yolo":
                    sections[index] = sections[index].edited(filters="auto")
            elif names and len(names) != graph.classes(task):
                raise section.error(
                    f"task '{task}' has {len(names)} class names: write classes={len(names)}, or classes=auto.",
                    "classes",
                )
    return Graph(sections) if changed else graph


@torch.no_grad()
def _prepare_output(convolution: Convolution, yolo: YOLOLayer) -> None:
    if yolo.new_coords:
        convolution.activation = nn.Identity()  # The layer applies this sigmoid, so that logits stay logits.
    if convolution.conv.bias is not None:
        # Start from "hardly anything is an object, and every class is equally likely".
        bias = convolution.conv.bias.view(-1, 5 + yolo.classes).zero_()
        bias[:, 4] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
        bias[:, 5:] = -math.log(yolo.classes)
        convolution.conv.weight.mul_(0.1)
