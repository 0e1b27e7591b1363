"""A process that holds the device. A kernel that hangs, or takes the driver down, then costs only its own result."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

# Someone else sends these, as the system does when the host's memory runs out.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Lost(Exception):
    """The worker gave no answer. The next call starts another."""


class Killed(Lost):
    """By a signal that says nothing about the work."""


class Worker:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        """`environment` adds to this process's own."""
        self._environment = dict(environment or {})
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        process, connection = self._running = self._running or self._start()
        try:
            connection.send((function, arguments))
            if connection.poll(seconds):
                return connection.recv()
            error = Lost(f"it gave no answer in {seconds:.0f} s")
        except (EOFError, ConnectionError):
            status = _wait(process, 10)
            error = (Killed if -(status or 0) in _FROM_OUTSIDE else Lost)(f"its process ended with status {status}")
        self.close()
        raise error

    def close(self) -> None:
        """Frees the device."""
        if self._running is not None:
            (process, connection), self._running = self._running, None
            connection.close()
            _wait(process, 2)  # An idle one ends by itself.
            process.kill()
            _wait(process, 30)  # One that is stuck in the driver may never end.

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        # Not by multiprocessing: a fork inherits JAX's locks, and a spawn runs the user's script again.
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            code = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a library prints must not end up inside the command's JSON.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        return process, ours


def beside(device: Any) -> dict[str, str]:
    """The environment of a worker that shares one GPU with this process, which has taken most of its memory."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")  # If it is set, as by Slurm, GPUs are numbered within it.
    number = device.local_hardware_id or 0
    return {
        "CUDA_VISIBLE_DEVICES": listed.split(",")[number].strip() if listed else str(number),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def serve(descriptor: int, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()  # Or a hung kernel would hold the GPU for good.
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            connection.send(function(*arguments))
    sys.stdout.flush()
    os._exit(0)  # Python's own shutdown would pull the ground from under a thread that a call has left running.


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode
