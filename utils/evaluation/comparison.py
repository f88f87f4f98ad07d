"""Whether one model is better than another, by a paired bootstrap over the images."""

import math
import warnings
from collections.abc import Iterator, Sequence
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
    """Every model gets the same draws of the images that all were scored on."""
    rows = []
    for studies in zip(*models.values(), strict=True):
        paths = sorted(set.intersection(*({sample.path for sample in study.samples} for study in studies)))
        drawn = [_drawn_scores(study, paths) if len(paths) >= MIN_IMAGES else {} for study in studies]
        for metric in dict.fromkeys(name for study in studies for name in study.scores):
            having = [own for own in zip(models, studies, drawn, strict=True) if metric in own[1].scores]
            (name, first, base), *others = having
            rows.append(Difference(first.task.name, metric, name, first.scores[metric]))
            for name, study, own in others:
                gaps = own[metric] - base[metric] if metric in own else np.zeros(0)
                interval = np.nanpercentile(gaps, [2.5, 97.5]).tolist() if np.isfinite(gaps).any() else []
                score = study.scores[metric]
                rows.append(Difference(study.task.name, metric, name, score, score - first.scores[metric], *interval))
    return rows


def comparison_cells(rows: Sequence[Difference]) -> list[list[str]]:
    """Task, metric, model, score, difference, interval and verdict, as text."""
    cells = []
    for row in rows:
        form = ".1f" if abs(row.score) >= 1 or not row.score else ".3f"
        difference = "" if math.isnan(row.difference) else f"{row.difference:+{form}}"
        interval = "" if math.isnan(row.low) else f"{row.low:+{form}} to {row.high:+{form}}"
        cells.append(
            [*row[:3], "-" if math.isnan(row.score) else f"{row.score:{form}}", difference, interval, row.verdict]
        )
    return cells


def format_comparison(rows: Sequence[Difference]) -> str:
    return format_table([*COLUMNS[:5], "95% interval", ""], comparison_cells(rows))


def _drawn_scores(study: TaskEvaluation, paths: list[str]) -> dict[str, np.ndarray]:
    """(DRAWS,) for each metric."""
    parts: dict[str, list[np.ndarray]] = {}
    rankings = {} if not study.task.is_detection else _rankings(study)
    for weights in _draws(study, paths):
        scores = _whole_image_scores(study, weights) if not study.task.is_detection else {}
        for prefix, ranking in rankings.items():
            by_iou = _mean_precisions(ranking, len(study.task.names), weights)
            scores |= {f"{prefix}AP50": by_iou[:, 0], f"{prefix}AP": by_iou.mean(1)}
        for metric, values in scores.items():
            parts.setdefault(metric, []).append(values)
    return {metric: np.concatenate(own) for metric, own in parts.items()}


def _draws(study: TaskEvaluation, paths: list[str]) -> Iterator[np.ndarray]:
    """(DRAWS_AT_ONCE, the study's images): how often each was drawn."""
    rng, places = np.random.default_rng(0), {sample.path: place for place, sample in enumerate(study.samples)}
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        weights = np.zeros((DRAWS_AT_ONCE, len(places)), int)
        weights[:, [places[path] for path in paths]] = rng.multinomial(
            len(paths), [1 / len(paths)] * len(paths), DRAWS_AT_ONCE
        )
        yield weights


def _rankings(study: TaskEvaluation) -> dict[str, Ranking]:
    """By the prefix of their metrics."""
    sizes = [sample.size for sample in study.samples]
    by_field = rank_fields(study.truths, study.found, study.task, sizes, study.most)
    return {"": study.ranking} | {f"{metric}_": ranking for metric, ranking in by_field.items()}


def _mean_precisions(ranking: Ranking, classes: int, weights: np.ndarray) -> np.ndarray:
    """(draws, IoUs), over the classes that each draw has labels of."""
    is_real = ~ranking.labels.ignored
    images, labels = ranking.label_images[is_real], rows_by(ranking.labels.classes[is_real], classes)
    by_class = [
        interpolated_precision(
            ranking.outcomes[rows], weights[:, images[own]].sum(1), weights[:, ranking.images[rows]]
        ).mean(-1)
        for rows, own in zip(rows_by(ranking.found.classes, classes), labels, strict=True)
    ]
    with warnings.catch_warnings(action="ignore"):  # Of a draw without labels.
        return np.nanmean(by_class, axis=0)


def _whole_image_scores(study: TaskEvaluation, weights: np.ndarray) -> dict[str, np.ndarray]:
    kind, draws = study.description.kind(study.sources[0].head), []
    for counts in weights:
        images = np.repeat(np.arange(len(counts)), counts).tolist()
        samples, predictions = [study.samples[image] for image in images], [study.found[image] for image in images]
        draws.append(score_task(study.task, study.index, samples, predictions, kind, study.thresholds))
    return {metric: np.array([own[metric] for own in draws], float) for metric in draws[0]}
