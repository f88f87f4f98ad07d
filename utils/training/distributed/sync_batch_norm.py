"""Batch norm over all ranks' images."""

import sys

import torch
from torch import Tensor, nn

from models.errors import UserError
from models.layers.batch_norm import BatchNorm


def synchronise_batch_norm(model: nn.Module) -> None:
    """In place. torch's converter would drop the activations that timm keeps inside its batch norms."""
    plain: list[type[nn.Module]] = [nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, BatchNorm]
    convert = nn.SyncBatchNorm.convert_sync_batchnorm
    if "timm" in sys.modules:
        from timm.layers import BatchNormAct2d, SyncBatchNormAct, convert_sync_batchnorm as convert

        plain += [BatchNormAct2d, SyncBatchNormAct]
    for module in model.modules():
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and not any(type(module).forward is kind.forward for kind in plain):
            raise UserError(f"--sync-bn would drop what {type(module).__name__} does beyond batch norm.")
    convert(model)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.register_forward_pre_hook(_widen_if_empty)


def _widen_if_empty(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """A rank with images sends float32 statistics. One without sends zeros of its input's type, which must match."""
    return None if inputs[0].numel() else inputs[0].to(torch.promote_types(inputs[0].dtype, torch.float32))
