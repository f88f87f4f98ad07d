"""`Darknet`: the network that a cfg describes, with one shared trunk and a head for each task.

`Graph` says what each cfg section reads and which tasks need it. `Darknet` builds one module for each section, in
`layers`. A forward pass runs, in cfg order, only the layers that the requested tasks need, so the trunk runs once.
It keeps each feature map until its last reader has run, and returns the heads' outputs by task, followed by those of
their instance branches (models/heads/branch.py). Training and inference get the same outputs: the loss, score
thresholds and NMS come afterwards, from each head's `HeadKind`.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.cfg.section import read_cfg
from models.errors import UserError
from models.graph.description import Description
from models.graph.graph import IMAGE, Graph, output_filters
from models.heads.detection.anchor.layer import YOLOLayer
from models.heads.detection.spec import DetectionHead
from models.heads.grid import GridLayer
from models.heads.kind import HeadKind
from models.layer_checks import check_output_shape, folded
from models.layers.backbone.layer import Backbone
from models.layers.kind import SECTIONS
from models.layers.layer import Convolution, PixelValues


class Darknet(nn.Module):
    """A network with one shared trunk and a head for each task.

    Args:
        cfg: a cfg file, or its graph.
        class_names: each task's classes. They resolve `classes=auto`; a task without them gets "0", "1", ...
        pretrained: whether a [backbone] fetches its weights.

    Attributes:
        trained_on: a hash of each image that multiyolo has trained these weights on. No score counts such an image.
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
        self.trained_on: frozenset[bytes] = frozenset()
        self.pixels = PixelValues(graph.pixels)
        self.layers = nn.ModuleList(node.spec.build(**node.layout.arguments) for node in graph.nodes)
        for node in graph.nodes:
            if isinstance(node.spec, DetectionHead):
                node.spec.initialise(self, node.index)
        for node, layer in zip(graph.nodes, self.layers, strict=True):
            if node.kind in SECTIONS.added and not isinstance(node.spec, HeadKind):
                check_output_shape(graph, node, layer)
        self._structures = list(map(_structure, self.layers))
        if pretrained:
            self.load_pretrained_backbone()

        # DistributedDataParallel broadcasts even non-persistent buffers, which would overwrite a rank's own grids.
        self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.named_buffers() if name.endswith(".grid")]
        self._schedules: dict[tuple[str, ...], list[tuple[int, bool, list[int]]]] = {}

    @property
    def tasks(self) -> list[str]:
        return self.graph.tasks

    @property
    def description(self) -> Description:
        return Description.of(self.graph, self.class_names, self.trained_on)

    def forward(
        self, images: Tensor, tasks: Iterable[str] | None = None, branches: Iterable[str] | None = None
    ) -> dict[str, list[Tensor]]:
        """Run the layers that `tasks` need on (batch, channels, height, width) RGB images in [0, 1].

        Returns a list of tensors by task, one for each of its output sections: as `YOLOLayer` or `AnchorFreeLayer`
        describes it, or (batch, classes) logits for [classify]. The outputs of these tasks' instance branches follow
        under `TASK/FIELD`. `tasks` and `branches` choose by name; None means all.
        """
        graph, chosen = self.graph, self.graph.check_tasks(tasks)
        wanted = set(graph.branches if branches is None else branches)
        branch_layers = {
            name: branch.layer for name, branch in graph.branches.items() if branch.task in chosen and name in wanted
        }
        size = (images.shape[3], images.shape[2])
        if not torch.jit.is_tracing():
            self.check_size(size)
        maps: dict[int, Any] = {IMAGE: self.pixels(images)}
        for index, takes_size, finished_maps in self._schedule((*chosen, *branch_layers)):
            node, layer = self.graph.nodes[index], self.layers[index]
            inputs = [maps[source] for source in node.inputs]
            if takes_size:
                maps[index] = layer(*inputs, size)
            elif node.kind == "backbone":
                stages = layer(*inputs)
                maps.update({IMAGE - 1 - slot: stage for slot, stage in enumerate(stages)})
                maps[index] = stages[-1]
            else:
                maps[index] = layer(*inputs)
            for source in finished_maps:
                del maps[source]
        outputs = {task: [maps[index] for index in graph.outputs[task]] for task in chosen}
        return outputs | {name: maps[index] for name, index in branch_layers.items()}

    def check_size(self, size: tuple[int, int]) -> None:
        stride = self.graph.stride
        if size[0] % stride or size[1] % stride:
            raise UserError(f"An input of {size[0]} x {size[1]} does not fit: sides must be multiples of {stride}.")

    def yolo_layers(self, task: str) -> list[YOLOLayer]:
        return [layer for index in self.graph.outputs[task] if isinstance(layer := self.layers[index], YOLOLayer)]

    def prepare_grids(self, size: tuple[int, int]) -> None:
        """Build every grid for an input of (width, height), so that replicas made afterwards carry them."""
        self.check_size(size)
        shapes = self.graph.shapes(size)
        for node in (self.graph.nodes[index] for task in self.tasks for index in self.graph.sections_of(task)):
            grids = (module for module in self.layers[node.index].modules() if isinstance(module, GridLayer))
            for grid, source in zip(grids, node.inputs, strict=False):
                grid.ensure_grid(shapes[source].height, shapes[source].width)

    def load_pretrained_backbone(self) -> None:
        if isinstance(self.layers[0], Backbone) and self.graph.nodes[0].section.flag("pretrained", True):
            self.layers[0].load_pretrained()

    def fused(self) -> "Darknet":
        """Return a copy for inference, with batch norm folded into the convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for node, layer in zip(self.graph.nodes, list(model.layers), strict=False):
            if isinstance(layer, Convolution):
                layer.fuse()
            elif any(isinstance(module, nn.BatchNorm2d | Convolution) for module in layer.modules()):
                model.layers[node.index] = folded(self.graph, node, layer)
        return model

    def layers_with_weights(self) -> set[int]:
        """Return the indices of the layers with parameters or statistics. A head's buffers (anchors) do not count."""
        outputs = self.graph.output_layers()
        return {
            index
            for index, layer in enumerate(self.layers)
            if list(layer.parameters()) or (index not in outputs and layer.state_dict())
        }

    def _schedule(self, names: tuple[str, ...]) -> list[tuple[int, bool, list[int]]]:
        """Return (layer index, whether it takes the input size, maps to free after it) for tasks and branches."""
        if names not in self._schedules:
            nodes = [self.graph.nodes[index] for index in sorted(self.graph.run_for(names))]
            last_reader = {source: node for node in nodes for source in node.inputs}
            self._schedules[names] = [
                (node.index, node.spec.takes_input_size, [i for i in set(node.inputs) if last_reader[i] is node])
                for node in nodes
            ]
        return self._schedules[names]


class DataParallel(nn.DataParallel):
    """`nn.DataParallel` that computes what one device would.

    Grids are built on the master first, since what a replica builds is thrown away with it. Parameters that no replica
    used get no gradient, and replicas keep the caller's type of mixed precision.
    """

    def forward(
        self, images: Tensor, tasks: Iterable[str] | None = None, branches: Iterable[str] | None = None
    ) -> dict[str, list[Tensor]]:
        model = unwrap(self)
        model.prepare_grids((images.shape[3], images.shape[2]))
        chosen = frozenset(model.graph.check_tasks(tasks)), None if branches is None else frozenset(branches)
        return super().forward(images, *chosen) if len(images) else model(images, *chosen)

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        # Only the images are split, so a batch smaller than the device count uses fewer devices.
        shards, _ = super().scatter(inputs[:1], None, device_ids)
        return tuple((*shard, *inputs[1:]) for shard in shards), tuple({} for _ in shards)

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        replicas = super().replicate(module, device_ids)
        parts = replicas[-1].modules()
        copies = (tensor for part in parts for tensor in getattr(part, "_former_parameters", {}).values())
        if broadcast := next((tensor.grad_fn for tensor in copies if tensor.grad_fn), None):
            broadcast.register_hook(_without_unused)
        return replicas

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        # torch tells its threads whether autocast is on, but not its type.
        device = self.src_device_obj.type
        precision = partial(torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return super().parallel_apply([precision()(replica.__call__) for replica in replicas], inputs, kwargs)


def _without_unused(sums: Sequence[Tensor | None], by_replica: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Drop the zero gradients that `Broadcast` gives unused parameters, or momentum and decay would move them."""
    return tuple(
        total if any(gradient is not None for gradient in by_replica[index :: len(sums)]) else None
        for index, total in enumerate(sums)
    )


def unwrap(model: nn.Module) -> Darknet:
    """Return the `Darknet` inside any nesting of DataParallel, DistributedDataParallel and torch.compile."""
    while not isinstance(model, Darknet):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None:
            raise TypeError(f"{type(model).__name__} is not a Darknet and wraps none")
        model = inner
    return model


def copy_to_cpu(model: Any, cfg: object = None, names: object = None) -> Darknet:
    """Return a float32 CPU copy, in evaluation mode, of a model that a program passes in place of a file."""
    if cfg or names:
        raise UserError("A model in memory has its own cfg and class names. Give those only with Darknet .weights.")
    try:
        darknet = unwrap(model)
    except TypeError as error:
        raise UserError(f"A model is a path or a multiyolo.Darknet: {error}.") from None
    try:
        return copy.deepcopy(darknet).cpu().float().eval()
    except RuntimeError as error:
        raise UserError(
            "The model cannot be copied. If it is pruned, call torch.nn.utils.prune.remove first."
        ) from error


def require_as_in_cfg(model: Darknet) -> None:
    """Refuse a model whose modules were swapped by hand, for a job that builds it again from its cfg."""
    for node, layer, built in zip(model.graph.nodes, model.layers, model._structures, strict=False):
        if _structure(layer) != built:
            raise UserError(
                f"Layer {node.index} is not what its [{node.kind}] section builds: it was replaced, pruned or fused. "
                "Register your layer and name it in the cfg, so that a checkpoint can build it again."
            )


def _structure(layer: nn.Module) -> tuple[dict[str, torch.Size], list[str]]:
    """Return a layer's tensor shapes and module types, counting SyncBatchNorm as BatchNorm2d."""
    types = [type(module).__name__.removeprefix("Sync").removesuffix("2d") for module in layer.modules()]
    return {name: tensor.shape for name, tensor in layer.state_dict().items()}, sorted(types)


def _resolve_classes(graph: Graph, class_names: Mapping[str, Sequence[str]]) -> Graph:
    sections, changed = graph.sections, False
    for task, outputs in graph.outputs.items():
        for index in outputs:
            section, names = graph.nodes[index].section, class_names.get(task)
            if section.is_auto("classes"):
                if not names:
                    raise section.error(f"classes=auto needs a dataset or class names for task '{task}'.", "classes")
                sections[index + 1], changed = section.edited(classes=len(names)), True
                if output_filters(section) is not None:
                    sections[index] = sections[index].edited(filters="auto")
            elif names and len(names) != graph.classes(task):
                raise section.error(
                    f"task '{task}' has {len(names)} class names: write classes={len(names)}, or classes=auto.",
                    "classes",
                )
    return Graph(sections) if changed else graph
