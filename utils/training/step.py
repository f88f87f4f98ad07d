"""One training step: batch, teachers, forward, losses by task, balancer, backward, clip, optimizer, EMA.

It gives the same gradient on one device, under DataParallel, and on any number of ranks.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.darknet import Darknet
from models.errors import UserError
from utils.datasets.loading.batches import Batch
from utils.devices import upload
from utils.training.balancers.balancer import BALANCERS
from utils.training.callbacks import Callbacks
from utils.training.clipping import Clipping
from utils.training.criterion import Criterion, Losses
from utils.training.diagnosis.recording import Diagnosis
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.replicas import Replicas
from utils.training.optimizer import ModelEma, build_optimizer
from utils.training.precision import build_scaler, mixed_precision_type
from utils.training.task_gradients import TaskGradients, repeatable_backward
from utils.training.teaching.soft_targets import Teachers


class Learner:
    """A model with all that trains it. The model must be on its device, and have been through `prepare_for_training`.

    Attributes:
        loss: the `Criterion`.
        average: the EMA of the weights. Its `model` is what is validated and saved.
        callbacks: those that the step calls.
        clipping: clips the gradient, and counts the steps that were clipped or skipped.
        diagnosis: where `--diagnose` records the tasks' gradients, or None.
    """

    def __init__(
        self,
        model: Darknet,
        loss: Criterion,
        ranks: Ranks,
        pretrained: Collection[int] = (),
        tasks: Sequence[str] = (),
        teachers: Teachers | None = None,
    ) -> None:
        """`pretrained` are the layers that start from trained weights. `tasks` are trained; by default, all are."""
        self.teachers = teachers or Teachers((), model, {}, ranks)
        self.model, self.loss, self.ranks, self.settings = model, loss, ranks, loss.settings
        self.balancer = BALANCERS.pick(self.settings.balancer)(tasks or model.tasks)
        self.callbacks = Callbacks()
        self.replicas = Replicas(model, ranks, [*loss.modules().values(), self.balancer])
        self.task_gradients = TaskGradients(model, ranks)
        self.diagnosis: Diagnosis | None = None
        self._combines = self.balancer.combines_gradients and bool(self.task_gradients.parameters)
        self.network = torch.compile(self.replicas.network) if self.settings.compile else self.replicas.network
        repeats = self.settings.compile and (self._combines or self.settings.diagnose)
        self._compiling = repeatable_backward if repeats else nullcontext
        others = [(parameter, 1.0) for parameter in loss.parameters()]
        others += [(parameter, self.balancer.lr_factor) for parameter in self.balancer.parameters()]
        self.optimizer = build_optimizer(model, pretrained, self.settings, others, self.teachers.kept)
        self.average = ModelEma(model, self.settings.ema)
        self._amp_type = mixed_precision_type(self.settings, ranks)
        self._scaler = build_scaler(self._amp_type)
        self.clipping = Clipping(self.settings.clip_norm, ranks.device, self._scaler.is_enabled())
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._parameters += [*loss.parameters(), *self.balancer.parameters()]
        trainable = {
            index for index, layer in enumerate(model.layers) if any(p.requires_grad for p in layer.parameters())
        }
        self._learning = {
            name for name in (*model.tasks, *model.graph.branches) if trainable & model.graph.run_for([name])
        }

    def step(self, batches: Sequence[Batch], step: int, lr: float) -> Tensor:
        """Train on this rank's batches of one step: one batch, or several with gradient accumulation.

        Returns this rank's part of the losses, in the order of `Criterion.columns`.
        """
        batches = [self.callbacks.on_batch(batch) for batch in batches]
        counts = self.count_labels(batches)
        taught = self.teachers.teach(batches)
        names = dict.fromkeys([*counts, *self.teachers.outputs_for(taught[0])])
        logged = torch.zeros(len(self.loss.columns(batches[0].targets.tasks)), device=self.ranks.device)
        self.optimizer.zero_grad()
        if self._learning.isdisjoint(names):
            return logged

        by_task = self._combines or (self.diagnosis and self.diagnosis.is_due(step))
        for index, batch in enumerate(batches):
            with self.replicas.syncing_gradients(index == len(batches) - 1), self._compiling():
                predictions = self.forward(batch.images, names)
                losses = self.loss(predictions, batch.targets, counts, taught[index])
                total = self.balancer(losses.tasks, share=1 / (len(batches) * self.ranks.count))
                if by_task:
                    self.task_gradients.add(losses.tasks, total, self._loss_scale())
                # DistributedDataParallel averages the ranks' gradients, and these are to be summed.
                self._scaler.scale(total * self.ranks.count).backward()
            logged += self._for_logging(losses, batch.targets.tasks)
        self.replicas.average_gradients(self.loss.parameters(counts), self.balancer.parameters())
        if by_task:
            self._use_task_gradients(step)
        self._scaler.unscale_(self.optimizer)
        self.callbacks.call("on_gradients")

        self.clipping.clip(self._parameters)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["factor"]
        self._scaler.step(self.optimizer)
        self._scaler.update()

        # Batch norm's running statistics are the one thing that the ranks' models do not yet agree on.
        self.replicas.average_statistics(names, sum(len(batch.images) for batch in batches))
        self.average.update(step)
        return logged

    def count_labels(self, batches: Sequence[Batch]) -> dict[str, int]:
        """Count the labels of each task and instance branch in the whole step, on all ranks. Zeros are left out."""
        tasks = batches[0].targets.tasks
        totals = self.ranks.sum(torch.from_numpy(np.sum([self.loss.count(batch.targets) for batch in batches], 0)))
        names = [*tasks, *self.loss.branches(tasks)]
        return {name: count for name, count in zip(names, totals.tolist(), strict=True) if count}

    def forward(self, images: Tensor, names: Collection[str]) -> dict[str, list[Tensor]]:
        """Run the heads and branches of these names on (batch, height, width, channels) uint8 images.

        Every rank runs the same ones, so their collectives match. The others do not run at all: their gradients stay
        None, and neither momentum, weight decay nor batch norm moves them.
        """
        branches = [name for name in names if name in self.model.graph.branches]
        tasks = [name for name in names if name not in branches]
        images = upload(images, self.ranks.device).permute(0, 3, 1, 2)
        with torch.autocast(self.ranks.device.type, self._amp_type) if self._amp_type else nullcontext():
            return self.network(images.to(self._parameters[0].dtype, copy=True).div_(255), tasks, branches)

    def _use_task_gradients(self, step: int) -> None:
        """Record the tasks' gradients on the trunk, and let the balancer combine them, where either is wanted."""
        gradients = self.task_gradients.take()
        if self.diagnosis and self.diagnosis.is_due(step):
            self.diagnosis.record(step, gradients)
        if self._combines:
            combined = self.balancer.combine(gradients, np.random.default_rng([self.settings.seed, step, 0, 3]))
            # Scaled like the heads' gradients, so that the scaler's check for an overflow covers it too.
            self.task_gradients.replace(combined, self._loss_scale())

    def _loss_scale(self) -> Tensor:
        """Return float16's loss scale, or 1, as a scalar on the device."""
        return self._scaler.scale(torch.ones((), device=self.ranks.device))

    def _for_logging(self, losses: Losses, tasks: Sequence[str]) -> Tensor:
        """Return the losses as one vector in the order of `Criterion.columns`, with zeros for what did not run."""
        values = {f"{task}/loss": loss.detach() for task, loss in losses.tasks.items()} | losses.terms
        zero = torch.zeros((), device=self.ranks.device)
        return torch.stack([values.get(column, zero) for column in self.loss.columns(tasks)])

    def state(self) -> dict[str, Any]:
        """Return what resuming needs. The EMA is not part of it, since that is the checkpoint's own model."""
        return {
            "weights": {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()},
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "step_counts": self.clipping.state(),
            "loss": {name: module.state_dict() for name, module in self.loss.modules().items()},
            "balancer": self.balancer.state_dict(),
            "diagnosis": self.diagnosis and self.diagnosis.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Load a `state` into a learner that was built from the same checkpoint's model."""
        self.model.load_state_dict(state["weights"])
        try:
            for name, module in self.loss.modules().items():
                module.load_state_dict(state["loss"][name])
            self.balancer.load_state_dict(state["balancer"])
            self.optimizer.load_state_dict(state["optimizer"])
        except (KeyError, RuntimeError, ValueError) as error:
            problem = "A loss term, the balancer or the optimizer has changed since the run was saved"
            raise UserError(f"{problem}: {error}") from error
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.clipping.restore(state["step_counts"])
