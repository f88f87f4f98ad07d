"""Darknet's .weights files: a header, then each convolution's float32 blocks in layer order."""

import struct
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from models.darknet import Darknet, unwrap
from models.errors import UserError
from models.files import read_bytes, truncation_error
from models.layers.backbone.layer import Backbone
from models.layers.layer import Convolution


def load_darknet_weights(model: nn.Module, path: str | Path) -> int:
    """Load a whole file, or a partial one that ends between layers. A refused file changes nothing.

    Returns how many leading layers of the cfg the file covers.
    """
    darknet = unwrap(model)
    if isinstance(darknet.layers[0], Backbone):
        raise UserError(f"{path}: a .weights file cannot hold a [backbone]. Name the file's cfg with --weights-cfg.")
    data = read_bytes(path)
    header = _header_size(data, path)
    blocks = _blocks(darknet)
    ends = list(accumulate((4 * sum(block.numel() for block in layer) for layer in blocks.values()), initial=header))
    if len(data) not in ends[1:]:
        raise UserError(
            f"{path} has {len(data):,} bytes, but {darknet.graph.net.source} needs {ends[-1]:,}, and the file does not "
            "end between two layers. It is truncated, or was made for another cfg: "
            "name that one with --cfg, or in train.py with --weights-cfg."
        )
    values = torch.from_numpy(np.frombuffer(data, "<f4", offset=header).astype(np.float32))
    if not values.isfinite().all():
        raise UserError(f"{path} holds values that are not finite: it is damaged, or its training diverged.")

    indices = list(blocks)
    count = ends.index(len(data))
    targets = [block for index in indices[:count] for block in blocks[index]]
    with torch.no_grad():
        for target, source in zip(targets, values.split([block.numel() for block in targets]), strict=True):
            target.copy_(source.view(target.shape))
    return indices[count] if count < len(indices) else len(darknet.layers)


def write_darknet_weights(model: Darknet, file: BinaryIO) -> None:
    """Write a version 0.2.5 header and the weights of every [convolutional] layer."""
    file.write(struct.pack("<3iQ", 0, 2, 5, 0))
    for layer in _blocks(model).values():
        for block in layer:
            file.write(block.detach().float().cpu().contiguous().numpy().astype("<f4").tobytes())


def layers_left_out(model: Darknet) -> set[int]:
    """The indices of the layers whose weights a .weights file cannot hold."""
    return model.layers_with_weights() - set(_blocks(model))


def _header_size(data: bytes, path: str | Path) -> int:
    """The header's length in bytes. From version 0.2, its count of images seen takes 8 bytes instead of 4."""
    if len(data) < 16:
        raise truncation_error(path, len(data))
    major, minor = struct.unpack_from("<2i", data)
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise UserError(f"{path} is not a Darknet .weights file: its {len(data):,} bytes do not start with a header.")
    return 20 if major * 10 + minor >= 2 else 16


def _blocks(model: Darknet) -> dict[int, list[Tensor]]:
    """Each convolution's tensors in file order, by the layer's index."""
    blocks = {}
    for index, layer in enumerate(model.layers):
        if isinstance(layer, Convolution):
            norm = layer.norm
            first = [layer.conv.bias] if norm is None else [norm.bias, norm.weight, norm.running_mean, norm.running_var]
            blocks[index] = [block for block in (*first, layer.conv.weight) if block is not None]
    return blocks
