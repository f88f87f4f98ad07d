"""`LayerKind`, the interface of one kind of cfg section, and the registry of all kinds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from models.cfg.section import ALIASES, Section
from models.cfg.shapes import Layout, Shape
from models.errors import UserError
from models.registry import Registry

if TYPE_CHECKING:
    from torch import nn


class LayerKind:
    """One kind of cfg section: its keys, its output shape and its module, whose `state_dict` holds its weights.

    Attributes:
        keys: the cfg keys that it reads, separated by spaces.
        unused_keys: the cfg keys that it accepts and ignores.
        source_key: the key, if any, that lists further layers to read.
        module: what `Layout.arguments` are passed to; or its name in the layer.py beside the kind's file.
        takes_input_size: whether the module is called with the image's (width, height) after its maps.
        in_darknet: whether Darknet has this section.
    """

    keys: ClassVar[str] = ""
    unused_keys: ClassVar[str] = ""
    source_key: ClassVar[str] = ""
    module: ClassVar["Callable[..., nn.Module] | str"]
    takes_input_size: ClassVar[bool] = False
    in_darknet: ClassVar[bool] = False

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        """Return the output shape and the module's arguments. Raise `section.error(...)` if it cannot be built."""
        return Layout(inputs[0])

    def build(self, **arguments: Any) -> "nn.Module":
        owner = next(base for base in type(self).__mro__ if "module" in vars(base))
        module = vars(owner)["module"]
        if isinstance(module, str):
            module = getattr(import_module("..layer", owner.__module__), module)
        return module(**arguments)

    def accepted_keys(self) -> list[str]:
        return f"{self.keys} {self.unused_keys} {self.source_key}".split()

    def reads_previous(self, section: Section) -> bool:
        """Return whether the layer's first input is the layer before it."""
        return True

    def references(self, section: Section) -> list[str]:
        """Return the names or numbers of the layer's other inputs, as the cfg writes them."""
        return section.items(self.source_key) if self.source_key else []

    def signature(self, node: "Node") -> tuple[str, dict[str, Any]]:
        """Return the kind and arguments that another layer must have, for its weights to suit this one."""
        return node.kind, {**node.layout.arguments, "activation": None, "classes": None}

    def passes_on(self, node: "Node") -> bool:
        """Return whether the layer outputs its only input unchanged."""
        return False

    def stock_keys(self, graph: "GraphView", node: "Node") -> dict[str, object]:
        """Return the keys to set (None removes one) so that other readers of Darknet cfgs build the same layer."""
        return {}


@dataclass(frozen=True)
class Node:
    """One layer of a graph: its index, its cfg section, the indices of the layers that it reads, and its layout."""

    index: int
    section: Section
    inputs: tuple[int, ...]
    layout: Layout

    @property
    def kind(self) -> str:
        return self.section.kind

    @property
    def spec(self) -> LayerKind:
        return SECTIONS[self.section.kind]


class GraphView(Protocol):
    """What a kind of layer may read of the `Graph` that it is part of."""

    size: tuple[int, int]
    nodes: list[Node]

    @property
    def tasks(self) -> list[str]: ...

    def output_nodes(self, task: str) -> list[Node]: ...

    def shapes(self, size: tuple[int, int]) -> dict[int, Shape]: ...

    def ancestors(self, indices: Iterable[int]) -> frozenset[int]: ...

    def output_convolutions(self) -> dict[int, Node]: ...


Kind = TypeVar("Kind", bound=type[LayerKind])

SECTIONS: Registry[LayerKind] = Registry("section", __name__)


def built_in(name: str) -> Callable[[Kind], Kind]:
    """Decorate one of the project's own `LayerKind`s, whose name no plugin can take."""

    def provide(kind: Kind) -> Kind:
        SECTIONS.provide(name, kind())
        return kind

    return provide


def register_layer(name: str) -> Callable[[Kind], Kind]:
    """Decorate a `LayerKind` subclass, which a cfg then picks as `[name]`."""
    return register_section(name, LayerKind)


def register_section(name: str, base: type[LayerKind]) -> Callable[[Kind], Kind]:
    """Return a decorator that checks a user's subclass of `base`, and registers it as `[name]`."""

    def instance(kind: Any) -> LayerKind:
        if name.lower() in ("net", *ALIASES):
            raise UserError(f"The section '{name}' is built in. Register yours under another name.")
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise UserError(f"[{name}] needs a subclass of multiyolo.{base.__name__}, with its nn.Module as `module`.")
        if not hasattr(kind, "module") and kind.build is LayerKind.build:
            raise UserError(f"[{name}] needs a `module`.")
        return kind()

    return SECTIONS.decorator(name, instance)
