"""Recording the inner products of the tasks' gradients in each stage of the trunk, for their norms and cosines."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.errors import UserError
from models.graph.graph import Graph
from utils.training.task_gradients import TaskGradients

# About this many steps are measured, evenly spread over the run. Each costs a backward pass for each task.
MEASURED_STEPS = 100


class Diagnosis:
    """The measurements of one run.

    Attributes:
        stages: the trunk's stages that learn, in order. Each is named by its last layer, as `--branch-at` takes it.
        steps: the measured steps, counted from 1.
    """

    def __init__(self, graph: Graph, tasks: Sequence[str], gradients: TaskGradients, total_steps: int) -> None:
        if not gradients.parameters:
            raise UserError("--diagnose measures the trunk's gradients, and no layer of this run's trunk learns.")
        self.tasks, self._interval = list(tasks), max(total_steps // MEASURED_STEPS, 1)
        ends, sizes = stage_ends(graph), dict[str, int]()
        for layer, parameter in zip(gradients.layers, gradients.parameters, strict=True):
            stage = graph.reference(ends[bisect_left(ends, layer)])
            sizes[stage] = sizes.get(stage, 0) + parameter.numel()
        self.stages, self._sizes = list(sizes), list(sizes.values())
        self.steps: list[int] = []
        self._products: list[Tensor] = []

    def is_due(self, step: int) -> bool:
        return step % self._interval == 0

    def record(self, step: int, gradients: Mapping[str, Tensor]) -> None:
        """Record a step, from the (parameters,) gradient of each task that it has."""
        absent = torch.zeros_like(next(iter(gradients.values())))
        rows = torch.stack([gradients.get(task, absent) for task in self.tasks])
        self.steps.append(step + 1)
        self._products.append(torch.stack([part @ part.T for part in rows.split(self._sizes, dim=1)]))

    def norms(self) -> np.ndarray:
        """Return the (steps, stages, tasks) L2 norms. NaN marks a task that gave a stage no finite gradient."""
        return _norms_from_squares(self._stacked().diagonal(axis1=2, axis2=3))

    def trunk_norms(self) -> np.ndarray:
        """Return the (steps, tasks) L2 norms over the whole trunk, with NaN as in `norms`."""
        return _norms_from_squares(self._stacked().diagonal(axis1=2, axis2=3).sum(1))

    def cosines(self) -> np.ndarray:
        """Return the (steps, stages, tasks, tasks) cosines, with NaN where either norm is."""
        norms = self.norms()
        return self._stacked() / (norms[..., None] * norms[..., None, :])

    def _stacked(self) -> np.ndarray:
        shape = len(self.steps), len(self.stages), len(self.tasks), len(self.tasks)
        return np.array([products.cpu().numpy() for products in self._products], float).reshape(shape)

    def state(self) -> dict[str, Any]:
        return {"steps": list(self.steps), "products": torch.from_numpy(self._stacked())}

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        """Go on from a `state`, without the steps after `step`, which the run is to repeat."""
        self.steps = [measured for measured in state["steps"] if measured <= step]
        self._products = list(state["products"][: len(self.steps)])


def _norms_from_squares(squares: np.ndarray) -> np.ndarray:
    norms = np.sqrt(squares)
    return np.where(np.isfinite(norms) & (norms > 0), norms, np.nan)


def stage_ends(graph: Graph) -> list[int]:
    """Return the last layer of each stage of the trunk: the named layers, or else the last one at each stride."""
    trunk = [graph.nodes[index] for index in sorted(graph.trunk)]
    ends = [node.index for node in trunk[:-1] if node.section.options.get("name")]
    if not ends:
        strides = {node.index: node.layout.shape.stride for node in trunk}
        ends = [layer for layer, following in pairwise(strides) if strides[layer] != strides[following]]
    return [*ends, trunk[-1].index]
