"""All tasks' datasets, read and joined into one list of samples for training and one for validation."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.description import Description
from models.errors import UserError
from models.instances import Instances
from utils.datasets.arguments import DataSpec, parse_data_arguments
from utils.datasets.cleaning import ClassIndex, clean_objects
from utils.datasets.details import FIELDS, DetailReader
from utils.datasets.holding_out import hold_out
from utils.datasets.paths import Finder
from utils.datasets.reading import SCORED_SPLITS, Reading, read_task
from utils.datasets.records import Data, Record, Sample, pack_objects
from utils.datasets.report import Report
from utils.images import ImageInfo, UnreadableImageError, probe_image

UNREADABLE = "unreadable image skipped"


class Catalogue:
    """Reads the datasets that `--data` names, going on past errors so that all can be shown at once.

    Attributes:
        data: the tasks and samples.
        reports: by task, what was skipped, repaired or refused.
        split: the name of the split that `data.val` holds.
        details: by task, what read its masks and keypoints, and counted those that are not used.
    """

    def __init__(
        self,
        arguments: Sequence[str | Path],
        training: bool = True,
        number_counts: Mapping[str, int] | None = None,
        *,
        split: str = "val",
        class_names: Mapping[str, Sequence[str]] | None = None,
        as_first_release: bool = False,
        details: Mapping[str, Collection[str]] | None = None,
        shows_details: bool = False,
    ) -> None:
        """Without `training` only the images of `split` are opened, and a dataset of one split is validated whole.

        Args:
            number_counts: the tasks whose whole-image labels are numbers, not classes. DEFAULT_TASK stands for all.
            class_names: a model's. Classes that it keeps apart stay apart, though they differ only in case.
            as_first_release: for a run that release 0.1.0 started. Of two formats the first is read, and each task
                holds out images on its own.
            details: for `masks` and `keypoints`, the tasks that need them; none stands for all.
            shows_details: read the other tasks' too, and only note the malformed ones.
        """
        if split not in SCORED_SPLITS:
            raise UserError(f"The split is one of {', '.join(SCORED_SPLITS)}, not '{split}'.")
        finder, counts, known = Finder(), number_counts or {}, (class_names or {}).values()
        self.spec: DataSpec = parse_data_arguments(arguments, finder, as_first_release)
        self.reports, self.split = {spec.name: Report() for spec in self.spec.tasks}, split
        self._training, self._real = training, cache(os.path.realpath)
        self._probes: dict[str, ImageInfo | UnreadableImageError] = {}
        self._samples: dict[str, dict[str, Sample]] = {"train": {}, "val": {}}
        # A name that no dataset has is one of the model's, which any of them may yet take.
        names = set(self.reports)
        users = {field: own if own and names.issuperset(own) else names for field, own in (details or {}).items()}
        self.details = {
            name: DetailReader(report, [field for field in users if name in users[field]], FIELDS * shows_details)
            for name, report in self.reports.items()
        }
        readings = []
        for spec in self.spec.tasks:
            with (report := self.reports[spec.name]).gathering():
                count = counts.get(spec.name, counts.get(DEFAULT_TASK))
                readings.append(read_task(spec, None if training else split, count, known, finder, report))
        for together in [[reading] for reading in readings] if as_first_release else [readings]:
            self._hold_out(together)
        for index, reading in enumerate(readings):
            with self.reports[reading.spec.name].gathering():
                self._add_task(index, reading)
        self._real.cache_clear()
        train, val = (list(samples.values()) for samples in self._samples.values())
        self.data = Data([reading.task for reading in readings], train, val, self.spec.overlaps)

    @classmethod
    def for_model(cls, arguments: Sequence[str | Path], model: Description, **options: Any) -> "Catalogue":
        options.setdefault("details", {field: () for own in model.riders.values() for field in own})
        return cls(arguments, number_counts=model.number_counts, class_names=model.class_names, **options)

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(error for report in self.reports.values() for error in report.errors))

    def checked(self) -> Data:
        if errors := self.errors:
            more = [f"... and {len(errors) - 5} more. train.py --check lists them all."] if len(errors) > 5 else []
            raise UserError("\n".join(errors[:5] + more))
        return self.data

    def _hold_out(self, readings: list[Reading]) -> None:
        """Give every task a validation split, and point out validation images that a task trains on."""

        def paths(records: list[Record] | None) -> dict[str, str]:
            return {self._real(record.image): os.path.basename(record.image) for record in records or ()}

        trained = {path for one in readings if one.val is not None for path in paths(one.train)}
        validated = {path for one in readings for path in paths(one.val)}
        held = hold_out([paths(one.train) for one in readings if one.val is None], trained, validated)
        for reading in readings:
            report, leaving = self.reports[reading.spec.name], held if reading.val is None else held - validated
            left = [record for record in reading.train if self._real(record.image) in leaving]
            reading.train = [record for record in reading.train if self._real(record.image) not in leaving]
            if reading.val is None:
                reading.val = left
                report.note(f"no validation split: {len(paths(left))} images held out, the same in every run")
                if unused := reading.spec.unused_val:
                    report.note("file named as a validation split not used; a data yaml can name splits", str(unused))
                elif tests := reading.spec.test:
                    report.note("test split not used; a data yaml can name it as `val:`", str(tests[0]))
                continue
            for record in left:
                report.note("training image left out, since another task holds it out", record.image)
            own = paths(reading.train)
            for path in filter(trained.__contains__, paths(reading.val)):
                whose = "the" if path in own else "another task's"
                report.note(f"validation image also in {whose} training split, which inflates the scores", path)

    def _add_task(self, index: int, reading: Reading) -> None:
        spec, task, report = reading.spec, reading.task, self.reports[reading.spec.name]
        classes = ClassIndex(task.names, report, "image" if task.classifies else "box", loose=spec.names is None)
        details = self.details[spec.name]
        task.skeleton = details.adopt(reading.find_skeleton)
        task.details = tuple(field for field in FIELDS if details.wants(field) and (task.skeleton or field == "masks"))
        counts: Counter[str] = Counter()
        for split, records in (("train", reading.train), ("val", reading.val or [])):
            for record in records:
                with report.gathering():
                    counts[split] += self._add(split, record, index, reading, classes)
        if not counts["train" if self._training else "val"] and not report.errors:
            source = (spec.train if self._training else getattr(spec, self.split) or spec.train)[0]
            causes = "".join(f"\n  {line}" for line in report.lines(examples=1))
            raise UserError(f"{source}: task '{spec.name}' has no {'labels' if task.classifies else 'boxes'}.{causes}")

    def _add(self, split: str, record: Record, index: int, reading: Reading, classes: ClassIndex) -> int:
        """Add a record to the task of this index. Returns how many labels it gave."""
        path, task, numbers, report = self._real(record.image), reading.task, reading.numbers, classes.report
        image = self._probe(path)
        if isinstance(image, UnreadableImageError):
            report.note(UNREADABLE, str(image))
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
        objects = clean_objects(record, image, classes, index, self.details[reading.spec.name])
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
