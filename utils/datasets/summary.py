"""The table of each task that is shown before training."""

import numpy as np

from utils.datasets.catalogue import Catalogue
from utils.datasets.records import CLASS, IGNORE, TASK, Data, Sample
from utils.tables import format_table


def summarise(catalogue: Catalogue, examples: int = 1) -> str:
    data, blocks = catalogue.data, []
    for index, task in enumerate(data.tasks):
        splits = {name: samples for name, samples in (("train", data.train), ("val", data.val)) if samples}
        counts = [class_counts(data, samples, index) for samples in splits.values()]
        rows = [["images", *(sum(is_labelled(sample, index) for sample in samples) for samples in splits.values())]]
        rows += [[name, *(int(count[row]) for count in counts)] for row, name in enumerate(task.names)]
        ignored = [sum(int(_labels(sample, index)[:, IGNORE].sum()) for sample in split) for split in splits.values()]
        rows += [["(crowd or difficult)", *ignored]] if any(ignored) else []
        notes = [f"  {line}" for line in catalogue.reports[task.name].lines(examples)]
        blocks.append("\n".join([format_table([f"Task {task.name}", *splits], rows), *notes]))
    return "\n\n".join(blocks) + "\n"


def is_labelled(sample: Sample, task: int) -> bool:
    return task in sample.labelled or task in sample.attributes


def class_counts(data: Data, samples: list[Sample], task: int) -> np.ndarray:
    """Boxes, or for a classification task images, per class."""
    labels = np.concatenate([np.zeros((0, 7), np.float32), *(sample.labels for sample in samples)])
    classes = labels[(labels[:, TASK] == task) & (labels[:, IGNORE] == 0), CLASS].tolist()
    classes += [sample.attributes[task] for sample in samples if task in sample.attributes]
    return np.bincount(np.array(classes, int), minlength=len(data.tasks[task].names))


def _labels(sample: Sample, task: int) -> np.ndarray:
    return sample.labels[sample.labels[:, TASK] == task] if task in sample.labelled else sample.labels[:0]
