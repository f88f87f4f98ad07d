"""`multiyolo.ablate`: from a study to its table."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from models.errors import UserError, did_you_mean
from models.files import refuse_existing, write_text
from utils.ablation.measuring import ArmResult, collect, time_arms
from utils.ablation.planning import Plan, plan_arm
from utils.ablation.running import Training, list_trainings, train_all
from utils.ablation.study import Arm, Study, read_study
from utils.ablation.tables import RESULT_FILES, write_results
from utils.console import shown_log
from utils.folders import make_output_folder, safe_filename
from utils.hardware import device_text
from utils.inference import BACKENDS
from utils.training.api import File
from utils.training.run.logger import locked

log = logging.getLogger("multiyolo")


@shown_log()
def ablate(
    study: File | Mapping[str, Any],
    out: File | None = None,
    *,
    jobs: int = 1,
    device: str | int | Sequence[str | int] | None = None,
    backend: str = "auto",
) -> dict[str, ArmResult]:
    """Train every arm with every seed as ablate.py does, write the table, and return the arms' results by name.

    Finished runs in `out` are reused, and stopped ones resumed. While it runs, the working folder is the yaml's.

    Args:
        study: a yaml, whose paths start from its folder, or a map of the same keys.
        out: by default runs/NAME, after the yaml's name.
        jobs: how many runs train at once.
        device: for the arms that name none, and for timing.
        backend: what frames are timed in. By default the fastest for a long video.
    """
    if not isinstance(jobs, int) or jobs < 1:
        raise UserError(f"--jobs is a whole number of at least 1, not {jobs!r}.")
    if backend not in BACKENDS:
        raise UserError(f"The back end is one of {', '.join(BACKENDS)}, not '{backend}'.")
    path = Path("ablation.yaml" if isinstance(study, Mapping) else study).expanduser().absolute()
    if not isinstance(study, Mapping) and not path.is_file():
        raise UserError(f"{path}: no such file. A study is a yaml of arms.")
    folder, device = Path(out or Path("runs", path.stem)).expanduser().absolute(), device_text(device)
    with chdir(path.parent):
        read = _read_map(study) if isinstance(study, Mapping) else read_study(path)
        plans = [_plan(arm, device, folder) for arm in read.arms]
        _refuse_twins(plans)
        with locked(make_output_folder(folder, "ablate")):
            trainings = list(list_trainings(plans, read.seeds, folder))
            for training in trainings:
                training.load_record()
            if not any(folder.glob("*/seed-*.json")):
                refuse_existing(*(folder / name for name in RESULT_FILES))
            train_all(trainings, jobs)
            results = [collect(done, read.scores) for plan in plans if (done := _finished_seeds(plan, trainings))]
            if results:
                frames = list(dict.fromkeys(frame for plan in plans for frame in plan.frames))
                backends = time_arms(results, frames, backend, device and device.split(",")[0])
                log.info("\n%s\nResults are in %s", write_results(results, backends, folder), folder)
    if failed := [training for training in trainings if training.error]:
        raise UserError(
            f"{len(failed)} of {len(trainings)} runs failed, and are not in the table. The same command tries them "
            f"again. {failed[0]}: {failed[0].error}"
        )
    known = [key for arm in results for key in arm.scores]
    for key in (key for key in read.scores if key not in known):
        raise UserError(f"No arm has the score '{key}'.{did_you_mean(key, known)} The runs are kept.")
    return {arm.name: arm for arm in results}


def _read_map(study: Mapping[str, Any]) -> Study:
    with TemporaryDirectory() as folder:  # JSON is yaml.
        write_text(path := Path(folder, "study"), json.dumps(study, indent=1, ensure_ascii=False, default=os.fspath))
        return read_study(path)


def _plan(arm: Arm, device: str | None, folder: Path) -> Plan:
    if device and "device" not in arm.flags:
        arm = replace(arm, flags=arm.flags | {"device": [device]})
    try:
        return plan_arm(arm, folder / safe_filename(arm.name))
    except UserError as error:
        raise UserError(f"Arm '{arm.name}': {error}") from error


def _refuse_twins(plans: Sequence[Plan]) -> None:
    for first, second in combinations(plans, 2):
        if first.recipe == second.recipe:
            raise UserError(f"The arms '{first.arm.name}' and '{second.arm.name}' differ in nothing.")


def _finished_seeds(plan: Plan, trainings: Sequence[Training]) -> dict[int, list[Training]]:
    """Return the arm's trainings by seed, for the seeds in which all have finished."""
    by_seed: dict[int, list[Training]] = {}
    for training in (training for training in trainings if training.plan is plan):
        by_seed.setdefault(training.seed, []).append(training)
    return {seed: of_seed for seed, of_seed in by_seed.items() if all(each.is_finished for each in of_seed)}
