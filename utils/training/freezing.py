"""Freezing: which layers train, and which stay fixed."""

from collections.abc import Collection

from torch import nn

from models.darknet import Darknet
from models.errors import UserError
from utils.training.settings import Settings

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


def other_buffers(module: nn.Module) -> list[str]:
    """Return the names of a module's saved buffers, where users' layers keep statistics. A batch norm gives none."""
    names = () if isinstance(module, NORMS) else dict(module.named_buffers(recurse=False))
    return [name for name in names if name not in module._non_persistent_buffers_set]


def prepare_for_training(
    model: Darknet, trained_tasks: Collection[str], settings: Settings, frozen: Collection[int] = ()
) -> None:
    """Set each layer's mode and `requires_grad`. The `frozen` layers, and heads without a dataset, stay fixed."""
    graph = model.graph
    learning = graph.needed_by(trained_tasks).difference(frozen)
    if "trunk" in settings.freeze:
        if not any(list(model.layers[index].parameters()) for index in graph.trunk):
            raise UserError("--freeze trunk would freeze nothing: no layer with weights is shared. See --branch-at.")
        learning -= graph.trunk
    if "bn" in settings.freeze and not any(isinstance(module, NORMS) for module in model.modules()):
        raise UserError("--freeze bn would freeze nothing: the model has no batch norm.")

    model.train()
    for index, layer in enumerate(model.layers):
        layer.requires_grad_(index in learning)
        for module in layer.modules():
            if isinstance(module, NORMS):
                module.train(index in learning and "bn" not in settings.freeze)
            elif isinstance(module, nn.Dropout):
                module.train(index in learning and settings.dropout)
            elif other_buffers(module):
                module.training = index in learning
