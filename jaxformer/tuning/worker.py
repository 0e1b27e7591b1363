"""A process that holds the device. A kernel that hangs, or takes the driver down, then costs only its own result."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Lost(Exception):
    """The worker gave no answer. The next call starts another."""


class Worker:
    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._running is None:
            # A forked child would inherit JAX's locks without its threads.
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs,), daemon=True), ours
            self._running[0].start()
            theirs.close()
        process, connection = self._running
        try:
            connection.send((function, arguments))
            if connection.poll(seconds):
                return connection.recv()
            reason = f"it gave no answer in {seconds:.0f} s"
        except (EOFError, ConnectionError):
            process.join(10)
            reason = f"its process ended with status {process.exitcode}"
        self.close()
        raise Lost(reason)

    def close(self) -> None:
        """Frees the device."""
        if self._running is not None:
            (process, connection), self._running = self._running, None
            connection.close()
            process.join(2)  # An idle one ends by itself, and cleans up.
            process.kill()
            process.join()


def _serve(connection: Connection) -> None:
    os.dup2(2, 1)  # What a library prints must not end up inside the command's JSON.
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            connection.send(function(*arguments))
