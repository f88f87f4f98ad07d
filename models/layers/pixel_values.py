"""From the RGB in 0..1 that every model takes, to the values that its weights were made for."""

import torch
from torch import Tensor, nn

from models.cfg.input_form import Pixels


class PixelValues(nn.Module):
    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.form = pixels

    def forward(self, images: Tensor) -> Tensor:
        form = self.form
        images = images.flip(1) if form.bgr else images
        images = images if form.maximum == 1 else images * form.maximum
        if not (form.mean or form.std):
            return images
        planes = images.unbind(1)
        steps = zip(planes, form.mean or [0] * len(planes), form.std or [1] * len(planes), strict=True)
        return torch.stack([(plane - mean) / std for plane, mean, std in steps], dim=-1).permute(0, 3, 1, 2)
