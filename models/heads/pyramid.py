"""Towers that upsample through a network's feature maps: which maps they read by default, and checking one."""

from collections.abc import Sequence

from models.cfg.section import Section
from models.cfg.shapes import Shape
from models.heads.towers import ADD, MapPlan, Tower, measure
from models.layers.kind import GraphView

# A default tower starts by reducing the channels of its first map.
FIRST_STEP = "48x1"


def head_inputs(graph: GraphView, task: str) -> list[int]:
    """Return the layers that a task's head reads. For [yolo], those are the ones before its output convolutions."""
    convolutions = graph.output_convolutions()
    inputs = [source for node in graph.output_nodes(task) for source in node.inputs]
    return [graph.nodes[source].inputs[0] if source in convolutions else source for source in inputs]


def pyramid(graph: GraphView, inputs: Sequence[int], coarsest: float, finest: float) -> list[int]:
    """Return the layers for a tower from one stride to another, coarsest first, beside a head with these `inputs`.

    At each stride they are the backbone's map, which has the detail, and the head's, which locates the objects.
    """
    shapes = graph.shapes(graph.size)
    backbone: dict[float, int] = {}
    for index in [*sorted(graph.ancestors(inputs)), *(stage for stage in shapes if stage < -1)]:
        if index < -1 or shapes[index].stride >= max(backbone, default=0):
            backbone[shapes[index].stride] = index
    stride = max((stride for stride in backbone if stride <= coarsest), default=min(backbone))
    layers: list[int] = []
    while not layers or stride >= finest:
        sources = [backbone[stride]] if stride in backbone else []
        sources += [source for source in inputs if shapes[source].stride == stride and source not in sources][:1]
        layers += sources
        stride /= 2
    return layers


def default_tower(strides: Sequence[float], by_stride: dict[int, str]) -> str:
    """Write the tower that adds up maps of these strides, coarsest first, and upsamples to the finest of `by_stride`.

    `by_stride` has its convolutions at each stride. Any other stride takes those of the nearest.
    """
    steps, stride = [FIRST_STEP], strides[0]
    while True:
        steps += ["+"] * strides[1:].count(stride) + [by_stride[min(by_stride, key=lambda key: abs(key - stride))]]
        if (stride := stride / 2) < min(*by_stride, *strides):
            return ",".join(steps)
        steps.append("up")


def plan_maps(section: Section, tower: Tower, source: int, inputs: Sequence[Shape]) -> MapPlan:
    """Check a `maps=` tower that starts from the first of these inputs and adds the others. `source` is its index."""
    (_, rows, columns, stride), added = inputs[0], iter(inputs[1:])
    for step in tower:
        if step.doubles:
            rows, columns, stride = 2 * rows, 2 * columns, stride / 2
        if step == ADD and (other := next(added))[1:3] != (rows, columns):
            raise section.error(f"a `+` adds a map of {other} to maps of {rows} x {columns}.", "maps")
    reads = tuple(shape.channels for shape in inputs)
    return MapPlan(source, tower, reads, measure(tower, reads[0])[0], float(stride))
