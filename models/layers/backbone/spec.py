"""The keys of [backbone], and the stages that it offers to the layers after it."""

from functools import cache
from typing import NamedTuple

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.errors import did_you_mean, require
from models.layers.kind import LayerKind, built_in


class Stage(NamedTuple):
    """A feature map of a timm network. `names` are timm's own name and `stride<N>`."""

    names: tuple[str, ...]
    channels: int
    stride: int

    def shape(self, image: Shape) -> Shape:
        """The stage's shape for an input of this shape. Sides are rounded up."""
        return Shape(self.channels, -(-image.height // self.stride), -(-image.width // self.stride), self.stride)


@built_in("backbone")
class BackboneKind(LayerKind):
    """A timm network. Its output is its last stage, and later layers may read any stage by name."""

    keys = "model pretrained"
    module = "Backbone"

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (image,) = inputs
        last = describe_backbone(section)[-1]
        return Layout(last.shape(image), {"model": section.options["model"], "in_channels": image.channels})


def describe_backbone(section: Section) -> tuple[Stage, ...]:
    """The stages of a [backbone] section's network, finest first. Nothing is downloaded."""
    timm = require("timm", "[backbone]")
    model = section.options.get("model", "")
    # A "hf-hub:" or "local-dir:" name would let a checkpoint reach outside its own file.
    if ":" in model or not timm.is_model(model):
        raise section.error(f"timm has no model '{model}'.{did_you_mean(model, timm.list_models())}", "model")
    try:
        return _stages(model)
    except RuntimeError as error:
        raise section.error(f"model={model} cannot be a backbone: {error}", "model") from error


@cache
def _stages(model: str) -> tuple[Stage, ...]:
    info = require("timm", "[backbone]").create_model(model, features_only=True, pretrained=False).feature_info
    strides = info.reduction()
    stages = []
    for index, (name, channels) in enumerate(zip(info.module_name(), info.channels(), strict=True)):
        last_at_stride = strides[index] not in strides[index + 1 :]
        names = (name, f"stride{strides[index]}") if last_at_stride else (name,)
        stages.append(Stage(names, channels, strides[index]))
    return tuple(stages)
