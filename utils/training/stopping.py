"""Turning Ctrl-C and SIGTERM into a stop between steps, at the same step on every rank."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from utils.training.ranks import Ranks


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
    """While entered, the first signal is only noted. In one process, a second Ctrl-C interrupts at once."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.signal = ranks, 0
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(handling(self._note, signal.SIGTERM, signal.SIGINT))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def agreed(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must ask together."""
        asked = bool(self.ranks.sum(torch.tensor([self.signal])))
        if asked and not self.signal:
            self.signal = signal.SIGTERM
        return asked

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.signal and self.ranks.count == 1:
            raise KeyboardInterrupt
        self.signal = self.signal or number
