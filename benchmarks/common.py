"""What the benchmarks share."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import multiyolo
from models.files import write_text
from utils.hardware import cpu_count

ROOT = Path(__file__).resolve().parents[1]
# An expression for a child's own peak memory in MB. Its rusage would be no lower than its parent's.
PEAK_MEMORY = 'int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024'


class Finished(NamedTuple):
    """A process's output, and its wall and CPU time."""

    output: str
    seconds: float
    cpu_seconds: float


def run(
    command: Sequence[object], python: str | Path = sys.executable, folder: Path = ROOT, **environment: str
) -> Finished:
    """Run Python with these arguments. A failure ends the benchmark."""
    started = time.perf_counter()
    with TemporaryFile("w+") as log:
        arguments = [str(python), *map(str, command)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=folder, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{output[-3000:]}")
    return Finished(output, time.perf_counter() - started, usage.ru_utime + usage.ru_stime)


def absolute(text: str) -> Path:
    return Path(text).resolve()


def add_study_flags(parser: argparse.ArgumentParser, out: str) -> None:
    """Add the flags that `run_study` reads."""
    parser.add_argument("--weights", default="yolox-nano")
    parser.add_argument("--names", help="for an ONNX file: COCO's classes, with VOC's spelling")
    parser.add_argument("--hyp", help="settings to try in place of the defaults")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N")
    parser.add_argument("--jobs", type=int, default=min(cpu_count(), 4), help="runs at once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=absolute, default=out, help="finished runs here are reused")


def run_study(arguments: argparse.Namespace, name: str, **study: Any) -> "dict[str, multiyolo.ArmResult]":
    """Run an ablation in a folder of this name. It scores the last weights, so the validation images choose nothing."""
    shared = {key: getattr(arguments, key) for key in ("weights", "names", "hyp")} | {"val_every": 1000, "cache": True}
    study = shared | study | ({"seeds": arguments.seeds} if arguments.seeds else {})
    return multiyolo.ablate(study, arguments.out / name, jobs=arguments.jobs, device=arguments.device)


def tasks_yaml(path: Path, tasks: Mapping[str, object]) -> Path:
    write_text(path, json.dumps({"tasks": tasks}, default=str))
    return path


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((f", {flag.upper()}" for flag in ("avx512f", "avx2") if flag in info), "")
    return f"{name[1] if name else platform.processor()}{vectors}, {cpu_count()} cores, torch {version('torch')}"
