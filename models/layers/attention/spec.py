"""The keys and shape of [attention]."""

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, require_same_size
from models.layers.kind import LayerKind, built_in


@built_in("attention")
class AttentionKind(LayerKind):
    keys = "heads"
    source_key = "layers"
    module = "Attention"

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if len(inputs) != 3:
            raise section.error("layers= takes three layers: the queries, the keys and the values.", "layers")
        require_same_size(section, inputs, "layers")
        (queries, keys, values), heads = inputs, section.integer("heads", 1)
        if queries.channels != keys.channels:
            raise section.error(f"has queries of {queries}, but keys of {keys}.", "layers")
        if keys.channels % heads or values.channels % heads:
            raise section.error(f"heads={heads} must divide {keys.channels} and {values.channels} channels.", "heads")
        return Layout(values, {"heads": heads, "key_size": keys.channels // heads})

    def reads_previous(self, section: Section) -> bool:
        return False
