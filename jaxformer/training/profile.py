"""log.profile: traces of chosen steps, one for each run of consecutive ones."""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path

import jax

from jaxformer import storage
from jaxformer.core.errors import warn_once
from jaxformer.parallel import hosts
from jaxformer.training.callbacks import Callback, Step

logger = logging.getLogger(__name__)


class Profiling(Callback):
    """Only the first host is traced, but all wait at the same steps."""

    def __init__(self, steps: Collection[int], run: Path, shares_process: bool) -> None:
        if steps and shares_process:  # A process has one profiler.
            warn_once(logger, "log.profile traces only a trial that runs alone. Add --parallel=1 --stack=1.")
        self._steps, self._folder, self._is_tracing = set(() if shares_process else steps), run / "profile", False
        self._trace, self._annotation = contextlib.ExitStack(), contextlib.ExitStack()

    def waits_at(self, number: int) -> bool:
        """The devices are idle when a trace begins, and have done its steps when it ends."""
        return (number in self._steps) != (number + 1 in self._steps)

    def before_step(self, step: Step) -> None:
        self._annotation.close()
        if step.number in self._steps and hosts.is_first():
            if not self._is_tracing:
                local, _ = self._trace.enter_context(storage.appendable(self._folder))
                self._trace.enter_context(jax.profiler.trace(local))
                self._is_tracing = True
            self._annotation.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=step.number))

    def after_step(self, step: Step) -> None:
        if self.waits_at(step.number):
            self.close()

    def close(self) -> None:
        self._is_tracing = False
        self._annotation.close()
        self._trace.close()
