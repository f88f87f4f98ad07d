"""Keeping the copies of a model equal across devices: the parallel wrapper, and what that wrapper does not share."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.darknet import Darknet, DataParallel
from utils.training.distributed.ranks import Ranks
from utils.training.freezing import NORMS, other_buffers


class Replicas:
    """A model on all of a run's devices. On a single device, every method does nothing.

    Args:
        others: trainable modules outside the model. They move to its device, and take the first rank's weights.

    Attributes:
        network: the model to call: itself, or wrapped in DataParallel or DistributedDataParallel.
    """

    def __init__(self, model: Darknet, ranks: Ranks, others: Iterable[nn.Module] = ()) -> None:
        self.model, self.ranks, self.network = model, ranks, wrap(model, ranks)
        self._other_buffers = {module: names for module in model.modules() if (names := other_buffers(module))}
        for module in others:
            module.load_state_dict(ranks.broadcast(module.state_dict()))
            module.to(ranks.device, next(model.parameters()).dtype)

    def syncing_gradients(self, is_last_batch: bool) -> AbstractContextManager[None]:
        """Return the context for one batch's forward and backward. Ranks exchange gradients in a step's last only."""
        if isinstance(self.network, DistributedDataParallel) and not is_last_batch:
            return self.network.no_sync()
        return nullcontext()

    def average_gradients(self, required: Iterable[nn.Parameter], optional: Iterable[nn.Parameter]) -> None:
        """Average over ranks the gradients of parameters outside the model, as DistributedDataParallel does its own.

        A `required` parameter that has no gradient gets zeros. An `optional` one keeps None if no rank has one.
        """
        parameters, optional = list(required), list(optional)
        if optional:
            is_used = self.ranks.sum(torch.tensor([int(parameter.grad is not None) for parameter in optional]))
            parameters += [parameter for parameter, used in zip(optional, is_used.tolist(), strict=True) if used]
        for parameter in parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.ranks.sum(gradient) / self.ranks.count

    @torch.no_grad()
    def average_statistics(self, ran: Iterable[str], images: int) -> None:
        """Average batch norm's statistics over ranks, weighted by their `images`, in whatever `ran`."""
        if self.ranks.count == 1:
            return
        layers = [self.model.layers[index] for index in sorted(self.model.graph.run_for(ran))]
        modules = [module for layer in layers for module in layer.modules() if module.training]
        norms = [module for module in modules if isinstance(module, NORMS) and module.track_running_stats]
        self._average(
            [cast(Tensor, buffer) for norm in norms for buffer in (norm.running_mean, norm.running_var)], images
        )
        # In float64, so that a constant such as an anchor comes back exactly.
        others = [getattr(module, name) for module in modules for name in self._other_buffers.get(module, ())]
        self._average(list(filter(torch.is_floating_point, others)), images, torch.float64)

    def _average(self, tensors: Sequence[Tensor], weight: int, dtype: torch.dtype | None = None) -> None:
        if tensors:
            flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_ones(1)])
            total = self.ranks.sum(flat.to(dtype or flat.dtype) * weight)
            means = (total[:-1] / total[-1]).to(flat.dtype).split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                list(tensors), [mean.view(old.shape) for mean, old in zip(means, tensors, strict=True)]
            )


def wrap(model: Darknet, ranks: Ranks) -> nn.Module:
    """Wrap a model for its devices: in DataParallel for several in one process, and in DDP for several ranks."""
    if len(ranks.devices) > 1:
        return DataParallel(model, list(ranks.devices))
    if ranks.count == 1:
        return model
    # Broadcasting buffers would leave every rank with the first one's statistics.
    device_ids = [ranks.device] if ranks.device.type == "cuda" else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Its successor needs torch 2.13.
        return DistributedDataParallel(model, device_ids, broadcast_buffers=False, find_unused_parameters=True)
