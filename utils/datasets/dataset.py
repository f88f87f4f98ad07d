"""All tasks' datasets, read and joined into one list of samples for training and one for validation."""

import inspect
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from models.cfg.task_names import DEFAULT_TASK
from models.class_names import kept_apart
from models.errors import UserError
from models.file_watch import Watch, note_file, watching
from models.files import read_text
from models.graph.description import Description
from models.heads.targets import DEFAULT_SECTIONS
from models.parsing import parse_number
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.arguments import DataSpec, parse_data_arguments, split_argument
from utils.datasets.cleaning import ClassIndex, clean_rows
from utils.datasets.discovery.paths import Finder, real_paths
from utils.datasets.fields import FieldReader, branch_fields, fill_polygons
from utils.datasets.formats.readers import FORMATS, READERS
from utils.datasets.holding_out import Holdout, leave_out_trained
from utils.datasets.index.cache import first_process_first, gc_paused, index_path, load_index, save_index
from utils.datasets.index.probing import Pixels, Prober
from utils.datasets.reading import SCORED_SPLITS, Reading, read_task
from utils.datasets.records import IGNORE, NO_OBJECTS, Data, Record, Sample, pack_objects, unpack_objects
from utils.datasets.report import Report, progress
from utils.images import ImageInfo, UnreadableImageError
from utils.labels.label_type import LABEL_TYPES, Annotation, Task
from utils.short_paths import dataset_folders, short_paths

UNREADABLE = "unreadable image skipped"
IMAGES_WORTH_AN_INDEX = 2000
# In a task of more images, reading the fields that nothing uses would take longer than all the rest.
MAX_IMAGES_WITH_SHOWN_FIELDS = 20_000


class Datasets:
    """Reads the datasets that `--data` names, going on past errors so that all can be shown at once.

    Attributes:
        data: the tasks and samples.
        reports: by task, what was skipped, repaired or refused.
        split: the name of the split that `data.val` holds.
        field_readers: by task, what read its objects' fields, and counted those that are not used.
    """

    def __init__(
        self,
        arguments: Sequence[str | Path],
        training: bool = True,
        heads: Mapping[str, tuple[str, int]] | None = None,
        *,
        split: str = "val",
        class_names: Mapping[str, Sequence[str]] | None = None,
        fields: Mapping[str, Collection[str]] | None = None,
        shows_fields: bool = False,
        for_scores: bool = False,
        trained_on: Set[bytes] = frozenset(),
        scores_whole: bool = False,
        as_written: bool = False,
        pixels: dict[str, Pixels] | None = None,
    ) -> None:
        """Read the datasets. Without `training`, only `split` is kept.

        Args:
            heads: by task, its head's label type and number of classes. DEFAULT_TASK stands for all other tasks.
            class_names: a model's, by task. Names that it keeps apart stay apart, even if they differ only in case.
            fields: for each field that is read only on request, the tasks that need it; none stands for all.
            shows_fields: read the other tasks' fields too, and only note the malformed ones. A very large
                task is left out.
            for_scores: leave the training images, and copies of them, out of `split`. Of a dataset without a
                validation split, that leaves the images that training holds out.
            trained_on: hashes of the images that a model was trained on, which `for_scores` leaves out too. A run
                holds out other images, as far as there are any.
            scores_whole: score all the other images of a dataset without a validation split, and hold none out.
            as_written: give no object a field that its file does not state, as corners from its polygon or its box.
            pixels: gains the hashes of the images that other cores can decode while the labels are read.
        """
        if split not in SCORED_SPLITS:
            raise UserError(f"The split is one of {', '.join(SCORED_SPLITS)}, not '{split}'.")
        self.split, self._training, self._for_scores = split, training, for_scores and split != "train"
        self._scores_whole, self._as_written = scores_whole, as_written
        known = list((class_names or {}).values())
        heads = dict(heads or {})
        asked = {field: sorted(tasks) for field, tasks in (fields or {}).items()}
        # Heads that read a dataset as it would be read anyway are left out, so that other models share its index.
        special = {task: head[0] not in DEFAULT_SECTIONS and head for task, head in heads.items()}
        reading = training, split, self._for_scores, scores_whole, shows_fields, as_written
        options = reading, any(special.values()) and special, sorted(kept_apart(*known)), asked
        sources = [(name, path.absolute()) for name, path in map(split_argument, arguments)]
        self._arguments = [path for _, path in sources]
        key = sources, os.getcwd(), options, sorted([*READERS.added, *FIELDS.added])

        def read(avoided: Set[bytes]) -> None:
            index, self._prober, watch = index_path((key, sorted(avoided), __file__)), Prober(pixels), Watch()
            with first_process_first(index), gc_paused(), closing(self._prober), watching(watch):
                if not self._load(index):
                    self._real_path = real_paths()
                    finder = Finder(lambda images: self._prober.expect(map(self._real_path, images)))
                    self.spec: DataSpec = parse_data_arguments(arguments, finder)
                    self.reports: dict[str, Report] = {spec.name: Report() for spec in self.spec.tasks}
                    self.field_readers = _field_readers(self.reports, asked, shows_fields, not as_written)
                    self._read(heads, known, finder, avoided)
                    self._save(index, watch)
            del self._prober

        # The first reading does not depend on the model, so that its index serves a resumed run too.
        read(frozenset())
        if training and self._for_scores and not trained_on.isdisjoint(self._held_out):
            read(trained_on)
        if self._for_scores:  # After the index is saved, since other models share it.
            leave_out_trained(self.data, trained_on, self.reports, needs_scores=not training)

    @classmethod
    def for_model(cls, arguments: Sequence[str | Path], model: Description, **options: Any) -> "Datasets":
        """Read the datasets with the label types, class names and fields that a model's heads need."""
        options.setdefault("fields", {field: () for task in model.tasks for field in model.predicted_fields(task)})
        options.setdefault("trained_on", model.trained_on)
        return cls(arguments, heads=model.head_labels, class_names=model.class_names, **options)

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(error for report in self.reports.values() for error in report.errors))

    def checked(self) -> Data:
        """Return the data, or raise `UserError` with the first five errors."""
        if errors := self.errors:
            more = [f"... and {len(errors) - 5} more. train.py --check lists them all."] if len(errors) > 5 else []
            raise UserError("\n".join(errors[:5] + more))
        return self.data

    def _load(self, index: Path) -> bool:
        """Load the cached index and return True, unless it is stale or an image that it skipped has become readable."""
        contents = load_index(index)
        if contents is None or any(isinstance(self._prober.probe(path), ImageInfo) for path in contents[0]):
            return False
        _, self.spec, self.reports, self.field_readers, self.data, self._held_out = contents
        return True

    def _save(self, index: Path, watch: Watch) -> None:
        """Cache a large dataset's index, unless a plugin read it: a plugin may depend on files that are not watched."""
        is_built_in = all(name in FORMATS for task in self.data.tasks for name in task.formats)
        is_built_in &= not any(task.labels in LABEL_TYPES.added for task in self.data.tasks) and not FIELDS.added
        if len(self._prober.found) < IMAGES_WORTH_AN_INDEX or self.errors or not is_built_in or not watch.is_settled:
            return
        # A change to the reading code must also invalidate the index.
        packages = {Path(inspect.getfile(kind)).parent for kind in (Datasets, Task, *map(type, FIELDS.values()))}
        helpers = [Path(inspect.getfile(used)) for used in (ImageInfo, Instances, kept_apart, parse_number, read_text)]
        for source in [*(path for package in packages for path in package.rglob("*.py")), *helpers]:
            note_file(source)
        unreadable = [path for path, image in self._prober.found.items() if not isinstance(image, ImageInfo)]
        save_index(index, watch, (unreadable, self.spec, self.reports, self.field_readers, self.data, self._held_out))

    def _read(
        self,
        heads: Mapping[str, tuple[str, int]],
        known: Collection[Sequence[str]],
        finder: Finder,
        avoided: Set[bytes],
    ) -> None:
        readings = []
        self._samples: dict[str, dict[str, Sample]] = {"train": {}, "val": {}}
        for spec in self.spec.tasks:
            with (report := self.reports[spec.name]).gathering():
                head = heads.get(spec.name, heads.get(DEFAULT_TASK))
                readings.append(read_task(spec, None if self._training else self.split, head, known, finder, report))
        finder.expect(record.image for reading in readings for record in reading.train + (reading.val or []))
        holdout = Holdout(readings, self.reports, self._real_path, avoided)
        if not self._for_scores:
            holdout.hold_out(keeps_labels=True)
        elif self._training:
            holdout.split_for_training()
        else:
            holdout.split_for_scoring(self.split, known, self._scores_whole)
        for index, reading in enumerate(readings):
            with self.reports[reading.spec.name].gathering():
                self._add_task(index, reading)
        train, val = (list(samples.values()) for samples in self._samples.values())
        for sample in progress(train + val, "Hashing images") if self._for_scores else ():
            sample.image_hash = holdout.image_hash(sample.path)
        self._held_out = {sample.image_hash for sample in val if sample.path in holdout.held}
        self.data = Data([reading.task for reading in readings], train, val, self.spec.overlaps)
        if not self._as_written:
            fill_polygons(self.data)
        del self._real_path, self._samples

    def _add_task(self, index: int, reading: Reading) -> None:
        spec, task = reading.spec, reading.task
        report = self.reports[spec.name]
        unit = "box" if task.label_type.reads_boxes else "image"
        classes = ClassIndex(reading.names, report, unit, loose=spec.names is None)
        if task.is_detection:
            fields = self.field_readers[spec.name]
            if fields.shown and len(reading.train) + len(reading.val or []) > MAX_IMAGES_WITH_SHOWN_FIELDS:
                fields.shown, fields.is_too_large_to_show = (), True
            fields.describe(spec.name, reading.listings, spec.descriptions)
            task.fields = dict(fields.fields)
        folders = dataset_folders(self._arguments, spec.train + spec.val + spec.test)
        names = short_paths((record.image for record in reading.val or []), folders)
        task.image_names = {self._real_path(image): name for image, name in names.items()}
        counts: Counter[str] = Counter()
        for split, records in (("train", reading.train), ("val", reading.val or [])):
            for record in progress(records, f"Checking the images of {spec.name}"):
                with report.gathering():
                    counts[split] += self._add(split, record, index, task, classes)
        if not counts["train" if self._training else "val"] and not report.errors:
            source = (spec.train if self._training else getattr(spec, self.split) or spec.train)[0]
            causes = "".join(f"\n  {line}" for line in report.lines(examples=1))
            missing = "boxes" if task.is_detection else "labels"
            raise UserError(f"{source}: task '{spec.name}' has no {missing}.{causes}")

    def _add(self, split: str, record: Record, index: int, task: Task, classes: ClassIndex) -> int:
        """Add a record to the sample of its image, for the task of this index. Returns how many labels it gave."""
        path = self._real_path(record.image)
        image = self._prober.probe(path)
        if isinstance(image, UnreadableImageError):
            classes.report.note(UNREADABLE, str(image))
            return 0
        sample = self._samples[split].get(path) or Sample(path, image.size, np.zeros((0, 7), np.float32), (), {})
        if split == "val" and record.image_id is not None:
            task.image_ids[path] = record.image_id
        add = self._add_objects if task.is_detection else self._add_image_label
        count = add(sample, record, image, index, task, classes)
        if sample.is_labelled(index):
            self._samples[split][path] = sample
        return count

    def _add_image_label(
        self, sample: Sample, record: Record, image: ImageInfo, index: int, task: Task, classes: ClassIndex
    ) -> int:
        if task.label_type.reads_boxes:
            rows, _ = clean_rows(record, image, classes, index, FieldReader(classes.report))
            objects = unpack_objects(rows).scaled(image.size)
        elif record.attribute is None and record.label is None:
            return 0
        else:
            objects = NO_OBJECTS
        find_class = partial(classes.find, origin=record.origin)
        text = record.attribute or ""
        annotation = Annotation(sample.path, image.size, record.origin, text, objects, find_class, record.label)
        if (label := task.label_type.read(annotation, task)) is None:
            return 0
        if not np.array_equal(sample.image_labels.setdefault(index, label), label):
            problem = f"{record.image} already has another label for '{task.name}'."
            classes.report.errors.append(f"{record.origin}: {problem}")
        return 1

    def _add_objects(
        self, sample: Sample, record: Record, image: ImageInfo, index: int, task: Task, classes: ClassIndex
    ) -> int:
        rows, fields = clean_rows(record, image, classes, index, self.field_readers[task.name])
        if sample.labelled:
            sample.objects = Instances.join([sample.objects, unpack_objects(rows).replace(**fields)])
        else:
            sample.labels, sample.fields = rows, fields or None
        if index in sample.labelled:
            classes.report.note("image listed twice, its boxes joined", record.image)
            sample.objects = sample.objects[np.unique(pack_objects(sample.objects), axis=0, return_index=True)[1]]
        else:
            sample.labelled += (index,)
        return len(rows) - int(np.count_nonzero(rows[:, IGNORE]))


def _field_readers(
    reports: Mapping[str, Report], asked: Mapping[str, list[str]], shows: bool, derives: bool
) -> dict[str, FieldReader]:
    # A task name that no dataset has is a head's. Any dataset may yet be given to that head, so all read the field.
    users = {field: tasks if tasks and reports.keys() >= set(tasks) else reports for field, tasks in asked.items()}
    return {
        name: FieldReader(
            report, [field for field in users if name in users[field]], branch_fields() if shows else (), derives
        )
        for name, report in reports.items()
    }
