"""What takes a run's steps. A subclass may share the process and its devices among several runs."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxformer.objectives.model import Features
from jaxformer.training.attention import Ranker
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.signals import StopRequest
from jaxformer.training.static_config import Hyperparams
from jaxformer.training.step import TrainState


class Stepper:
    """Holds the state between steps. This one has the process and the devices to itself."""

    place: list[int] | None = None  # For `Manifest.stack`.
    seconds_compiling = 0.0

    def __init__(
        self, stop: StopRequest | None = None, rank: Ranker | None = None, choices: Mapping[str, Any] | None = None
    ) -> None:
        """`rank` orders the attention backends for runs that must choose alike. `choices` repeats a manifest's."""
        self.stop, self.rank, self.choices = StopRequest() if stop is None else stop, rank, choices

    @property
    def state(self) -> TrainState:
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state = state

    def start(self, compiled: CompiledSteps, hyperparams: Hyperparams, state: TrainState) -> None:
        self.compiled, self.hyperparams, self._state = compiled, hyperparams, state

    def step(self, features: Features, lr: float) -> jax.Array:
        """Queues a step, and returns the values of `compiled.metric_names` without waiting for them."""
        started, executable, extra = self.clock(), self.compiled.step, self._state.extra
        self.seconds_compiling += self.clock() - started
        state, values = executable(self._state._replace(extra=None), features, self.hyperparams, np.float32(lr))
        self._state = state._replace(extra=extra)
        return values

    def fetch(self, values: jax.Array) -> list[float]:
        return np.asarray(values).tolist()

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Around the making of the first state and all steps."""
        return contextlib.nullcontext()

    def clock(self) -> float:
        """The seconds that count as this run's."""
        return time.perf_counter()

    def memory(self) -> int | None:
        """The bytes that its step takes of one device."""
        return self.compiled.step_bytes

    def shares_process(self) -> bool:
        """If so, the terminal and the profiler are not this run's to use."""
        return False

    def shares_device(self) -> bool:
        return False
