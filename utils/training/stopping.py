"""Turning Ctrl-C and SIGTERM into a stop between steps, at the same step on every rank."""

import signal
import threading
from typing import Any, Self

import torch

from utils.training.ranks import Ranks


class StopRequest:
    """While entered, the first signal is only noted. In one process, a second Ctrl-C interrupts at once."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.signal = ranks, 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM, signal.SIGINT]
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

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
