"""Whether one model is better than another, by a paired bootstrap over the images."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from utils.evaluation.task_evaluation import TaskEvaluation
from utils.evaluation.validation import score_task
from utils.grouping import rows_by
from utils.labels.boxes import rank_fields
from utils.metrics.average_precision import Ranking, interpolated_precision
from utils.tables import format_table

DRAWS = 500
DRAWS_AT_ONCE = 20
# Fewer images than this say little about others, however narrow their interval.
MIN_IMAGES = 5
COLUMNS = ("task", "metric", "model", "score", "difference", "low", "high", "verdict")


class Difference(NamedTuple):
    """A model's score, how far that is above the first model's, and that gap's 95% interval; or NaN."""

    task: str
    metric: str
    model: str
    score: float
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def verdict(self) -> str:
        if math.isnan(self.low):
            return "" if math.isnan(self.difference) else "no interval"
        return "higher" if self.low > 0 else "lower" if self.high < 0 else "within noise"


def compare_evaluations(models: dict[str, list[TaskEvaluation]]) -> list[Difference]:
    """Compare each model with the first. All get the same draws of the images that all were scored on."""
    rows = []
    for evaluations in zip(*models.values(), strict=True):
        task = evaluations[0].task.name
        paths = sorted(set.intersection(*({sample.path for sample in model.samples} for model in evaluations)))
        scores, drawn = {}, {}
        for name, evaluation in zip(models, evaluations, strict=True):
            scores[name] = evaluation.scores
            drawn[name] = _drawn_scores(evaluation, paths) if len(paths) >= MIN_IMAGES else {}
        for metric in dict.fromkeys(chain(*scores.values())):
            first, *others = (name for name in models if metric in scores[name])
            rows.append(Difference(task, metric, first, scores[first][metric]))
            for name in others:
                gaps = drawn[name][metric] - drawn[first][metric] if metric in drawn[name] else np.zeros(0)
                interval = np.nanpercentile(gaps, [2.5, 97.5]).tolist() if np.isfinite(gaps).any() else []
                score = scores[name][metric]
                rows.append(Difference(task, metric, name, score, score - scores[first][metric], *interval))
    return rows


def comparison_cells(rows: Sequence[Difference]) -> list[list[str]]:
    """Format each row's task, metric, model, score, difference, interval and verdict."""
    cells = []
    for row in rows:
        spec = ".1f" if abs(row.score) >= 1 or not row.score else ".3f"
        difference = "" if math.isnan(row.difference) else f"{row.difference:+{spec}}"
        interval = "" if math.isnan(row.low) else f"{row.low:+{spec}} to {row.high:+{spec}}"
        score = "-" if math.isnan(row.score) else f"{row.score:{spec}}"
        cells.append([*row[:3], score, difference, interval, row.verdict])
    return cells


def format_comparison(rows: Sequence[Difference]) -> str:
    return format_table([*COLUMNS[:5], "95% interval", ""], comparison_cells(rows))


def _drawn_scores(evaluation: TaskEvaluation, paths: list[str]) -> dict[str, np.ndarray]:
    """Return each metric's (DRAWS,) scores on bootstrap draws of these images."""
    parts: dict[str, list[np.ndarray]] = {}
    rankings = _rankings(evaluation) if evaluation.task.is_detection else {}
    for weights in _draws(evaluation, paths):
        scores = {} if evaluation.task.is_detection else _image_level_scores(evaluation, weights)
        for prefix, ranking in rankings.items():
            by_iou = _mean_precisions(ranking, len(evaluation.task.names), weights)
            scores |= {f"{prefix}AP50": by_iou[:, 0], f"{prefix}AP": by_iou.mean(1)}
        for metric, values in scores.items():
            parts.setdefault(metric, []).append(values)
    return {metric: np.concatenate(values) for metric, values in parts.items()}


def _draws(evaluation: TaskEvaluation, paths: list[str]) -> Iterator[np.ndarray]:
    """Yield (DRAWS_AT_ONCE, images) counts of how often each of the evaluation's images is drawn."""
    rng = np.random.default_rng(0)
    indices = {sample.path: index for index, sample in enumerate(evaluation.samples)}
    columns = [indices[path] for path in paths]
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        weights = np.zeros((DRAWS_AT_ONCE, len(indices)), int)
        weights[:, columns] = rng.multinomial(len(paths), [1 / len(paths)] * len(paths), DRAWS_AT_ONCE)
        yield weights


def _rankings(evaluation: TaskEvaluation) -> dict[str, Ranking]:
    """Return the rankings of the boxes and of each scored field, by the prefix of their metrics."""
    sizes = [sample.size for sample in evaluation.samples]
    by_field = rank_fields(evaluation.labels, evaluation.predictions, evaluation.task, sizes, evaluation.limit)
    return {"": evaluation.ranking} | {f"{metric}_": ranking for metric, ranking in by_field.items()}


def _mean_precisions(ranking: Ranking, classes: int, weights: np.ndarray) -> np.ndarray:
    """Return (draws, IoUs) AP, averaged over the classes that each draw has labels of."""
    is_real = ~ranking.labels.ignored
    images, labels = ranking.label_images[is_real], rows_by(ranking.labels.classes[is_real], classes)
    by_class = []
    for label, rows in enumerate(rows_by(ranking.detections.classes, classes)):
        counts = weights[:, images[labels[label]]].sum(1)
        precision = interpolated_precision(ranking.outcomes[rows], counts, weights[:, ranking.images[rows]])
        by_class.append(precision.mean(-1))
    with warnings.catch_warnings(action="ignore"):  # A draw may have no labels.
        return np.nanmean(by_class, axis=0)


def _image_level_scores(evaluation: TaskEvaluation, weights: np.ndarray) -> dict[str, np.ndarray]:
    kind, draws = evaluation.description.kind(evaluation.sources[0].head), []
    for counts in weights:
        images = np.repeat(np.arange(len(counts)), counts).tolist()
        samples = [evaluation.samples[image] for image in images]
        predictions = [evaluation.predictions[image] for image in images]
        draws.append(score_task(evaluation.task, evaluation.index, samples, predictions, kind, evaluation.thresholds))
    return {metric: np.array([scores[metric] for scores in draws], float) for metric in draws[0]}
