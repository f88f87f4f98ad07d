"""All tasks' datasets, read and joined into one list of samples for training and one for validation."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.description import class_key
from models.errors import UserError
from models.instances import Instances
from utils.datasets.arguments import DataSpec, parse_data_arguments
from utils.datasets.cleaning import ClassIndex, clean_objects
from utils.datasets.formats.readers import read_source
from utils.datasets.layouts import TaskSpec
from utils.datasets.number_labels import NumberParser
from utils.datasets.paths import Finder
from utils.datasets.records import Data, Listing, Record, Sample, Task, pack_objects
from utils.datasets.report import Report
from utils.images import ImageInfo, UnreadableImageError, probe_image

HELD_OUT_SHARE = 0.15


class Catalogue:
    """Reads the datasets that `--data` names, going on past errors so that all can be shown at once.

    Attributes:
        data: the tasks and samples.
        reports: by task, what was skipped, repaired or refused.
    """

    def __init__(
        self, arguments: Sequence[str | Path], training: bool = True, number_counts: Mapping[str, int] | None = None
    ) -> None:
        """Without `training` only validation images are opened, and a dataset of one split is validated whole.

        `number_counts` has the tasks whose whole-image labels are numbers, not classes. DEFAULT_TASK stands for all.
        """
        self._finder, self._training, self._number_counts = Finder(), training, number_counts or {}
        self.spec: DataSpec = parse_data_arguments(arguments, self._finder)
        self.reports = {spec.name: Report() for spec in self.spec.tasks}
        self._probes: dict[str, ImageInfo | UnreadableImageError] = {}
        self._samples: dict[str, dict[str, Sample]] = {"train": {}, "val": {}}
        self._tasks: list[Task] = []
        for spec in self.spec.tasks:
            with self.reports[spec.name].gathering():
                self._add_task(spec, self.reports[spec.name])
        train, val = (list(samples.values()) for samples in self._samples.values())
        self.data = Data(self._tasks, train, val, self.spec.overlaps)

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(error for report in self.reports.values() for error in report.errors))

    def checked(self) -> Data:
        if errors := self.errors:
            more = [f"... and {len(errors) - 5} more. train.py --check lists them all."] if len(errors) > 5 else []
            raise UserError("\n".join(errors[:5] + more))
        return self.data

    def _add_task(self, spec: TaskSpec, report: Report) -> None:
        if self._training and not spec.train:
            raise UserError(f"Task '{spec.name}' has no training split, only {spec.val[0]}.")
        train = [read_source(path, spec, self._finder, report) for path in spec.train if self._training or not spec.val]
        val = [read_source(path, spec, self._finder, report) for path in spec.val]
        if len({listing.classifies for listing in train + val}) > 1:
            raise UserError(f"Task '{spec.name}' mixes boxes and whole-image labels. Make them two tasks.")
        task, numbers = Task(spec.name, [], (train + val)[0].classifies, spec.weight), None
        if task.classifies and (count := self._number_counts.get(spec.name, self._number_counts.get(DEFAULT_TASK))):
            task.names, task.numeric = list(map(str, range(count))), True
            numbers = NumberParser(_named_records(train + val), count)
        else:
            task.names = spec.names or _class_names(train + val)
        for name, count in Counter(task.names).items():
            if count > 1:
                report.note("class name listed twice; its ids count as the first", name)
        for listing in val or train:
            task.category_ids |= listing.category_ids
        self._tasks.append(task)

        splits = {"train": _named_records(train), "val": _named_records(val)}
        if not self._training and not val:
            splits = {"val": splits["train"]}
        elif not val:
            splits = _hold_out(splits["train"])
            report.note(f"no validation split: {len(splits['val'])} images held out, the same in every run")
        classes = ClassIndex(task.names, report, "image" if task.classifies else "box", loose=spec.names is None)
        counts = self._add_splits(splits, classes, numbers)
        main = "train" if self._training else "val"
        if not counts[main] and not report.errors:
            source = (spec.train if self._training else spec.val or spec.train)[0]
            causes = "".join(f"\n  {line}" for line in report.lines(examples=1))
            raise UserError(f"{source}: task '{spec.name}' has no {'labels' if task.classifies else 'boxes'}.{causes}")

    def _add_splits(
        self, splits: dict[str, list[Record]], classes: ClassIndex, numbers: NumberParser | None
    ) -> Counter[str]:
        """Add the training records, then the validation ones. Returns how many labels each split gave."""
        counts: Counter[str] = Counter()
        trained: set[str] = set()
        report = classes.report
        for split, records in splits.items():
            for record in records:
                path = os.path.realpath(record.image)
                with report.gathering():
                    counts[split] += self._add(split, record, path, classes, numbers)
                if split == "train":
                    trained.add(path)
                elif path in trained:
                    report.note("validation image also in the training split, which inflates the scores", record.image)
        return counts

    def _add(self, split: str, record: Record, path: str, classes: ClassIndex, numbers: NumberParser | None) -> int:
        """Add a record, whose image's real path is `path`, to the newest task. Returns how many labels it gave."""
        index, task, report = len(self._tasks) - 1, self._tasks[-1], classes.report
        image = self._probe(path)
        if isinstance(image, UnreadableImageError):
            report.note("unreadable image skipped", str(image))
            return 0
        attribute: int | np.ndarray | None = None
        if record.attribute is not None:
            attribute = numbers.parse(record) if numbers else classes.find(record.attribute, record.origin)
        if task.classifies and attribute is None:
            return 0
        sample = self._samples[split].get(path) or Sample(path, image.size, np.zeros((0, 7), np.float32), (), {})
        self._samples[split][path] = sample
        if attribute is not None:
            if not np.array_equal(sample.attributes.setdefault(index, attribute), attribute):
                report.errors.append(f"{record.origin}: {record.image} already has another label for '{task.name}'.")
            return 1
        if split == "val" and record.image_id is not None:
            task.image_ids[path] = record.image_id
        objects = clean_objects(record, image, classes, index)
        sample.objects = Instances.join([sample.objects, objects]) if sample.labelled else objects
        if index in sample.labelled:
            report.note("image listed twice, its boxes joined", record.image)
            sample.objects = sample.objects[np.unique(pack_objects(sample.objects), axis=0, return_index=True)[1]]
        else:
            sample.labelled += (index,)
        return len(objects) - int(objects.ignored.sum())

    def _probe(self, path: str) -> ImageInfo | UnreadableImageError:
        if path not in self._probes:
            try:
                self._probes[path] = probe_image(path)
            except UnreadableImageError as error:
                self._probes[path] = error
        return self._probes[path]


def _named_records(listings: Sequence[Listing]) -> list[Record]:
    """The records, with YOLO's class ids replaced by names."""
    for listing in listings:
        for record in listing.records if listing.names else ():
            record.boxes = [
                box._replace(label=listing.names[box.label]) if listing.names and isinstance(box.label, int) else box
                for box in record.boxes
            ]
    return [record for listing in listings for record in listing.records]


def _class_names(listings: Sequence[Listing]) -> list[str]:
    """The declared classes in order, then those that only the labels name, each in its commonest spelling."""
    names = list(next((listing.names for listing in listings if listing.names), []))
    names += dict.fromkeys(name for listing in listings for name in listing.names or () if name not in names)
    records = [record for listing in listings if not listing.names for record in listing.records]
    labels = Counter(box.label for record in records for box in record.boxes)
    labels.update(record.attribute for record in records if record.attribute is not None)
    ids = [label for label in labels if isinstance(label, int)]
    spellings = {class_key(str(label)): str(label) for label, _ in reversed(labels.most_common()) if label not in ids}
    declared = set(map(class_key, names))
    numbered = [str(number) for number in range(max(ids, default=-1) + 1)]
    return names + numbered + [spellings[key] for key in sorted(spellings) if key not in declared]


def _hold_out(records: list[Record]) -> dict[str, list[Record]]:
    """Split by a hash of each file's name, which holds when the dataset moves and agrees between tasks."""
    keys = [hashlib.sha256(os.fsencode(os.path.basename(record.image))).digest() for record in records]
    ranked = sorted(set(keys))
    held = set(ranked[: min(max(round(len(ranked) * HELD_OUT_SHARE), 1), len(ranked) - 1)])
    return {
        "train": [record for record, key in zip(records, keys, strict=True) if key not in held],
        "val": [record for record, key in zip(records, keys, strict=True) if key in held],
    }
