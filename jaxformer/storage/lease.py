"""What stands in for a lock in a bucket."""

import contextlib
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxformer.core.errors import UserError
from jaxformer.storage.listing import children
from jaxformer.storage.paths import store_of

logger = logging.getLogger(__name__)

CLAIM = ".lock-"


def patience() -> int:
    """Seconds of silence after which another process counts as dead."""
    text = os.environ.get("JAXFORMER_TIMEOUT", "60")
    if not text.isdecimal() or int(text) < 2:
        raise UserError(f"JAXFORMER_TIMEOUT={text} must be a whole number of seconds, at least 2.")
    return int(text)


def check_owned(place: Path) -> None:
    """Raises if this process fell silent for so long that another has taken over the folder around `place`."""
    for lease in list(_leases):
        if lease.folder == place or lease.folder in place.parents:
            lease.check()


class Lease:
    """A bucket's lock: each process rewrites a claim object every few seconds. A stale claim is a dead run's.

    Each process writes its claim before it looks for others, so of two that start at once, at least one gives way.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.claim, self.seconds = folder, folder / f"{CLAIM}{uuid.uuid4().hex}", patience()
        self._renewed, self._lost, self._renewing = time.monotonic(), False, threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._write()
        try:
            with repeating(self._renew, self.seconds / 10):
                self._outwait(self._rivals())
                _leases.append(self)
                yield
        finally:
            _leases[:] = [lease for lease in _leases if lease is not self]
            self.claim.unlink(missing_ok=True)

    def check(self) -> None:
        if time.monotonic() - self._renewed > self.seconds / 2:
            self._renew()
        if self._lost:
            raise OSError(f"Another run took over {self.folder} while this one was silent.")

    def _renew(self) -> None:
        with self._renewing:
            self._lost = self._lost or not self.claim.exists()
            if not self._lost:
                started = time.monotonic()
                self._write()
                # After so long, a rival may have judged this claim dead and be about to delete it.
                self._lost = time.monotonic() - self._renewed > self.seconds and bool(self._rivals())
                self._renewed = started

    def _write(self) -> None:
        store_of(self.claim).pipe_file(
            str(self.claim), json.dumps({"seconds": self.seconds, "at": time.time()}).encode()
        )

    def _rivals(self) -> dict[Path, dict[str, Any]]:
        claims = [file for file in children(self.folder) if file.name.startswith(CLAIM) and file != self.claim]
        return {file: content for file in claims if (content := _content(file))}

    def _outwait(self, rivals: dict[Path, dict[str, Any]]) -> None:
        # Claims are only compared with themselves, so the hosts' clocks need not agree.
        seconds = max((content["seconds"] for content in rivals.values()), default=0)
        deadline = time.monotonic() + seconds
        if rivals:
            logger.info("Waiting up to %d s to see if the last run in %s is still alive.", seconds, self.folder)
        while rivals and time.monotonic() < deadline:
            time.sleep(0.5)
            now = {file: _content(file) for file in rivals}
            if any(now[file] not in (None, content) for file, content in rivals.items()):
                raise filelock.Timeout(str(self.folder))
            rivals = {file: content for file, content in rivals.items() if now[file]}
        for file in rivals:
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(seconds):
            with contextlib.suppress(Exception):  # It is tried again, and at last by a caller that can raise.
                action()

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _content(claim: Path) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError):
        return json.loads(store_of(claim).cat_file(str(claim)))
    return None


_leases: list[Lease] = []
