"""SIGTERM and Ctrl-C as a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class StopRequest:
    since: float | None = None

    def __bool__(self) -> bool:
        return self.since is not None

    def make(self) -> None:
        self.since = self.since or time.monotonic()

    def receive(self, number: int, _frame: Any) -> None:
        if self.since is None:
            self.since = time.monotonic()
        # Launchers pass a signal on to a child that has had it already, so only a later Ctrl-C is a second one.
        elif number == signal.SIGINT and time.monotonic() - self.since > 1:
            raise KeyboardInterrupt


@contextlib.contextmanager
def catching_signals(request: StopRequest) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
        yield
        return
    previous = {number: signal.signal(number, request.receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
