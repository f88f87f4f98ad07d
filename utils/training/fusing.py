"""`multiyolo.fuse`: several models and unlabelled images in, one model out.

Fusing is a training run without datasets. The student starts as the first model, and every head has a teacher.
"""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from models.cfg.task_names import check_task_name
from models.darknet import Darknet
from models.defaults import FUSING_STEPS
from models.errors import UserError, did_you_mean
from models.files import refuse_existing, write_text
from models.graph.description import Description
from models.plugins import Plugin, load_plugins
from models.surgery.costs import count_flops
from models.surgery.extracting import rename_tasks
from models.weights.checkpoint import save_checkpoint
from models.weights.loading import lacks_class_names, load_model
from models.weights.model_files import locate_model
from utils.console import INTERRUPTED, shown_log
from utils.datasets.arguments import DataArgument, as_arguments, split_argument
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data
from utils.evaluation.class_matching import find_sources, score_sources
from utils.hardware import device_text
from utils.inference.backends.torch import TorchBackend
from utils.metrics.scores import Scores
from utils.tables import format_table
from utils.training.api import File, Models, as_call, given_settings, named_models
from utils.training.distributed.rank_calls import call_on_ranks
from utils.training.distributed.ranks import Ranks
from utils.training.request import Request, train_on_rank
from utils.training.run.provenance import first_launch
from utils.training.run.state import CHANGEABLE_ON_RESUME
from utils.training.setup.model import ModelChoice
from utils.training.setup.teachers import task_name
from utils.training.teaching.agreement import agreement_name
from utils.training.teaching.teacher import FrozenModel, Teacher

log = logging.getLogger("multiyolo")

# The first model's trunk must also learn the others' features, so it moves faster than one that is only kept.
DEFAULTS = {"kept_lr_factor": 0.6}
MIN_EPOCH_STEPS = 200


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
        ratio, fused, apart = self.flops / self.flops_apart, self.flops / 1e6, self.flops_apart / 1e6
        lines = [
            format_table(header, rows),
            "",
            f"Cost: {fused:,.0f} MFLOPs, {ratio:.2f} x the {apart:,.0f} of the models apart.",
        ]
        for task, names in self.rare_classes.items():
            lines += [f"The images could not teach these classes of {task}: {', '.join(names)}."] if names else []
        return "\n".join(lines)


@shown_log()
def fuse(
    models: Models,
    unlabelled: DataArgument,
    out: File,
    *,
    data: DataArgument = (),
    steps: int = FUSING_STEPS,
    branch_at: str | int | None = None,
    cfg: DataArgument = (),
    names: DataArgument = (),
    device: str | int | Sequence[str | int] | None = None,
    hyp: File | Mapping[str, Any] | None = None,
    plugins: Plugin | Sequence[Plugin] = (),
    callbacks: Iterable[object] = (),
    **settings: Any,
) -> FusedModel:
    """Fuse models into one, with one trunk and a task for each head, as `heads.py fuse` does.

    Ctrl-C saves the run, then raises KeyboardInterrupt. The same call goes on from there.

    Args:
        models: a list of `[NAME=]MODEL`, or a map from names to models. Any may be in memory.
        unlabelled: a folder or video, a list of `[NAME=]PATH`, or a map from the names of models or tasks to those.
        out: the checkpoint to write. The run's folder lies beside it.
        data: datasets to score on, before and after. They do not train.
        cfg, names: for the models that need one, `[NAME=]FILE` or a list or map of those.
        settings: those of `train`, such as `img_size`.
    """
    command = as_call(fuse, locals())
    load_plugins(plugins)
    path = Path(out).expanduser()
    path = path if path.suffix == ".pt" else path / "model.pt"
    refuse_existing(path, path.with_suffix(".cfg"))
    given = DEFAULTS | given_settings(fuse, hyp, settings) | _schedule(steps)
    teachers, tasks_of = _load_teachers(named_models(models), as_arguments(cfg or ()), as_arguments(names or ()))
    images = [each for argument in as_arguments(unlabelled or ()) for each in _for_each_task(argument, tasks_of)]
    if not images:
        raise UserError("Fusing needs images of the scenes that the models are for: --unlabelled FOLDER_OR_VIDEO.")

    first = teachers[0].model
    if first.darknet is None:
        raise UserError(
            f"The fused model starts as the first, and {first.name} is an export, which cannot be trained. "
            "Put another model first, or use the checkpoint that it was made from."
        )
    start = rename_tasks(first.darknet, {each.head: each.task for each in teachers if each.is_start})
    choice = ModelChoice(
        weights=start, branch_at=None if branch_at is None else str(branch_at), teachers=teachers, unlabelled=images
    )
    scoring = _Scoring.read(as_arguments(data), teachers) if data else None
    left_out = frozenset(sample.image_hash for sample in (scoring.data.val if scoring else ()))
    folder, fingerprint = path.with_name(f"{path.stem}-run"), _fingerprint(choice, given, left_out)
    request = Request(
        choice, None, given, folder, callbacks=list(callbacks), command=f"{command}  # {fingerprint}", left_out=left_out
    )
    if _is_begun(folder, fingerprint):
        request = replace(request, choice=ModelChoice(teachers=teachers), resume=folder, out=None)

    status, result = call_on_ranks(partial(_fuse_on_rank, request, scoring, path), device_text(device), "ddp")
    if status:
        log.info("The same command goes on from there.")
        raise KeyboardInterrupt if status == INTERRUPTED else SystemExit(status)
    return cast(FusedModel, result)


def _schedule(steps: int) -> dict[str, int]:
    """Return settings that divide the steps into equal epochs."""
    if not isinstance(steps, int) or steps < 1:
        raise UserError(f"--steps is a whole number of at least 1, not {steps!r}.")
    epochs = next((epochs for epochs in range(steps // MIN_EPOCH_STEPS, 1, -1) if steps % epochs == 0), 1)
    return {"epochs": epochs, "epoch_steps": steps // epochs}


# ---- The models ----


def _load_teachers(
    models: Sequence[tuple[str, str | Darknet]], cfgs: Sequence[str], names: Sequence[str]
) -> tuple[list[Teacher], dict[str, list[str]]]:
    """Return a teacher for every head, and the tasks that each model's or task's name stands for.

    `NAME` names a model's only head, or goes before the names of its several. Tasks of one name are numbered.
    """
    if len(models) < 2:
        raise UserError("Fusing takes two or more models.")
    given = [check_task_name(name) for name, _ in models if name]
    if twice := [name for name in given if given.count(name) > 1]:
        raise UserError(f"Two models are named '{twice[0]}'.")
    files = [{name: str(path) for name, path in map(split_argument, arguments)} for arguments in (cfgs, names)]
    if unknown := [name for each in files for name in each if name and name not in given]:
        raise UserError(f"--cfg and --names take [NAME=]FILE, and no model is given as {unknown[0]}=MODEL.")

    teachers: list[Teacher] = []
    tasks_of: dict[str, list[str]] = {}
    for name, source in models:
        model, is_start = _load(name, source, *files), not teachers
        heads = model.description.tasks
        for head in heads:
            task = wanted = task_name(model, head) if not name else name if len(heads) == 1 else f"{name}-{head}"
            numbered = (f"{wanted}-{number}" for number in count(2))
            while task in [teacher.task for teacher in teachers] or (task != name and task in given):
                task = next(numbered)
            teachers.append(Teacher(check_task_name(task), model, head, is_start))
            for key in dict.fromkeys([name or task, task]):
                tasks_of.setdefault(key, []).append(task)
    return teachers, tasks_of


def _load(name: str, source: str | Darknet, cfgs: Mapping[str, str], names: Mapping[str, str]) -> FrozenModel:
    """Load a model with its cfg and names. Those without a `NAME=` serve any model that lacks its own."""
    if isinstance(source, Darknet):
        return FrozenModel.load(source)
    own_cfg, own_names = (files.get(name) if name else None for files in (cfgs, names))
    files = locate_model(source, own_cfg, own_names, fallback_cfg=cfgs.get(""))
    if "" in names and lacks_class_names(files):
        files = replace(files, names=Path(names[""]), names_guessed=False)
    return FrozenModel(files)


def _for_each_task(argument: str, tasks_of: Mapping[str, list[str]]) -> list[str]:
    """Turn one `[NAME=]PATH` of images into an argument for each task that the name stands for."""
    name, path = split_argument(argument)
    if name and name not in tasks_of:
        raise UserError(
            f"--unlabelled names '{name}', and the models are {', '.join(tasks_of)}.{did_you_mean(name, tasks_of)}"
        )
    return [f"{task}={path.absolute()}" for task in tasks_of[name]] if name else [str(path.absolute())]


# ---- The run ----


def _fuse_on_rank(
    request: Request, scoring: "_Scoring | None", path: Path, ranks: Ranks
) -> tuple[int, FusedModel | None]:
    """Train. The first rank then writes the model and scores it."""
    teachers = cast(Sequence[Teacher], request.choice.teachers)
    status, run = train_on_rank(request, ranks)
    if run is None or not ranks.is_first:
        return status, None
    model = run.model
    scores, teacher_scores = scoring.score(model, teachers, ranks) if scoring else ({}, {})
    sizes = {teacher.model: teacher.preprocessing(model.description).size for teacher in teachers}
    result = FusedModel(
        path=path,
        teachers={teacher.task: teacher.model.name for teacher in teachers},
        agreement={
            task: run.scores[agreement_name(task)] for task in model.tasks if agreement_name(task) in run.scores
        },
        scores=scores,
        teacher_scores=teacher_scores,
        scored_by=scoring.tasks if scoring else {},
        flops=count_flops(model, model.graph.size),
        flops_apart=sum(source.flops(size) for source, size in sizes.items()),
        rare_classes=run.rare_classes,
    )
    save_checkpoint(path, model)
    write_text(path.with_suffix(".cfg"), model.graph.to_text())
    log.info("\n%s\n\nWrote %s and %s", result, path, path.with_suffix(".cfg"))
    return 0, result


def _fingerprint(choice: ModelChoice, given: Mapping[str, Any], left_out: frozenset[bytes]) -> str:
    """Return a short hash of all that a resumed run cannot change. It ends the command that the run records."""
    teachers = [(each.task, each.head, each.model.digest) for each in cast(Sequence[Teacher], choice.teachers)]
    settings = sorted(pair for pair in given.items() if pair[0] not in CHANGEABLE_ON_RESUME or pair[0] == "epochs")
    request = teachers, choice.unlabelled, choice.branch_at, settings, sorted(left_out)
    return hashlib.sha256(repr(request).encode()).hexdigest()[:16]


def _is_begun(folder: Path, fingerprint: str) -> bool:
    """Return whether the folder holds a saved run of this fingerprint. Another's is refused."""
    if not (folder / "last.pt").exists():
        return False
    command, _ = first_launch(folder) or ("", "")
    if not command.endswith(fingerprint):
        raise UserError(
            f"{folder} holds a run with other models, images or settings. "
            "Give that command again to finish it, or choose another --out."
        )
    return True


# ---- Scores on labelled data ----


@dataclass
class _Scoring:
    """The datasets of `--data`, and by each one's name the task that is scored on it."""

    data: Data
    tasks: dict[str, str]

    @classmethod
    def read(cls, arguments: Sequence[str], teachers: Sequence[Teacher]) -> "_Scoring":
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
