"""TensorBoard's event file, written by the caller's thread.

tensorboardX's SummaryWriter has a thread of its own, which dies on a full disk and leaves the run waiting for ever.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

SECONDS_BETWEEN_FLUSHES = 20


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what earlier files say of `first_step` and after."""
        folder.mkdir(exist_ok=True)
        self._events, self._due = EventsWriter(str(folder.resolve() / "events")), 0.0
        self._add(first_step, session_log={"status": "START"})

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._add(step, summary=scalar(name, value))
        if time.monotonic() > self._due:
            self._events.flush()
            self._due = time.monotonic() + SECONDS_BETWEEN_FLUSHES

    def close(self) -> None:
        self._events.close()

    def _add(self, step: int, **content: Any) -> None:
        self._events.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
