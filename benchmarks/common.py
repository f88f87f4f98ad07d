"""What the benchmarks share."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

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


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 60, warm_up: int = 5) -> dict[str, float]:
    """The jobs take turns, so that a noisy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[warm_up:]) for name, values in times.items()}


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((f", {flag.upper()}" for flag in ("avx512f", "avx2") if flag in info), "")
    return f"{name[1] if name else platform.processor()}{vectors}, {cpu_count()} cores, torch {version('torch')}"
