"""A timm network as a layer."""

from functools import partial

import torch
from torch import Tensor, nn

from models.errors import UserError, is_out_of_memory, require


class Backbone(nn.Module):
    """A timm network that normalises its own input and returns its stages, finest first."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: str, in_channels: int) -> None:
        super().__init__()
        self._create = partial(require("timm", "[backbone]").create_model, model, in_chans=in_channels)
        self.network = self._create(features_only=True, pretrained=False)
        self.channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
        for name in ("mean", "std"):
            values = torch.tensor(self.network.pretrained_cfg[name]).view(1, -1, 1, 1)
            self.register_buffer(name, values if in_channels == 3 else values.mean(dim=1, keepdim=True))

    def load_pretrained(self) -> None:
        """Load timm's pretrained weights, which it downloads unless they are cached."""
        try:
            pretrained = self._create(features_only=True, pretrained=True)
        except Exception as error:  # timm, the hub client and its HTTP library each raise their own.
            raise UserError(
                f"The weights of {self._create.args[0]} could not be fetched ({error}). "
                "Connect once so that timm caches them, or set pretrained=0 in [backbone]."
            ) from error
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        try:
            stages = self.network((images - self.mean) / self.std)
        except (AssertionError, RuntimeError) as error:
            made_for = self.network.pretrained_cfg
            _, height, width = made_for["input_size"]
            if not made_for.get("fixed_input_size") or images.shape[2:] == (height, width) or is_out_of_memory(error):
                raise
            raise UserError(
                f"The backbone {self._create.args[0]} is made for inputs of {width} x {height}, and cannot take "
                f"{images.shape[3]} x {images.shape[2]}. Use that size, without --multi-scale."
            ) from error
        return [stage.permute(0, 3, 1, 2) if self.channels_last else stage for stage in stages]
