"""Running a study's trainings as train.py processes, so that a stopped study goes on where it was."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from models.errors import UserError
from models.files import read_text, write_text
from utils.ablation.planning import Flags, Plan, Recipe
from utils.folders import safe_filename
from utils.hardware import cpu_count
from utils.training.distributed.stopping import handling, stop_signals
from utils.training.run.provenance import ROOT
from utils.training.settings import Settings, show

log = logging.getLogger("multiyolo")

# A finished run is reused whatever these are now. They change where and how fast it trains.
NOT_IN_RESULT = ("device", "parallel", "workers", "cache", "compile", "tensorboard")
# What `--resume` does not take from the run.
RESUMING_FLAGS = ("device", "parallel", "plugins", "callbacks")
POLL_SECONDS, RECORD_SECONDS = 0.1, 30


@dataclass
class Training:
    """One model of an arm, with one seed. Beside its run's `folder` lie its settings, its log and its record.

    Attributes:
        seconds: its wall time so far, over all starts.
        error: the last line of its log, if it has failed.
    """

    plan: Plan
    seed: int
    task: str
    folder: Path
    seconds: float = 0.0
    is_finished: bool = False
    error: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.plan.arm.name, self.task, f"seed {self.seed}"]))

    @property
    def flags(self) -> Flags:
        return self.plan.models[self.task].flags

    @property
    def recipe(self) -> Recipe:
        return self.plan.models[self.task].recipe

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    def beside(self, suffix: str) -> Path:
        return self.folder.with_name(self.folder.name + suffix)

    def load_record(self) -> None:
        """Take over what an earlier start of the study did. A run that was made in another way is refused."""
        if not self.last.exists():
            return
        try:
            record = json.loads(read_text(self.beside(".json")))
            before, now = record["recipe"], self.recipe
            self.seconds, self.is_finished = record["seconds"], record["finished"]
        except (ValueError, LookupError) as error:
            raise UserError(f"{self.folder} holds a run that is not this study's. Choose another --out.") from error
        for key in [key for key in before | now if key not in NOT_IN_RESULT]:
            # A setting that the record lacks came with a later release, and its default changes nothing.
            is_new_setting = key not in before and key not in self.plan.arm.settings and hasattr(Settings, key)
            if before.get(key) != now.get(key) and not is_new_setting:
                raise UserError(
                    f"{self.folder} was trained with {key}: {before.get(key, '-')}, and the study now has "
                    f"{now.get(key, '-')}. Give the arm a new name, or choose another --out."
                )

    def save_record(self) -> None:
        record = {"finished": self.is_finished, "seconds": self.seconds, "recipe": self.recipe}
        write_text(self.beside(".json"), json.dumps(record, indent=2) + "\n")

    def start(self, jobs: int) -> subprocess.Popen[bytes]:
        """Start or resume the run, with its share of the cores among `jobs` runs."""
        if self.last.exists():
            flags = {key: words for key, words in self.flags.items() if key in RESUMING_FLAGS}
            flags["resume"] = [str(self.folder)]
        else:
            settings = self.plan.arm.settings | {"seed": self.seed}
            write_text(self.beside(".yaml"), "".join(f"{name}: {show(value)}\n" for name, value in settings.items()))
            flags = self.flags | {"hyp": [str(self.beside(".yaml"))], "out": [str(self.folder)]}
        self.save_record()
        # A wheel has no train.py.
        script = [str(ROOT / "train.py")] if (ROOT / "train.py").exists() else ["-m", "multiyolo", "train"]
        arguments = [word for key, words in flags.items() for word in (f"--{key.replace('_', '-')}", *words)]
        threads = threads_per_process(cpu_count(), jobs, flags.get("device", [""])[0])
        environment = ({"OMP_NUM_THREADS": str(threads)} if jobs > 1 else {}) | dict(os.environ)
        with self.beside(".log").open("ab") as output:
            command = [sys.executable, *script, *arguments]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)


def list_trainings(plans: Sequence[Plan], seeds: Sequence[int], out: Path) -> Iterator[Training]:
    """Yield the trainings seed by seed, so that every arm has a result early."""
    for seed in seeds:
        for plan in plans:
            for task in plan.models:
                name = f"seed-{seed}-{safe_filename(task)}" if task else f"seed-{seed}"
                yield Training(plan, seed, task, out / safe_filename(plan.arm.name) / name)


def threads_per_process(cores: int, jobs: int, device: str) -> int:
    """Each job starts a process per device, and more threads than cores slow them all several times over."""
    return max(cores // (jobs * len(device.split(","))), 1)


def train_all(trainings: Sequence[Training], jobs: int) -> None:
    """Run the unfinished trainings, `jobs` at a time. One that fails gets its `error`, and the others go on.

    A stop signal makes the running ones save, and then raises KeyboardInterrupt.
    """
    waiting = [training for training in trainings if not training.is_finished]
    log.info("%d of %d runs are to train.", len(waiting), len(trainings))
    running: dict[subprocess.Popen[bytes], tuple[Training, float]] = {}

    def record() -> None:
        for process, (training, started) in list(running.items()):
            running[process] = training, time.monotonic()
            training.seconds += time.monotonic() - started
            training.is_finished = process.poll() == 0
            training.save_record()

    try:
        with handling(signal.default_int_handler, *stop_signals()):
            while waiting or running:
                while waiting and len(running) < jobs:
                    training = waiting.pop(0)
                    log.info("Training %s. Its log is %s", training, training.beside(".log"))
                    running[training.start(jobs)] = training, time.monotonic()
                ended = _wait_for_any(list(running), RECORD_SECONDS)
                record()
                for process in ended:
                    _report(running.pop(process)[0], process.returncode)
    finally:
        for process in running if os.name != "nt" else ():  # On Windows Ctrl-C has reached them, and this would kill.
            process.terminate()
        for process in running:
            process.wait()
        record()
        if running:
            log.info("Stopped and saved. The same command goes on from here.")


def _wait_for_any(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> list[subprocess.Popen[bytes]]:
    """Return the processes that have ended, as soon as any has, or none after so many seconds."""
    deadline = time.monotonic() + seconds
    while not (ended := [process for process in processes if process.poll() is not None]):
        if time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
    return ended


def _report(training: Training, status: int) -> None:
    if status == 0:
        log.info("Finished %s in %.1f minutes.", training, training.seconds / 60)
        return
    lines = training.beside(".log").read_text("utf-8", "replace").strip().splitlines()
    training.error = lines[-1].removeprefix("Error: ") if lines and status > 0 else f"it ended with status {status}."
    log.warning("%s failed: %s", training, training.error)
