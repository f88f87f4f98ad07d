"""Synchronised batch norm (`--sync-bn`), whose statistics cover all ranks' images."""

import sys

import torch
from torch import Tensor, nn

from models.errors import UserError
from models.layers.batch_norm import BatchNorm


def synchronise_batch_norm(model: nn.Module) -> None:
    """Replace a model's batch norms with SyncBatchNorm, in place.

    timm's converter is used if timm is loaded, since torch's would drop the activations inside timm's batch norms.
    Any other subclass with its own `forward` is refused.
    """
    convertible: list[type[nn.Module]] = [nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, BatchNorm]
    convert = nn.SyncBatchNorm.convert_sync_batchnorm
    if "timm" in sys.modules:
        from timm.layers import BatchNormAct2d, SyncBatchNormAct, convert_sync_batchnorm as convert

        convertible += [BatchNormAct2d, SyncBatchNormAct]
    for module in model.modules():
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and not any(type(module).forward is kind.forward for kind in convertible):
            raise UserError(f"--sync-bn would drop what {type(module).__name__} does beyond batch norm.")
    convert(model)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.register_forward_pre_hook(_widen_if_empty)


def _widen_if_empty(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Cast an empty input to float32: a rank without images sends zeros of its type, and the others send float32."""
    return None if inputs[0].numel() else inputs[0].to(torch.promote_types(inputs[0].dtype, torch.float32))
