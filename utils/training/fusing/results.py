"""What fusing reports: agreement, cost, and scores on labelled data before and after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from models.darknet import Darknet
from models.graph.description import Description
from models.weights.loading import load_model
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data
from utils.evaluation.class_matching import find_sources, score_sources
from utils.inference.backends.torch import TorchBackend
from utils.metrics.scores import Scores
from utils.tables import format_table
from utils.training.distributed.ranks import Ranks
from utils.training.teaching.teacher import Teacher


@dataclass(frozen=True)
class FusedModel:
    """The result of `fuse`.

    Attributes:
        path: the checkpoint.
        teachers: by task, the name of its teacher's file.
        agreement: by task, its scores against its teacher's predictions on the held-out images.
        scores, teacher_scores: by dataset, those of the fused model and of the teacher.
        scored_by: by dataset, the task that was scored on it.
        flops, flops_apart: for one image, of the fused model, and of all the models one after another.
        rare_classes: by task, those that the images hardly show, and so could not teach.
    """

    path: Path
    teachers: dict[str, str]
    agreement: dict[str, Scores]
    scores: dict[str, Scores]
    teacher_scores: dict[str, Scores]
    scored_by: dict[str, str]
    flops: int
    flops_apart: int
    rare_classes: dict[str, list[str]] = field(repr=False)

    @cached_property
    def model(self) -> Darknet:
        """The model at `path`, on the CPU."""
        return load_model(self.path)

    def __str__(self) -> str:
        rows: list[list[object]] = []
        for task, teacher in self.teachers.items():
            agreement: Mapping[str, float] = self.agreement.get(task, {})
            for dataset in [name for name, head in self.scored_by.items() if head == task] or [""]:
                columns = [agreement, *(each.get(dataset, {}) for each in (self.teacher_scores, self.scores))]
                for metric in dict.fromkeys(metric for column in columns for metric in column) or ["-"]:
                    agrees, *on_data = (column.get(metric, "-") for column in columns)
                    rows.append([task, teacher, metric, agrees, *([dataset or "-", *on_data] if self.scores else [])])
        header = ["task", "teacher", "score", "agreement", *(["dataset", "before", "after"] if self.scores else [])]
        cost = (
            f"Cost: {self.flops / 1e6:,.0f} MFLOPs, which is {self.flops / self.flops_apart:.2f} x the "
            f"{self.flops_apart / 1e6:,.0f} of the models apart, each at the input size that it taught at."
        )
        lines = [format_table(header, rows), "", cost]
        for task in (task for task in self.teachers if task not in self.agreement):
            lines.append(f"{task} has no agreement, since its teacher finds nothing in the held-out images.")
        for task, names in self.rare_classes.items():
            lines += (
                [f"These classes of {task} are too rare in the images to be taught: {', '.join(names)}."]
                if names
                else []
            )
        return "\n".join(lines)


@dataclass
class Scoring:
    """The datasets of `--data`, and by each one's name the task that is scored on it."""

    data: Data
    tasks: dict[str, str]

    @classmethod
    def read(cls, arguments: Sequence[str], teachers: Sequence[Teacher]) -> "Scoring":
        """Read the datasets before training, so that a mistake costs nothing and their images are left out of it."""
        sources = {teacher.task: (teacher.model.description, teacher.head) for teacher in teachers}
        fused = Description(
            teachers[0].model.description.preprocessing,
            {task: model.class_names[head] for task, (model, head) in sources.items()},
            {task: model.kinds[head] for task, (model, head) in sources.items()},
            {task: model.options[head] for task, (model, head) in sources.items()},
            {task: model.branches[head] for task, (model, head) in sources.items() if head in model.branches},
            frozenset().union(*(model.trained_on for model, _ in sources.values())),
        )
        data = Datasets.for_model(arguments, fused, training=False, for_scores=True).checked()
        return cls(data, {task.name: find_sources(task, fused)[0].head for task in data.tasks})

    def score(
        self, model: Darknet, teachers: Sequence[Teacher], ranks: Ranks
    ) -> tuple[dict[str, Scores], dict[str, Scores]]:
        """Return, by dataset, the scores of the fused model and those of its teachers."""
        student, description = TorchBackend(model, [ranks.device]), model.description
        after: dict[str, Scores] = {}
        before: dict[str, Scores] = {}
        for index, task in enumerate(self.data.tasks):
            (teacher,) = (each for each in teachers if each.task == self.tasks[task.name])
            data = replace(self.data, val=[sample for sample in self.data.val if sample.is_labelled(index)])
            (source,) = find_sources(replace(task, name=teacher.task), description)
            after |= score_sources(student, description.preprocessing, data, {task.name: [source]})[0]
            of_teacher = {task.name: [source._replace(head=teacher.head)]}
            before |= score_sources(teacher.model.backend, teacher.preprocessing(description), data, of_teacher)[0]
        return after, before
