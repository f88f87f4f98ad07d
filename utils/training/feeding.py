"""Loading the training loop's batches, and telling a few bad images from a dataset that is gone."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from models.errors import UserError, is_out_of_memory
from utils.datasets.loading.batches import Batch, StepBatches
from utils.images import UnreadableImageError, probe_image
from utils.training.distributed.stopping import handling

PROBES_PER_TASK = 16


class BatchLoader:
    """Loads one rank's batches, step by step.

    Attributes:
        skipped: the messages about images that could not be read, until the loop clears them.
        waited: the seconds for which the loop has waited for its batches.
    """

    def __init__(self, batches: StepBatches) -> None:
        self.batches = batches
        self.waited = 0.0
        self.skipped: set[str] = set()
        self._steps: Iterator[list[Batch]] = iter(())

    @contextmanager
    def loading(self, steps: range, workers: int, pin_memory: bool) -> Iterator[None]:
        """Load the batches of these steps for the length of a block, in which `next_step` returns them."""
        self._steps = self.batches.load(steps, workers, pin_memory)
        # torch's SIGCHLD handler raises as soon as a worker dies, even halfway through an optimizer step.
        # Without it, the loader notices when it next waits for that worker.
        child_signals = [signal.SIGCHLD] if workers and hasattr(signal, "SIGCHLD") else []
        with handling(signal.SIG_DFL, *child_signals):
            try:
                yield
            finally:
                self._steps = iter(())

    def next_step(self) -> list[Batch]:
        """Return the next step's batches. Raises a UserError if a worker was killed or the dataset is gone."""
        started = time.perf_counter()
        try:
            batches = next(self._steps)
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            workers = getattr(self._steps, "_workers", ())
            for worker in workers:
                worker.join(0.1)
            if is_out_of_memory(error) or all(worker.is_alive() for worker in workers):
                raise
            raise UserError(
                "A worker that loads images was killed. If memory ran out, resume with fewer --workers."
            ) from error
        self.waited += time.perf_counter() - started
        if new := {message for batch in batches for message in batch.skipped} - self.skipped:
            self._require_data()
            self.skipped |= new
        return batches

    def _require_data(self) -> None:
        """Raise a UserError if most of any task's probe images cannot be read."""
        for task, paths in self._probes.items():
            problems = list(filter(None, map(_problem, paths)))
            if 2 * len(problems) > len(paths):
                raise UserError(
                    f"Most training images of task {task} can no longer be read. {problems[0].rstrip('.')}. "
                    "Put the dataset back, or name its new place with --data when you resume."
                )

    @cached_property
    def _probes(self) -> dict[str, list[str]]:
        """A few image paths of each task, spread evenly over its training set."""
        data = self.batches.data
        probes = {}
        for index, task in enumerate(data.tasks):
            paths = [sample.path for sample in data.train if sample.is_labelled(index) and not sample.is_lost]
            probes[task.name] = paths[:: len(paths) // PROBES_PER_TASK + 1]
        return probes


def _problem(path: str) -> str | None:
    """Return why an image cannot be read, or None if it can."""
    try:
        probe_image(path)
    except UnreadableImageError as error:
        return str(error)
    return None
