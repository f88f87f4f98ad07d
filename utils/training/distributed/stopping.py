"""Turning a signal, or a fault on one rank, into a stop between steps, at the same step on every rank."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from utils.training.distributed.ranks import Ranks

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def stop_signals() -> list[int]:
    """Without a hang-up that `nohup` has had ignored."""
    return [one for one in STOP_SIGNALS if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]


@contextmanager
def handling(handler: Any, *numbers: int) -> Iterator[None]:
    """Handle these signals so, for a while. Outside the main thread, which alone gets signals, it does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


class StopRequest:
    """While entered, the first signal is only noted. In one process, a second Ctrl-C interrupts at once.

    Attributes:
        fault: what this rank is to raise, once the run is saved.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.signal = ranks, 0
        self.fault: Exception | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(handling(self._note, *stop_signals()))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def agreed(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must ask together."""
        return bool(self.ranks.sum(torch.tensor([int(bool(self.signal or self.fault))])))

    def settle(self) -> str:
        """Give every rank the signal that any has had, and return its name. All ranks must call it together."""
        self.signal = next(filter(None, self.ranks.gather(int(self.signal))), 0)
        return signal.Signals(self.signal).name if self.signal else ""

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.signal and self.ranks.count == 1:
            raise KeyboardInterrupt
        self.signal = self.signal or number
