"""Each arm's scores by seed, and what its models cost."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from models.darknet import Darknet
from models.files import read_text
from models.surgery.costs import count_flops
from models.weights.checkpoint import load_checkpoint
from utils.ablation.running import Training
from utils.images import read_image
from utils.inference.detector import Detector
from utils.labels.label_type import LABEL_TYPES
from utils.timing import median_seconds

# The back end is chosen as for a video of this many frames.
LONG_VIDEO = 10_000
ROUNDS = 15


@dataclass
class ArmResult:
    """One arm of an ablation. Where it has a model for each task, its costs are the sums over them.

    Attributes:
        scores: by `TASK/SCORE`, the last epoch's value for each of `seeds`.
        main_scores: the keys of `scores` that the table shows, and that `mean` averages.
        checkpoints: for each seed, its models' last.pt.
        recipe: every setting and flag as text, with the data's fingerprints, the steps, and the code and devices.
        minutes: the wall time of training one seed, as a mean over them.
        flops, parameters: of the first seed's models, for one input of the cfg's size.
        milliseconds: their time for a frame, from pixels in memory to the result.
    """

    name: str
    seeds: list[int] = field(default_factory=list)
    scores: dict[str, list[float]] = field(default_factory=dict)
    main_scores: list[str] = field(default_factory=list)
    checkpoints: list[list[Path]] = field(default_factory=list)
    recipe: dict[str, str] = field(default_factory=dict, repr=False)
    minutes: float = 0.0
    flops: int = 0
    parameters: int = 0
    milliseconds: float = math.nan

    @property
    def mean(self) -> list[float]:
        """For each seed, the mean of the main scores."""
        by_seed = zip(*(self.scores[key] for key in self.main_scores), strict=True)
        return [statistics.fmean(values) for values in by_seed] or [math.nan] * len(self.seeds)


def collect(by_seed: Mapping[int, Sequence[Training]], chosen: Sequence[str]) -> ArmResult:
    """Read the finished runs of one arm. `chosen` are the study's `scores`."""
    trainings = [training for of_seed in by_seed.values() for training in of_seed]
    plan = trainings[0].plan
    result = ArmResult(plan.arm.name, list(by_seed), recipe=plan.recipe | _launch_facts(trainings))
    result.checkpoints = [[training.last for training in of_seed] for of_seed in by_seed.values()]
    result.minutes = sum(training.seconds for training in trainings) / 60 / len(by_seed)
    steps = []
    for index, paths in enumerate(result.checkpoints):
        for model, state in map(load_checkpoint, paths):
            assert state
            row = state["progress"]["history"][-1]
            scores = {key: value for key, value in row.items() if _is_score(key) and not math.isnan(value)}
            for key, value in scores.items():
                result.scores.setdefault(key, [math.nan] * len(by_seed))[index] = value
            if index == 0:
                result.main_scores += [key for key in chosen if key in scores] if chosen else _main(model, list(scores))
                result.flops += count_flops(model, model.graph.size)
                result.parameters += sum(parameter.numel() for parameter in model.parameters())
                steps.append(state["progress"]["step"])
    # With the same epochs and batch size, a model of more images takes more steps.
    result.recipe["steps of each model"] = ", ".join(map(str, steps))
    return result


def _is_score(column: str) -> bool:
    return "/" in column and not column.endswith(("/loss", "_loss", "/weight"))


def _main(model: Darknet, columns: Sequence[str]) -> Iterator[str]:
    """Yield each task's first score that runs up to 100, and the first of each of its instance branches."""
    for task in dict.fromkeys(column.rpartition("/")[0] for column in columns):
        names = [name for owner, _, name in (column.rpartition("/") for column in columns) if owner == task]
        kind = model.graph.kind(task) if task in model.tasks else None
        first, *_ = (kind and (kind.ranked_by or LABEL_TYPES.pick(kind.labels).ranked_by)) or names
        yield from (f"{task}/{name}" for name in names if name == first or name.endswith(("_AP50", "_accuracy")))


def _launch_facts(trainings: Sequence[Training]) -> dict[str, str]:
    """Return the code and the devices of these runs' starts. Either may have changed while a study was stopped."""
    records = [json.loads(read_text(training.folder / "run.json")) for training in trainings]
    launches = [launch for record in records for launch in (record, *record["resumed"])]
    facts = {
        "multiyolo's version": (launch["commit"] or launch["versions"]["multiyolo"] for launch in launches),
        "torch's version": (launch["versions"]["torch"] for launch in launches),
        "trained on": (", ".join(launch["devices"]) for launch in launches),
    }
    return {key: "; ".join(sorted(set(values))) for key, values in facts.items()}


def time_arms(results: Sequence[ArmResult], frames: Sequence[str], backend: str, device: str | None) -> str:
    """Set each arm's `milliseconds`. All arms run the same images, in turns. Returns the back ends that ran."""
    images = [read_image(path) for path in frames] or [np.zeros((480, 640, 3), np.uint8)]
    options = {"backend": backend, "device": device, "frames": LONG_VIDEO}
    detectors = {arm.name: [Detector(path, **options) for path in arm.checkpoints[0]] for arm in results}  # type: ignore[arg-type]

    def run(arm: str) -> None:
        for image in images:
            for detector in detectors[arm]:
                detector(image)

    seconds = median_seconds({arm: partial(run, arm) for arm in detectors}, ROUNDS, warm_up=1)
    for arm in results:
        arm.milliseconds = 1000 * seconds[arm.name] / len(images)
    return " and ".join(dict.fromkeys(detector.backend.name for each in detectors.values() for detector in each))
