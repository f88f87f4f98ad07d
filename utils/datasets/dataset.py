"""All tasks' datasets, read and joined into one list of samples for training and one for validation."""

import inspect
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.class_names import kept_apart
from models.errors import UserError
from models.file_watch import Watch, note_file, watching
from models.files import read_text
from models.graph.description import Description
from models.structures.instances import Instances
from utils.datasets.arguments import DataSpec, parse_data_arguments, split_argument
from utils.datasets.cleaning import ClassIndex, clean_rows
from utils.datasets.discovery.paths import Finder, real_paths
from utils.datasets.fields import FIELDS, DetailReader
from utils.datasets.formats.readers import FORMATS, READERS
from utils.datasets.index.cache import after_the_first, index_path, load_index, save_index, without_collection
from utils.datasets.index.probing import Prober
from utils.datasets.reading import SCORED_SPLITS, Reading, hold_out, read_task
from utils.datasets.records import IGNORE, Data, Record, Sample, pack_objects, unpack_objects
from utils.datasets.report import Report, progress
from utils.images import ImageInfo, UnreadableImageError

UNREADABLE = "unreadable image skipped"
IMAGES_WORTH_AN_INDEX = 2000


class Datasets:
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
        counts, known, watch = number_counts or {}, list((class_names or {}).values()), Watch()
        self.split, self._training, self._prober = split, training, Prober()
        asked = {field: sorted(tasks) for field, tasks in (details or {}).items()}
        options = training, counts, split, sorted(kept_apart(*known)), as_first_release, asked, shows_details
        sources = [(name, path.absolute()) for name, path in map(split_argument, arguments)]
        index = index_path((sources, os.getcwd(), options, sorted(READERS.added), __file__))
        with after_the_first(index), without_collection(), closing(self._prober), watching(watch):
            if not self._load(index):
                self._real = real_paths()
                finder = Finder(lambda images: self._prober.expect(map(self._real, images)))
                self.spec: DataSpec = parse_data_arguments(arguments, finder, as_first_release)
                self.reports = {spec.name: Report() for spec in self.spec.tasks}
                self.details = _detail_readers(self.reports, asked, shows_details)
                self._read(counts, known, finder, as_first_release)
                self._save(index, watch)
        del self._prober

    @classmethod
    def for_model(cls, arguments: Sequence[str | Path], model: Description, **options: Any) -> "Datasets":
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

    def _load(self, index: Path) -> bool:
        """An image that could not be read is tried again, since the fault may have been the disk's."""
        contents = load_index(index)
        if contents is None or any(isinstance(self._prober.probe(path), ImageInfo) for path in contents[0]):
            return False
        _, self.spec, self.reports, self.details, self.data = contents
        return True

    def _save(self, index: Path, watch: Watch) -> None:
        """A user's reader may look at anything, so what it lists is not kept."""
        is_built_in = all(name in FORMATS for task in self.data.tasks for name in task.formats)
        if len(self._prober.found) < IMAGES_WORTH_AN_INDEX or self.errors or not is_built_in or not watch.is_settled:
            return
        # Other code may read the same files otherwise.
        helpers = [Path(inspect.getfile(used)) for used in (ImageInfo, kept_apart, read_text)]
        for source in [*Path(__file__).parent.rglob("*.py"), *helpers]:
            note_file(source)
        unreadable = [path for path, image in self._prober.found.items() if not isinstance(image, ImageInfo)]
        save_index(index, watch, (unreadable, self.spec, self.reports, self.details, self.data))

    def _read(self, counts: Mapping[str, int], known: Collection[Sequence[str]], finder: Finder, is_old: bool) -> None:
        readings = []
        self._samples: dict[str, dict[str, Sample]] = {"train": {}, "val": {}}
        for spec in self.spec.tasks:
            with (report := self.reports[spec.name]).gathering():
                count = counts.get(spec.name, counts.get(DEFAULT_TASK))
                readings.append(read_task(spec, None if self._training else self.split, count, known, finder, report))
        finder.expect(record.image for one in readings for record in one.train + (one.val or []))
        for together in [[reading] for reading in readings] if is_old else [readings]:
            self._hold_out(together)
        for index, reading in enumerate(readings):
            with self.reports[reading.spec.name].gathering():
                self._add_task(index, reading)
        train, val = (list(samples.values()) for samples in self._samples.values())
        self.data = Data([reading.task for reading in readings], train, val, self.spec.overlaps)
        del self._real, self._samples

    def _hold_out(self, readings: list[Reading]) -> None:
        """Give every task a validation split, and point out validation images that a task trains on."""

        def paths(records: list[Record] | None) -> dict[str, str]:
            return {self._real(record.image): os.path.basename(record.image) for record in records or ()}

        trained = {self._real(record.image) for one in readings if one.val is not None for record in one.train}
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
            own = {self._real(record.image) for record in reading.train}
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
            for record in progress(records, f"Checking the images of {spec.name}"):
                with report.gathering():
                    counts[split] += self._add(split, record, index, reading, classes)
        if not counts["train" if self._training else "val"] and not report.errors:
            source = (spec.train if self._training else getattr(spec, self.split) or spec.train)[0]
            causes = "".join(f"\n  {line}" for line in report.lines(examples=1))
            raise UserError(f"{source}: task '{spec.name}' has no {'labels' if task.classifies else 'boxes'}.{causes}")

    def _add(self, split: str, record: Record, index: int, reading: Reading, classes: ClassIndex) -> int:
        """Add a record to the task of this index. Returns how many labels it gave."""
        path, task, numbers, report = self._real(record.image), reading.task, reading.numbers, classes.report
        image = self._prober.probe(path)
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
        rows, fields = clean_rows(record, image, classes, index, self.details[reading.spec.name])
        if sample.labelled:
            sample.objects = Instances.join([sample.objects, unpack_objects(rows).replace(**fields)])
        else:
            sample.labels, sample.details = rows, fields or None
        if index in sample.labelled:
            report.note("image listed twice, its boxes joined", record.image)
            sample.objects = sample.objects[np.unique(pack_objects(sample.objects), axis=0, return_index=True)[1]]
        else:
            sample.labelled += (index,)
        return len(rows) - int(np.count_nonzero(rows[:, IGNORE]))


def _detail_readers(
    reports: Mapping[str, Report], asked: Mapping[str, list[str]], shows: bool
) -> dict[str, DetailReader]:
    # A name that no dataset has is one of the model's, which any of them may yet take.
    users = {field: own if own and reports.keys() >= set(own) else reports for field, own in asked.items()}
    return {
        name: DetailReader(report, [field for field in users if name in users[field]], FIELDS * shows)
        for name, report in reports.items()
    }
