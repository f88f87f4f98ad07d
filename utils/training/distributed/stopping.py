"""Turning a signal, or a fault on one rank, into a stop between steps, at the same step on every rank."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import torch

from utils.training.distributed.ranks import Ranks

T = TypeVar("T")

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# How long work that may be dropped can go on after a stop signal. Most ends in that time, and so ends cleanly.
SECONDS_TO_FINISH = 2


def stop_signals() -> list[int]:
    """Return the signals that stop a run. SIGHUP is left out if it is ignored, as under `nohup`."""
    return [number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def handling(handler: Any, *numbers: int) -> Iterator[None]:
    """Install a signal handler for the length of a block. It does nothing outside the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


class _Interrupted(BaseException):
    """Raised in work that outlasts a stop signal. No `except Exception` in that work can catch it."""


class StopRequest:
    """A context in which a stop signal is only noted, so that the loop can save and stop between steps.

    In a single process, a second Ctrl-C interrupts at once.

    Attributes:
        signal: the number of the first signal received, or 0.
        fault: an error that this rank is to raise once the run is saved.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.signal = 0
        self.fault: Exception | None = None
        self._stack = ExitStack()
        self._may_interrupt = False

    def __enter__(self) -> Self:
        self._stack.enter_context(handling(self._note, *stop_signals()))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def unless_signalled(self, work: Callable[[], T]) -> T | None:
        """Return the result of `work`, or None if a stop signal comes before it or it does not end soon after one.

        That leaves the time for a save: Docker kills a process 10 s after SIGTERM, and torchrun after 30 s.
        The work must use no collective.
        """
        try:
            try:
                self._may_interrupt = True
                return None if self.signal else work()
            finally:
                self._may_interrupt = False
        except _Interrupted:
            return None

    def agreed(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must ask together."""
        wants_stop = bool(self.signal or self.fault)
        return bool(self.ranks.sum(torch.tensor([int(wants_stop)])))

    def settle(self) -> str:
        """Share any rank's signal with all, and return its name, or an empty string. All ranks must call it."""
        self.signal = next(filter(None, self.ranks.gather(int(self.signal))), 0)
        return signal.Signals(self.signal).name if self.signal else ""

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.signal and self.ranks.count == 1:
            raise KeyboardInterrupt
        if self._may_interrupt and not self.signal and hasattr(signal, "SIGALRM"):
            self._stack.enter_context(handling(self._interrupt, signal.SIGALRM))
            self._stack.callback(signal.alarm, 0)
            signal.alarm(SECONDS_TO_FINISH)
        self.signal = self.signal or number

    def _interrupt(self, *_: object) -> None:
        if self._may_interrupt:
            self._may_interrupt = False
            raise _Interrupted
