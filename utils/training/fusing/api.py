"""`multiyolo.fuse`: several models and unlabelled images in, one model out.

Fusing is a training run without datasets. The student starts as the first model, and every head has a teacher.
"""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from models.defaults import FUSING_STEPS
from models.errors import UserError
from models.files import refuse_existing, write_text
from models.plugins import Plugin, load_plugins
from models.surgery.costs import count_flops
from models.surgery.extracting import rename_tasks
from models.weights.checkpoint import save_checkpoint
from utils.console import INTERRUPTED, shown_log
from utils.datasets.arguments import DataArgument, as_arguments
from utils.hardware import device_text
from utils.training.api import File, Layers, Models, as_call, given_settings, layer_arguments, named_models
from utils.training.distributed.rank_calls import call_on_ranks
from utils.training.distributed.ranks import Ranks
from utils.training.fusing.naming import for_each_task, load_teachers
from utils.training.fusing.results import FusedModel, Scoring
from utils.training.request import Request, train_on_rank
from utils.training.run.provenance import first_launch
from utils.training.run.resuming import CHANGEABLE_ON_RESUME
from utils.training.setup.choice import ModelChoice
from utils.training.teaching.agreement import agreement_name
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")

MIN_EPOCH_STEPS = 200


@shown_log()
def fuse(
    models: Models,
    unlabelled: DataArgument,
    out: File,
    *,
    data: DataArgument = (),
    steps: int = FUSING_STEPS,
    branch_at: Layers | None = None,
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
    if path.suffix not in ("", ".pt") and not path.is_dir():
        raise UserError(
            f"--out is a checkpoint, such as {path.stem}.pt, or a folder. export.py makes other files of it."
        )
    path = path if path.suffix == ".pt" else path / "model.pt"
    refuse_existing(path, path.with_suffix(".cfg"))
    given = given_settings(fuse, hyp, settings) | _schedule(steps)
    teachers, tasks_of = load_teachers(named_models(models), as_arguments(cfg or ()), as_arguments(names or ()))
    images = [each for argument in as_arguments(unlabelled or ()) for each in for_each_task(argument, tasks_of)]
    if not images:
        raise UserError("Fusing needs images of the scenes that the models are for: --unlabelled FOLDER_OR_VIDEO.")

    first = teachers[0].model
    if first.darknet is None:
        raise UserError(
            f"The fused model starts as the first, and {first.name} is an export, which cannot be trained. "
            "Put another model first, or use the checkpoint that it was made from."
        )
    start = rename_tasks(first.darknet, {each.head: each.task for each in teachers if each.is_start})
    choice = ModelChoice(weights=start, branch_at=layer_arguments(branch_at), teachers=teachers, unlabelled=images)
    scoring = Scoring.read(as_arguments(data), teachers) if data else None
    left_out = frozenset(sample.image_hash for sample in (scoring.data.val if scoring else ()))
    folder, fingerprint = path.with_name(f"{path.stem}-run"), _fingerprint(choice, given, left_out)
    request = Request(
        choice,
        None,
        given,
        folder,
        callbacks=list(callbacks),
        command=f"{command}  # {fingerprint}",
        left_out=left_out,
        how_to_resume="the same command",
    )
    if _is_begun(folder, fingerprint):
        request = replace(request, choice=ModelChoice(teachers=teachers), resume=folder, out=None)

    status, result = call_on_ranks(partial(_fuse_on_rank, request, scoring, path), device_text(device), "ddp")
    if status:
        raise KeyboardInterrupt if status == INTERRUPTED else SystemExit(status)
    return cast(FusedModel, result)


def _schedule(steps: int) -> dict[str, int]:
    """Return settings that divide the steps into equal epochs."""
    if not isinstance(steps, int) or steps < 1:
        raise UserError(f"--steps is a whole number of at least 1, not {steps!r}.")
    epochs = next((epochs for epochs in range(steps // MIN_EPOCH_STEPS, 1, -1) if steps % epochs == 0), 1)
    return {"epochs": epochs, "epoch_steps": steps // epochs}


def _fuse_on_rank(request: Request, scoring: Scoring | None, path: Path, ranks: Ranks) -> tuple[int, FusedModel | None]:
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
    request = teachers, choice.unlabelled, " ".join(choice.branch_at) or None, settings, sorted(left_out)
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
