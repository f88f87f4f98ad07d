"""The activations that a cfg can name."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from models.cfg.section import Section
from models.errors import UserError
from models.registry import Registry, Thing

if TYPE_CHECKING:
    from torch import nn


def _from_torch(name: str, *arguments: Any, **options: Any) -> "Callable[[], nn.Module]":
    """A factory for the `torch.nn` module of this name. torch is imported only when it is called."""
    return lambda: getattr(import_module("torch.nn"), name)(*arguments, **options)


# `inplace` is safe, since an activation acts on a tensor that its layer has just made.
ACTIVATIONS: "Registry[Callable[[], nn.Module]]" = Registry(
    "activation",
    __name__,
    {
        "linear": _from_torch("Identity"),
        "leaky": _from_torch("LeakyReLU", 0.1, inplace=True),
        "logistic": _from_torch("Sigmoid"),
        "swish": _from_torch("SiLU"),
        "silu": _from_torch("SiLU"),
        "mish": _from_torch("Mish"),
        "relu": _from_torch("ReLU", inplace=True),
        "relu6": _from_torch("ReLU6"),
        "relie": _from_torch("LeakyReLU", 0.01, inplace=True),
        "revleaky": _from_torch("LeakyReLU", 0.1, inplace=True),
        "tanh": _from_torch("Tanh"),
        "hardtan": _from_torch("Hardtanh"),
        "elu": _from_torch("ELU"),
        "selu": _from_torch("SELU"),
        "gelu": _from_torch("GELU", approximate="tanh"),
    },
)


def register_activation(name: str) -> Callable[[Thing], Thing]:
    """Register an activation, which a cfg then picks as `activation=name`.

    It decorates an `nn.Module` class, or a function that makes a module, with no arguments.
    """

    def checked(make: Any) -> Any:
        try:
            make()
        except TypeError as error:
            raise UserError(f"The activation '{name}' must be an nn.Module class that takes no arguments.") from error
        return make

    return ACTIVATIONS.decorator(name, checked)


def activation_of(section: Section, default: str = "linear") -> str:
    """The name of a section's activation. One that is not registered is refused."""
    return section.choice("activation", default, ACTIVATIONS)


def build_activation(name: str) -> "nn.Module":
    return ACTIVATIONS.pick(name)()
