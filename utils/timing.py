"""Timing several jobs against each other."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 60, warm_up: int = 5) -> dict[str, float]:
    """Return each job's median time. The jobs take turns, so that a noisy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[warm_up:]) for name, values in times.items()}
