"""One optimizer step: the same gradient on one device, under DataParallel, or on any number of ranks."""

import warnings
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.darknet import Darknet, DataParallel
from models.errors import UserError
from utils.datasets.loading.batches import Batch
from utils.devices import upload
from utils.hardware import warn_if_bfloat16_is_emulated
from utils.training.criterion import Criterion
from utils.training.distributed.ranks import Ranks
from utils.training.optimizer import ModelEma, build_optimizer
from utils.training.settings import Settings
from utils.training.setup.freezing import NORMS, other_buffers

MAX_GRADIENT_NORM = 10.0


class Learner:
    """A model with its optimizer and average. It must be on its device, and through `prepare_for_training`.

    Attributes:
        terms: by (task, name), this rank's share of each loss term in the latest step. Idle tasks have none.
    """

    def __init__(self, model: Darknet, loss: Criterion, ranks: Ranks, pretrained: Collection[int] = ()) -> None:
        self.model, self.loss, self.ranks, settings = model, loss, ranks, loss.settings
        self.network = wrap(model, ranks)
        self.terms: dict[tuple[str, str], Tensor] = {}
        for module in loss.modules().values():
            module.load_state_dict(ranks.from_first(module.state_dict()))
            module.to(ranks.device, next(model.parameters()).dtype)
        self.optimizer = build_optimizer(model, pretrained, settings, loss.parameters())
        self.average = ModelEma(model, settings.ema)
        self._forward = torch.compile(self.network) if settings.compile else self.network
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._parameters += loss.parameters()
        self._other_buffers = {module: names for module in model.modules() if (names := other_buffers(module))}
        self._amp_type = mixed_precision_type(settings, ranks.device)
        self._scaler = torch.amp.GradScaler("cuda", enabled=self._amp_type == torch.float16)

    def step(self, batches: Sequence[Batch], step: int, rate: float) -> Tensor:
        """Learn from this rank's share of a step. Returns its (tasks,) share of the losses."""
        losses, active = self.compute_gradients(batches)
        if active:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=self.ranks.device.type != "mps")
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["factor"]
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self._share_statistics(active, sum(len(batch.images) for batch in batches))
            self.average.update(step)
        return losses

    def compute_gradients(self, batches: Sequence[Batch]) -> tuple[Tensor, list[str]]:
        """Returns the losses, and the tasks and riders that have a signal on some rank.

        Every rank runs all of those heads, so collectives match. The other heads do not run at all: their gradients
        stay None, and neither momentum, weight decay nor batch norm moves them.
        """
        tasks, device = batches[0].targets.tasks, self.ranks.device
        totals = self.ranks.sum(torch.stack([self.loss.count(batch.targets) for batch in batches]).sum(0))
        riders = self.loss.riders(tasks)
        counts = {name: count for name, count in zip([*tasks, *riders], totals.tolist(), strict=True) if count}
        running = [[name for name in names if name in counts] for names in (tasks, riders)]
        self.optimizer.zero_grad()
        losses, self.terms = torch.zeros(len(tasks), device=device), {}
        for batch in batches if counts else ():
            is_last = batch is batches[-1] or not isinstance(self.network, DistributedDataParallel)
            with nullcontext() if is_last else cast(DistributedDataParallel, self.network).no_sync():
                images = upload(batch.images, device).permute(0, 3, 1, 2)
                with torch.autocast(device.type, self._amp_type) if self._amp_type else nullcontext():
                    predictions = self._forward(images.to(self._parameters[0].dtype, copy=True).div_(255), *running)
                by_task = self.loss(predictions, batch.targets, counts)
                parts = torch.stack([by_task.get(task, losses.new_zeros(())) for task in tasks])
                # DistributedDataParallel averages over ranks, and these parts are to be summed.
                self._scaler.scale(parts.sum() * self.ranks.count).backward()
            losses += parts.detach()
            self.terms = {key: self.terms[key] + term if self.terms else term for key, term in self.loss.latest.items()}
        self._share_loss_gradients(counts)
        return losses, list(counts)

    def state(self) -> dict[str, Any]:
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()}
        return {
            "weights": weights,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "loss": {name: module.state_dict() for name, module in self.loss.modules().items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The average is the checkpoint's own model, which this learner was built from."""
        self.model.load_state_dict(state["weights"])
        try:
            for name, module in self.loss.modules().items():
                module.load_state_dict(state["loss"][name])
            self.optimizer.load_state_dict(state["optimizer"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"A loss term or the optimizer has changed since the run was saved: {error}") from error
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _share_loss_gradients(self, tasks: Collection[str]) -> None:
        """What DistributedDataParallel does for the model's parameters, for those of the loss."""
        for parameter in self.loss.parameters(tasks):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.ranks.sum(gradient) / self.ranks.count

    @torch.no_grad()
    def _share_statistics(self, tasks: Sequence[str], images: int) -> None:
        """Give every rank the mean of the statistics that have just moved, weighted by images."""
        if self.ranks.count == 1:
            return
        ran = sorted(self.model.graph.run_for(tasks))
        modules = [module for index in ran for module in self.model.layers[index].modules() if module.training]
        norms = [module for module in modules if isinstance(module, NORMS) and module.track_running_stats]
        self._average([cast(Tensor, own) for norm in norms for own in (norm.running_mean, norm.running_var)], images)
        # In float64, so that a constant such as an anchor comes back exactly.
        others = [getattr(module, name) for module in modules for name in self._other_buffers.get(module, ())]
        self._average(list(filter(torch.is_floating_point, others)), images, torch.float64)

    def _average(self, tensors: list[Tensor], weight: int, dtype: torch.dtype | None = None) -> None:
        if tensors:
            flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_ones(1)])
            total = self.ranks.sum(flat.to(dtype or flat.dtype) * weight)
            means = (total[:-1] / total[-1]).to(flat.dtype).split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(tensors, [mean.view(old.shape) for mean, old in zip(means, tensors, strict=True)])


def mixed_precision_type(settings: Settings, device: torch.device) -> torch.dtype | None:
    if device.type == "cuda" and settings.amp:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and settings.bfloat16:
        warn_if_bfloat16_is_emulated()
        return torch.bfloat16
    return None


def wrap(model: Darknet, ranks: Ranks) -> nn.Module:
    if len(ranks.devices) > 1:
        return DataParallel(model, list(ranks.devices))
    if ranks.count == 1:
        return model
    # Broadcasting buffers would leave every rank with the first one's statistics.
    device_ids = [ranks.device] if ranks.device.type == "cuda" else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Its successor needs torch 2.13.
        return DistributedDataParallel(model, device_ids, broadcast_buffers=False, find_unused_parameters=True)
