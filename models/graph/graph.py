"""A cfg as a checked graph: what each layer reads, its shape, and which tasks it serves."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from models.cfg.preprocessing import Margin, Pixels
from models.cfg.section import Section, format_cfg
from models.cfg.shapes import Layout, Shape
from models.cfg.task_names import DEFAULT_TASK, choose_tasks
from models.errors import UserError, did_you_mean
from models.graph.branches import find_branches, resolve_branch
from models.graph.keys import check_keys
from models.graph.tiling import Tiling, read_tilings, write_tilings
from models.heads.branch import BranchKind, branch_kind
from models.heads.detection.spec import DetectionHead
from models.heads.kind import HeadKind, head_kind
from models.heads.targets import Labels
from models.layers.activations import ACTIVATIONS
from models.layers.backbone.spec import Stage, describe_backbone
from models.layers.kind import SECTIONS, Node

MAX_PARAMETERS = 1_000_000_000
MAX_SIDE = 16_384
MAX_MAP_VALUES = 2**31

# Layers count from 0. The input image and the stages of a [backbone] (IMAGE - 1, IMAGE - 2, ...) lie below.
IMAGE = -1


class Graph:
    """The layers of a cfg, with `filters=auto` resolved.

    Attributes:
        size: the input's (width, height) in pixels.
        margin, pixels: how an image is padded, and how its values are given to the first layer.
        stride: what the input's sides must be multiples of.
        tilings: by task, the `Tiling` of each head that sees tiles.
        outputs: for each task, the indices of its output layers, such as [yolo].
        branches: the instance branches, by `TASK/FIELD`.
        paths: for each task, every layer that it and its branches need.
        trunk: the shared layers. All others belong to one task's head.
    """

    def __init__(self, sections: Sequence[Section], *, branches_resolved: bool = False) -> None:
        """Check and lay out the sections. With `branches_resolved`, branches already have their heads' keys."""
        for section in sections:
            check_keys(section)
        self.net = sections[0].edited(tile=None)  # The heads take it over.
        self.size = (self.net.integer("width", 416, 1, MAX_SIDE), self.net.integer("height", 416, 1, MAX_SIDE))
        self.channels = self.net.integer("channels", 3)
        if self.channels not in (1, 3):
            raise self.net.error("channels must be 3 (colour) or 1 (grey).", "channels")
        self.letterbox = self.net.flag("letter_box")
        self.margin, self.pixels = Margin.of(self.net), Pixels.of(self.net, self.channels)
        self.tilings = read_tilings(sections[0], sections[1:], self.size)

        layers = _resolve_filters(write_tilings(sections[1:], self.tilings))
        layers = layers if branches_resolved else _resolve_branches(self.net, layers)
        has_backbone = bool(layers) and layers[0].kind == "backbone"
        self.stages: tuple[Stage, ...] = describe_backbone(layers[0]) if has_backbone else ()
        self._names = self._name_layers(layers)
        self._shapes: dict[tuple[int, int], dict[int, Shape]] = {}
        inputs = [self._find_inputs(layers, index) for index in range(len(layers))]
        layouts, self._shapes[self.size] = self._lay_out(layers, inputs, self.size)
        self.nodes = [Node(index, *parts) for index, parts in enumerate(zip(layers, inputs, layouts, strict=True))]
        self.stride = max([1, *(int(layout.shape.stride) for layout in layouts)])

        self.outputs = self._find_outputs()
        self.branches = find_branches(self, [node for node in self.nodes if _is_branch(node.section)])
        self.paths = {task: self.ancestors(self.sections_of(task)) for task in self.outputs}
        self.trunk = self._find_trunk()
        if self.size[0] % self.stride or self.size[1] % self.stride:
            raise self.net.error(f"width and height must be multiples of the largest stride, {self.stride}.", "width")
        for task, tiling in self.tilings.items():
            if any(side % self.stride or side > MAX_SIDE for side in tiling.size):
                raise self.output(task).error(
                    f"tile_input must be multiples of {self.stride} up to {MAX_SIDE}.", "tile_input"
                )

    @property
    def sections(self) -> list[Section]:
        return [self.net, *(node.section for node in self.nodes)]

    @property
    def licences(self) -> list[str]:
        """The licences of the weights that the model came from."""
        return [name.strip() for name in self.net.options.get("license", "").split(";") if name.strip()]

    @property
    def tasks(self) -> list[str]:
        return list(self.outputs)

    def output(self, task: str) -> Section:
        """Return the task's first output section."""
        return self.nodes[self.outputs[task][0]].section

    def output_nodes(self, task: str) -> list[Node]:
        return [self.nodes[index] for index in self.outputs[task]]

    def kind(self, task: str) -> HeadKind:
        return head_kind(self.output(task).kind)

    def options(self, task: str) -> dict[str, Any]:
        """Return what the task's decoding must know of its sections."""
        kind, nodes = self.kind(task), self.output_nodes(task)
        return kind.options([node.section for node in nodes]) | kind.layout_options([node.layout for node in nodes])

    def branches_of(self, task: str) -> dict[str, int]:
        """Return the layer index of each of the task's instance branches, by field."""
        return {branch.field: branch.layer for branch in self.branches.values() if branch.task == task}

    def fields_of(self, task: str) -> list[str]:
        """Return the fields that the task's head predicts itself, and then those of its instance branches."""
        return [*self.kind(task).fields, *self.branches_of(task)]

    def branch_options(self, name: str) -> dict[str, Any]:
        node = self.nodes[self.branches[name].layer]
        return branch_kind(node.kind).options(node.section, node.layout)

    def sections_of(self, task: str) -> list[int]:
        """Return the indices of the task's output layers and instance branches."""
        return [*self.outputs[task], *self.branches_of(task).values()]

    def is_detection(self, task: str) -> bool:
        return self.kind(task).labels == Labels.BOXES

    @property
    def head_labels(self) -> dict[str, tuple[str, int]]:
        """By task, the name of its head's label type and its number of classes."""
        return {task: (self.kind(task).labels, self.classes(task)) for task in self.tasks}

    @property
    def extensions(self) -> dict[str, list[str]]:
        """The users' sections and activations that this graph is built from."""
        kinds = {node.kind for node in self.nodes}
        activations = {node.section.options.get("activation", "").lower() for node in self.nodes}
        used = {SECTIONS.what: kinds & set(SECTIONS.added), ACTIVATIONS.what: activations & set(ACTIVATIONS.added)}
        return {what: sorted(names) for what, names in used.items() if names}

    def classes(self, task: str) -> int:
        return self.kind(task).classes(self.output(task))

    def head(self, task: str) -> frozenset[int]:
        """Return the layers that the task needs outside the trunk."""
        return self.paths[task] - self.trunk

    def needed_by(self, tasks: Iterable[str]) -> frozenset[int]:
        """Return every layer that these tasks, or any of their branches, need."""
        return frozenset().union(*(self.paths[task] for task in tasks))

    def run_for(self, names: Iterable[str]) -> frozenset[int]:
        """Return the layers that must run for exactly these outputs, each a task or a `TASK/FIELD`."""
        ends = ([self.branches[name].layer] if name in self.branches else self.outputs[name] for name in names)
        return self.ancestors(index for layers in ends for index in layers)

    def output_convolutions(self) -> dict[int, Node]:
        """Return each output layer that sets the filters of the convolution before it, by that convolution's index."""
        return {node.index - 1: node for node in self.nodes if output_filters(node.section) is not None}

    def output_layers(self) -> set[int]:
        """Return the indices of all tasks' output layers."""
        return {index for indices in self.outputs.values() for index in indices}

    def sized_by_classes(self) -> set[int]:
        """Return the layers whose size follows from a task's classes: the output layers and their convolutions."""
        return self.output_layers() | set(self.output_convolutions())

    def check_tasks(self, tasks: Iterable[str] | None) -> list[str]:
        """Return the named tasks in cfg order, or all for None. Refuse an unknown name."""
        return choose_tasks(tasks, self.tasks)

    def ancestors(self, indices: Iterable[int]) -> frozenset[int]:
        """Return these layers and all that they depend on."""
        visited, pending = set(), list(indices)
        while pending:
            index = pending.pop()
            if index < IMAGE:
                index = 0
            if index != IMAGE and index not in visited:
                visited.add(index)
                pending += self.nodes[index].inputs
        return frozenset(visited)

    def shareable(self, indices: Iterable[int]) -> frozenset[int]:
        """Return those of these layers that do not depend on a task's classes."""
        task_specific = self.sized_by_classes() | {branch.layer for branch in self.branches.values()}
        for node in self.nodes:
            if task_specific.intersection(node.inputs):
                task_specific.add(node.index)
        return frozenset(indices) - task_specific

    def edited(self, edits: Mapping[int, Mapping[str, object]], **net: object) -> "Graph":
        """Return a graph with keys changed in the layers of these indices, and in [net]."""
        layers = [node.section.edited(**edits.get(node.index, {})) for node in self.nodes]
        return Graph([self.net.edited(**net), *layers])

    def tiled(self, tilings: Mapping[str, Tiling]) -> "Graph":
        """Return a graph in which exactly these tasks see tiles."""
        return Graph([self.net, *write_tilings(self.sections[1:], tilings)])

    def find_layer(self, reference: str) -> int:
        """Return the index of a layer given by name or number. A stage's name means its [backbone]."""
        if reference in self._names:
            return max(self._names[reference], 0)
        if re.fullmatch(r"\d{1,6}", reference) and int(reference) < len(self.nodes):
            return int(reference)
        raise UserError(
            f"{self.net.source} has no layer '{reference}': give a name, or a number from 0 to {len(self.nodes) - 1}."
            + did_you_mean(reference, self._names)
        )

    def reference(self, index: int) -> str:
        """Return the name, or else the number, by which `layers=` refers to a layer or a backbone stage."""
        return next((name for name, named in self._names.items() if named == index), str(index))

    def shapes(self, size: tuple[int, int]) -> dict[int, Shape]:
        """Return each feature map's shape, by its layer's index, for an input of (width, height)."""
        if size not in self._shapes:
            _, self._shapes[size] = self._lay_out(self.sections[1:], [node.inputs for node in self.nodes], size)
        return self._shapes[size]

    def to_text(self) -> str:
        """Return the cfg's text, with each layer's number, owner and shape in a comment."""
        owners = {index: f"head {task}" for task in self.tasks for index in self.head(task)}
        owners |= dict.fromkeys(self.trunk, "trunk")
        comments = [f"{node.index}: {owners.get(node.index, 'unused')}, {node.layout.shape}" for node in self.nodes]
        return format_cfg(self.sections, ["", *comments])

    def _name_layers(self, layers: Sequence[Section]) -> dict[str, int]:
        names = {name: IMAGE - 1 - slot for slot, stage in enumerate(self.stages) for name in stage.names}
        for index, section in enumerate(layers):
            name = section.options.get("name")
            if name is None:
                continue
            if name in names:
                raise section.error(f"another layer is already named '{name}'.", "name")
            if re.fullmatch(r"[-+]?\d+", name) or "," in name:
                raise section.error("a name cannot be a number or hold a comma.", "name")
            names[name] = index
        return names

    def _find_inputs(self, layers: Sequence[Section], index: int) -> tuple[int, ...]:
        section = layers[index]
        if section.kind == "net" or (section.kind == "backbone" and index > 0):
            raise section.error("may only stand once, at the start of the cfg.")
        spec = SECTIONS[section.kind]
        key, inputs = spec.source_key, [index - 1] if spec.reads_previous(section) else []
        for reference in spec.references(section):
            if reference in self._names:
                source = self._names[reference]
            elif re.fullmatch(r"[-+]?\d{1,9}", reference):
                source = int(reference) + (index if int(reference) < 0 else 0)
            else:
                hint = did_you_mean(reference, self._names) or f" Names: {', '.join(self._names) or 'none'}."
                raise section.error(f"no layer is named '{reference}'.{hint}", key)
            if source >= index or (source < 0 and reference not in self._names):
                raise section.error(
                    f"{key}={reference} is not an earlier layer. This is layer {index}: "
                    f"use 0 to {index - 1}, or -1 to -{index}.",
                    key,
                )
            inputs.append(source)
        for source in inputs:
            if source >= 0 and (_is_output(layers[source]) or _is_branch(layers[source])):
                way = "Name earlier ones with layers=." if key == "layers" else "Route to an earlier layer."
                raise section.error(f"reads layer {source}, which is a [{layers[source].kind}] output. {way}", key)
        return tuple(inputs)

    def _lay_out(
        self, layers: Sequence[Section], inputs: Sequence[tuple[int, ...]], size: tuple[int, int]
    ) -> tuple[list[Layout], dict[int, Shape]]:
        width, height = size
        shapes = {IMAGE: Shape(self.channels, height, width)}
        for slot, stage in enumerate(self.stages):
            shapes[IMAGE - 1 - slot] = stage.shape(shapes[IMAGE])
        layouts, parameters = [], 0
        for index, section in enumerate(layers):
            layout = SECTIONS[section.kind].layout(section, [shapes[source] for source in inputs[index]])
            shape = shapes[index] = layout.shape
            if min(shape[:3]) < 1 or shape.channels * shape.height * shape.width > MAX_MAP_VALUES:
                raise section.error(f"gives a map of {shape} for a {width} x {height} input, which cannot be built.")
            parameters += layout.parameters
            if parameters > MAX_PARAMETERS:
                raise section.error(f"takes the model past the limit of {MAX_PARAMETERS:,} parameters.")
            layouts.append(layout)
        return layouts, shapes

    def _find_outputs(self) -> dict[str, list[int]]:
        outputs: dict[str, list[int]] = {}
        for node in self.nodes:
            if not isinstance(kind := node.spec, HeadKind):
                continue
            task = node.section.options.get("task", DEFAULT_TASK)
            outputs.setdefault(task, []).append(node.index)
            first = self.nodes[outputs[task][0]]
            if first is not node and (first.kind != node.kind or not kind.several_sections):
                raise node.section.error(f"task '{task}' already has an output at line {first.section.line}.", "task")
            if kind.classes(first.section) != kind.classes(node.section):
                raise node.section.error(
                    f"task '{task}' has classes={first.section.options.get('classes', kind.default_classes)} at line "
                    f"{first.section.line}. Use the same here, or give this head its own `task=`.",
                    "classes",
                )
        if not outputs:
            kinds = " or ".join(f"[{name}]" for name, spec in SECTIONS.items() if isinstance(spec, HeadKind))
            raise self.net.error(f"the cfg has no {kinds} section.")
        return outputs

    def _find_trunk(self) -> frozenset[int]:
        """Return the layers that several tasks need; for one task, those up to `branch_at` or that all scales need."""
        if len(self.paths) > 1:
            task_counts = Counter(index for path in self.paths.values() for index in path)
            return frozenset(index for index, count in task_counts.items() if count > 1)
        ((task, outputs),) = self.outputs.items()
        if "branch_at" in self.net.options:
            fork = self.find_layer(self.net.options["branch_at"])
            feeding = frozenset(index for index in self.paths[task] if index <= fork)
        else:
            feeding = frozenset.intersection(*(self.ancestors([index]) for index in outputs))
        return self.shareable(feeding)


def joint_licence(graphs: Iterable[Graph]) -> str | None:
    """Return the `license` key of a model with weights from all of these graphs."""
    return "; ".join(dict.fromkeys(name for graph in graphs for name in graph.licences)) or None


def _is_output(section: Section) -> bool:
    return isinstance(SECTIONS.get(section.kind), HeadKind)


def _is_branch(section: Section) -> bool:
    return isinstance(SECTIONS.get(section.kind), BranchKind)


def _resolve_branches(net: Section, layers: Sequence[Section]) -> list[Section]:
    """Fill in the keys that each branch takes from the graph above it."""
    resolved = list(layers)
    for index, section in enumerate(layers):
        if _is_branch(section):
            if not any(map(_is_output, layers[:index])):
                raise section.error("is a branch of a detection head, which must stand above it.")
            resolved[index] = resolve_branch(
                section, Graph([net.edited(branch_at=None), *resolved[:index]], branches_resolved=True)
            )
    return resolved


def output_filters(section: Section) -> int | None:
    """Return the filters that this section needs of the convolution before it, if it is such a head."""
    kind = SECTIONS.get(section.kind)
    return kind.output_filters(section) if isinstance(kind, DetectionHead) else None


def _resolve_filters(layers: Sequence[Section]) -> list[Section]:
    """Check, or fill in, the convolution before each output that needs one."""
    resolved = list(layers)
    for index, output in enumerate(layers):
        if (needed := output_filters(output)) is None:
            continue
        convolution, kind = layers[max(index - 1, 0)], cast(DetectionHead, SECTIONS[output.kind])
        if convolution.kind != "convolutional":
            raise output.error("must come straight after a [convolutional] section.")
        if convolution.is_auto("filters") or output.is_auto("classes"):
            resolved[index - 1] = convolution.edited(filters=needed)
        kind.check_convolution(output, resolved[index - 1])
    return resolved
