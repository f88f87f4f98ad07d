"""The box encodings of [anchor_free]. Lengths are in cells, and positions count from the cell's centre."""

from typing import Protocol

import torch
from torch import Tensor

from models.heads.detection.anchor.layer import MAX_SIZE_LOGIT
from models.heads.detection.iou import EPSILON


class BoxForm(Protocol):
    """How a cell's raw outputs encode a box."""

    def start(self) -> Tensor:
        """Return (outputs,) initial biases, which give a box of about four cells a side."""

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Decode (..., outputs) into a (..., 2) centre and a (..., 2) size."""

    def error(self, outputs: Tensor, corners: Tensor) -> Tensor:
        """Return the (...) loss of the raw outputs against those that would give these (..., 4) corners."""


class CentreAndSize(BoxForm):
    """YOLOX's encoding: the centre from the cell's top left corner, and the logarithm of the size."""

    def start(self) -> Tensor:
        return torch.tensor([0.5, 0.5, 1.4, 1.4])

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., :2] - 0.5, outputs[..., 2:].clamp(max=MAX_SIZE_LOGIT).exp()

    def error(self, outputs: Tensor, corners: Tensor) -> Tensor:
        near, far = corners.split(2, dim=-1)
        target = torch.cat([near.lerp(far, 0.5) + 0.5, (far - near).clamp(min=EPSILON).log()], dim=-1)
        return (outputs - target).abs().sum(-1)


class Distances(BoxForm):
    """FCOS's encoding: the distances to the left, top, right and bottom sides."""

    def start(self) -> Tensor:
        return torch.full((4,), 2.0)

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        before, after = outputs[..., :2], outputs[..., 2:]
        return (after - before) / 2, after + before

    def error(self, outputs: Tensor, corners: Tensor) -> Tensor:
        return (outputs - _distances(corners)).abs().mean(-1)


class Distributions(Distances):
    """Each distance as the mean of a distribution over 0, 1, ... `bins` - 1 (Li et al., 2020)."""

    def __init__(self, bins: int) -> None:
        self.bins = bins

    def start(self) -> Tensor:
        return (-0.4 * torch.arange(self.bins)).repeat(4)

    def decode(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return super().decode((self._by_side(outputs).softmax(-1) * self._values(outputs)).sum(-1))

    def error(self, outputs: Tensor, corners: Tensor) -> Tensor:
        """Return the distribution focal loss: cross-entropy with the two bins around each distance, by nearness."""
        target = _distances(corners).clamp(0, self.bins - 1)[..., None]
        shares = (1 - (target - self._values(outputs)).abs()).clamp(min=0)
        return -(shares * self._by_side(outputs).log_softmax(-1)).sum(-1).mean(-1)

    def _by_side(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(*outputs.shape[:-1], 4, self.bins)

    def _values(self, like: Tensor) -> Tensor:
        return torch.arange(self.bins, dtype=like.dtype, device=like.device)


def box_form(name: str, bins: int) -> BoxForm:
    return {"centre": CentreAndSize(), "distances": Distances(), "distributions": Distributions(bins)}[name]


def _distances(corners: Tensor) -> Tensor:
    return torch.cat([-corners[..., :2], corners[..., 2:]], dim=-1)
