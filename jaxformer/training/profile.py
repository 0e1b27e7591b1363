"""log.profile: traces of chosen steps, one for each run of consecutive ones."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxformer import storage
from jaxformer.core.errors import warn_once
from jaxformer.parallel import hosts, lanes

logger = logging.getLogger(__name__)


class Profile(contextlib.ExitStack):
    def __init__(self, steps: Collection[int], run: Path, wait: Callable[[], Any]) -> None:
        """`wait` returns once the devices have done every step that is queued. Only the first host is traced."""
        super().__init__()
        self._steps, self._folder, self._wait, self._tracing = set(steps), run / "profile", wait, False
        if steps and lanes.are_several():  # A process has one profiler.
            warn_once(logger, "log.profile traces only a trial that runs alone. Add --parallel=1 --stack=1.")
        if lanes.are_several() or not hosts.is_first():
            self._steps.clear()

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if not self._tracing:
            self._wait()
            local, _ = self.enter_context(storage.appendable(self._folder))
            self.enter_context(jax.profiler.trace(local))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        self._tracing = step + 1 in self._steps
        if not self._tracing:
            self._wait()
            self.close()
