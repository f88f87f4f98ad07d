"""What a diagnosis shows, in plain sentences: which task dominates, which pair conflicts, and where to branch."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from utils.training.diagnosis.recording import Diagnosis

# A task dominates if its median gradient norm is this many times the weakest task's.
DOMINANCE = 3.0
# A pair conflicts in a stage if its mean cosine lies this many standard errors below 0. Many pairs and stages are
# tried, so two would often find a conflict in noise.
STANDARD_ERRORS = 3.0
MIN_STEPS = 10


class MeanCosine(NamedTuple):
    """The mean over steps of two tasks' cosine in a stage, which is an index into `Diagnosis.stages`."""

    mean: float
    error: float
    stage: int
    pair: tuple[str, str]

    @property
    def is_conflict(self) -> bool:
        return self.mean + STANDARD_ERRORS * self.error < 0


def median_norms(diagnosis: Diagnosis) -> dict[str, float]:
    """Return the median norm on the whole trunk of each task that ever had one."""
    by_task = zip(diagnosis.tasks, map(_known, diagnosis.trunk_norms().T), strict=True)
    return {task: float(np.median(norms)) for task, norms in by_task if len(norms)}


def mean_cosines(diagnosis: Diagnosis, min_steps: int = MIN_STEPS) -> list[MeanCosine]:
    """Return each pair's mean in each stage that both tasks reached in `min_steps` measured steps."""
    cosines, tasks, means = diagnosis.cosines(), diagnosis.tasks, []
    for first, second in combinations(range(len(tasks)), 2):
        for stage, values in enumerate(map(_known, cosines[:, :, first, second].T)):
            if len(values) >= min_steps:
                error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
                means.append(MeanCosine(values.mean(), error, stage, (tasks[first], tasks[second])))
    return means


def findings(diagnosis: Diagnosis) -> list[str]:
    """Return a paragraph each on the norms, on conflict and on where to branch."""
    norms = median_norms(diagnosis)
    if not norms:
        return ["No measured step gave the trunk a gradient."]
    listed = ", ".join(f"{task} {norm:.3g}" for task, norm in norms.items())
    measured = f"The median gradient norms on the trunk, over {len(diagnosis.steps)} steps, are: {listed}."
    if len(norms) == 1:
        return [measured, "Only one task trains the trunk, so there is nothing to compare."]
    if not (cosines := mean_cosines(diagnosis)):
        too_few = f"To tell a conflict from noise takes {MIN_STEPS} measured steps with both tasks. Train for longer."
        return [measured, _dominance(norms), too_few]
    return [measured, _dominance(norms), _conflict(cosines, diagnosis.stages), _branching(cosines, diagnosis.stages)]


def _dominance(norms: Mapping[str, float]) -> str:
    weakest, *_, strongest = sorted(norms, key=norms.__getitem__)
    ratio = norms[strongest] / norms[weakest]
    if ratio < DOMINANCE:
        return f"No task dominates: the gradient of {strongest} is {ratio:.1f} times that of {weakest}."
    return (
        f"{strongest} dominates: its gradient is {ratio:.1f} times that of {weakest}. "
        f"To level them, lower the `weight` of {strongest} or raise that of {weakest}, in a yaml of tasks."
    )


def _conflict(cosines: Sequence[MeanCosine], stages: Sequence[str]) -> str:
    conflicts = [cosine for cosine in cosines if cosine.is_conflict]
    lowest = min(conflicts or cosines)
    pair, value = " and ".join(lowest.pair), f"{lowest.mean:+.3f}, with a standard error of {lowest.error:.3f}"
    if conflicts:
        return f"{pair} conflict most, at {stages[lowest.stage]}. Their mean cosine there is {value}."
    return (
        f"No pair conflicts beyond the noise. The lowest mean cosine, of {pair} at {stages[lowest.stage]}, is {value}."
    )


def _branching(cosines: Sequence[MeanCosine], stages: Sequence[str]) -> str:
    conflicts = [cosine for cosine in cosines if cosine.is_conflict]
    if not conflicts:
        return f"The gradients give no reason to branch before {stages[-1]}."
    first = min(conflicts, key=lambda cosine: (cosine.stage, cosine.mean))
    counts = Counter(task for cosine in conflicts for task in cosine.pair)
    task = max(reversed(first.pair), key=counts.__getitem__)
    if first.stage == 0:
        return f"Conflict starts in the first stage, so no branch avoids it. Try --balancer pcgrad, or {task} alone."
    flag = f"--branch-at {shlex.quote(f'{task}={stages[first.stage - 1]}')}"
    return f"Conflict starts at {stages[first.stage]}. To branch before it, try {flag}"


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]
