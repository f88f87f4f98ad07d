"""Processes that take short turns on the same cores, so that a noisy machine slows them alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple


class Runner(NamedTuple):
    """Arguments to Python, for a program that has a `Turns`."""

    arguments: Sequence[object]
    folder: Path
    environment: Mapping[str, str] = {}


class Turns:
    """A runner's side. Whatever else it prints is dropped."""

    def __init__(self) -> None:
        self._report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        self._started = time.perf_counter()

    def end(self, images: int) -> None:
        """Report the turn, and wait for the next. The process ends here once no more are wanted."""
        print(images / (time.perf_counter() - self._started), file=self._report, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self._started = time.perf_counter()


def take_turns(runners: Mapping[str, Runner], turns: float = float("inf"), warm_up: int = 3) -> dict[str, list[float]]:
    """Each runner's images per second, by turn, until it ends or has had its `turns`."""
    speeds: dict[str, list[float]] = {name: [] for name in runners}
    with ExitStack() as stack:
        running: dict[str, subprocess.Popen[str]] = {}
        waiting = dict(runners)
        while waiting:
            for name, (arguments, folder, environment) in list(waiting.items()):
                if name in running:
                    print(file=running[name].stdin, flush=True)
                else:
                    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
                    started = subprocess.Popen(
                        command, cwd=folder, env={**os.environ, **environment}, stdin=pipe, stdout=pipe, text=True
                    )
                    running[name] = stack.enter_context(started)
                if line := next(running[name].stdout or iter(()), ""):
                    speeds[name].append(float(line))
                elif running[name].wait():
                    raise SystemExit(f"'{name}' failed.")
                if not line or len(speeds[name]) >= warm_up + turns:
                    del waiting[name]
    return {name: values[warm_up:] for name, values in speeds.items()}


def paired_ratio(rates: Sequence[float], peer_rates: Sequence[float]) -> str:
    """The median over pairs of turns, with its quartiles."""
    ratios = [rate / peer_rate for rate, peer_rate in zip(rates, peer_rates, strict=False)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
