"""Building a cfg out of the layers of others, with every reference kept right."""

from collections.abc import Iterable, Mapping, Sequence

from models.cfg.section import Section
from models.darknet import Darknet, require_as_in_cfg
from models.graph.graph import IMAGE, Graph
from models.layers.kind import SECTIONS, Node

# A reference counts back up to this many layers. Further ones are easier to find by name or number.
NEAR = 10


class CfgBuilder:
    """Builds a cfg layer by layer, from new sections or the layers of other graphs.

    A *placement* maps a source graph's layer indices to indices here. Copies that start from the same placement share
    those layers.
    """

    def __init__(self, net: Section) -> None:
        self.net = net.edited(branch_at=None)
        self.layers: list[Section] = []

    def append(self, section: Section, after: int | None = None) -> int:
        """Add a layer that reads layer `after`, by way of a [route] if that is not the last. Returns its index."""
        if after is not None and after != len(self.layers) - 1:
            self.layers.append(Section("route", {"layers": self._reference(after)}, section.source, section.line))
        if "name" in section.options and any(section.options["name"] == old.options.get("name") for old in self.layers):
            section = section.edited(name=f"{section.options['name']}_{len(self.layers)}")
        self.layers.append(section)
        return len(self.layers) - 1

    def append_reading(self, section: Section, inputs: Sequence[int]) -> int:
        """Add a layer with these inputs, in whatever way its kind names them. Returns its index."""
        kind = SECTIONS[section.kind]
        first = int(kind.reads_previous(section))
        index = self.append(section, inputs[0] if first else None)
        if listed := [str(source - index if index - source <= NEAR else source) for source in inputs[first:]]:
            self.layers[index] = self.layers[index].edited(**{kind.source_key: ",".join(listed)})
        return index

    def append_head(self, section: Section, graph: Graph, inputs: Sequence[int], placement: Mapping[int, int]) -> int:
        """Add a new head that reads these layers of a graph, with those that are not placed yet. Returns its index."""
        placed = self.copy(graph, graph.ancestors(inputs), placement)
        if len(inputs) == 1 and inputs[0] >= IMAGE:
            return self.append(section, placed.get(inputs[0]))
        references = (self._reference(placed[index]) if index >= 0 else graph.reference(index) for index in inputs)
        return self.append(section.edited(layers=",".join(references)))

    def copy(
        self,
        graph: Graph,
        indices: Iterable[int],
        placement: Mapping[int, int] | None = None,
        edits: Mapping[int, Mapping[str, object]] | None = None,
    ) -> dict[int, int]:
        """Add those of a graph's layers that are not placed yet, with `edits` to their keys. Returns the placement."""
        placed = dict(placement or {})
        for index in sorted(set(indices) - set(placed)):
            node = graph.nodes[index]
            inputs = [placed.get(source, source) for source in node.inputs]
            section = node.section.edited(**(edits or {}).get(index, {}))
            placed[index] = self.append(section, inputs[0] if node.spec.reads_previous(section) else None)
            if node.spec.references(section):
                self.layers[-1] = self._rewired(node, inputs)
        return placed

    def graph(self) -> Graph:
        return Graph([self.net, *self.layers])

    def model(self, class_names: dict[str, list[str]], parts: Iterable[tuple[Darknet, Mapping[int, int]]]) -> Darknet:
        """The model of this cfg, with the weights of each part's placed layers."""
        built = Darknet(self.graph(), class_names, pretrained=False)
        for model, placed in parts:
            require_as_in_cfg(model)
            built.trained_on |= model.trained_on
            for index, position in placed.items():
                built.layers[position].load_state_dict(model.layers[index].state_dict())
        return built.eval()

    def _rewired(self, node: Node, inputs: list[int]) -> Section:
        """The last layer's section, which is a copy of `node`, with its references pointing at `inputs`."""
        written = node.spec.references(node.section)
        references = []
        for old, source in zip(written, inputs[-len(written) :], strict=True):
            distance = len(self.layers) - 1 - source
            is_near = old.startswith("-") and distance <= NEAR
            if source < IMAGE:  # A stage of a [backbone] keeps its name.
                references.append(old)
            else:
                references.append(str(-distance) if is_near else self._reference(source))
        return self.layers[-1].edited(**{node.spec.source_key: ",".join(references)})

    def _reference(self, index: int) -> str:
        """How a section refers to this layer: by its name, or else by its index."""
        return self.layers[index].options.get("name", str(index))
