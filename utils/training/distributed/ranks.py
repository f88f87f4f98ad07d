"""A run's ranks and the collectives between them, which do nothing in a single process."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's rank among the `count` processes of a run.

    Attributes:
        devices: what this process computes on. More than one means DataParallel.
        host_group: a gloo group, through which CPU tensors and objects pass without stalling a GPU.
        local_count: how many of the ranks are on this machine.
    """

    devices: list[torch.device] = field(default_factory=lambda: [torch.device("cpu")])
    rank: int = 0
    count: int = 1
    host_group: Any = None
    local_count: int = 1

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks in place (all-reduce), and return it."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.device.type == "cpu" else None)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank (all-gather)."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast(self, value: T | None) -> T:
        """Return the first rank's value on every rank (broadcast)."""
        values: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]
