"""Who takes a run's steps: the run alone, or a stack of runs that one `vmap` takes together."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.checkpoints.checkpoints import saved_steps
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.core.errors import LESS_MEMORY, UserError, remedy_for
from jaxformer.objectives.model import Features
from jaxformer.parallel import lanes
from jaxformer.training.compiled import CompiledSteps, bytes_of
from jaxformer.training.setup import Setup
from jaxformer.training.static_config import Hyperparams
from jaxformer.training.step import TrainState

_SHARED = ("base", "frozen")  # Of the numbers. A stack holds these once.


class StackFailed(UserError):
    """A stack could not take its first step. The run that raises this is no worse for it, and can go on alone."""


class Alone:
    seconds_to_start = 0.0  # It compiles before its first step.

    def __init__(self, setup: Setup, state: TrainState) -> None:
        self.state, self._numbers = state, setup.numbers
        self._step: Any = setup.config.train.steps and setup.programs.step

    def step(self, features: Features, lr: float) -> jax.Array:
        """Queues a step, and returns the values of the programs' `metric_names`."""
        self.state, metrics = self._step(self.state, features, self._numbers, np.float32(lr))
        return metrics

    def memory(self) -> int | None:
        return bytes_of(self._step) if self._step else None


class Stack:
    """Runs of one structure, each in a lane of its own. A step is taken once all that are present have asked for one.

    A slot with no run computes on a copy, so the program, and with it each run's bits, never depend on the others.
    """

    def __init__(self, size: int, slots: Collection[int]) -> None:
        self.size, self._present = size, set(slots)
        self.seated: dict[int, tuple[Setup, TrainState]] = {}
        self._asked: dict[int, tuple[Features, float]] = {}
        self._state: TrainState | None = None
        self._taken = 0
        self._has_started = False  # Whether a step has run to its end.
        self._outcome: list[jax.Array] | Exception = []
        self.seconds_to_start = 0.0  # Of its first step, those that went into compiling.

    def step(self, slot: int, features: Features, lr: float) -> jax.Array:
        taken, self._asked[slot] = self._taken, (features, lr)
        self._step_if_all_ask()
        lanes.wait_until(lambda: self._taken > taken)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome[slot]

    def leave(self, slot: int) -> None:
        self._present.discard(slot)
        self._step_if_all_ask()

    def is_to_blame(self, error: Exception) -> bool:
        """Whether a run that met this error might do without it alone. Memory can run out as the stack fills."""
        return not self._has_started and (error is self._outcome or remedy_for(error) == LESS_MEMORY)

    def state_of(self, slot: int) -> TrainState:
        return self.seated[slot][1] if self._state is None else _one_of(self._state, np.int32(slot))

    def memory(self) -> int | None:
        """Of one slot."""
        return None if self._state is None else bytes_of(self._step) // self.size

    def _step_if_all_ask(self) -> None:
        if not self._asked or self._present - self._asked.keys():
            return
        vacant = next(iter(self._asked.values()))[0], 0.0
        features, rates = zip(*(self._asked.get(slot, vacant) for slot in range(self.size)), strict=True)
        try:
            if self._state is None:
                started = lanes.clock()
                self._start(features)
                self.seconds_to_start = lanes.clock() - started
            self._state, self._outcome = self._step(self._state, features, *self._numbers, np.array(rates, np.float32))
            if not self._has_started:
                jax.block_until_ready(self._outcome)  # A device may say only now that the step does not fit.
                self._has_started = True
        except Exception as error:
            self._outcome = error
        self._asked.clear()
        self._taken += 1
        lanes.announce()

    def _start(self, features: tuple[Features, ...]) -> None:
        first = min(self._asked)
        setups, states = zip(*(self.seated[s if s in self._asked else first] for s in range(self.size)), strict=True)
        own = [{name: x for name, x in setup.numbers.items() if name not in _SHARED} for setup in setups]
        state, numbers = _stacked(states), _stacked(own)
        self._numbers = numbers, {name: setups[0].numbers[name] for name in _SHARED}
        compiled = _compiled(setups[0].programs, self.size)
        if not compiled:
            arguments = state, features, *self._numbers, np.zeros(self.size, np.float32)
            compiled.append(_compile(setups[0].programs, arguments))
        self._step, self._state = compiled[0], state
        for array in jax.tree.leaves([self.seated[slot][1] for slot in self._asked]):
            array.delete()


class Seat(NamedTuple):
    stack: Stack
    slot: int

    @property
    def place(self) -> list[int]:
        """As a manifest records it."""
        return [self.stack.size, self.slot]

    @property
    def state(self) -> TrainState:
        return self.stack.state_of(self.slot)

    @property
    def seconds_to_start(self) -> float:
        return self.stack.seconds_to_start

    def step(self, features: Features, lr: float) -> jax.Array:
        return self.stack.step(self.slot, features, lr)

    def memory(self) -> int | None:
        return self.stack.memory()


Stepper = Alone | Seat


def stepper(setup: Setup, state: TrainState, seat: Seat | None) -> Stepper:
    if seat is None:
        return Alone(setup, state)
    seat.stack.seated[seat.slot] = setup, state
    return seat


def lone_seat(place: list[int] | None) -> Seat | None:
    """For a run that repeats its place in a stack, without its neighbours."""
    return Seat(Stack(place[0], place[1:]), place[1]) if place else None


def has_stepped(folder: RunFolder) -> bool:
    """Until it has, a run is not bound to the place or the devices that it was given."""
    return any(read_metrics(folder.metrics)) or any(saved_steps(folder.checkpoints))


@jax.jit
def _stacked(trees: Any) -> Any:
    return jax.tree.map(lambda *each: jnp.stack(each), *trees)


@jax.jit
def _one_of(state: TrainState, slot: Any) -> TrainState:
    return jax.tree.map(lambda x: x[slot], state)


@lru_cache(8)
def _compiled(programs: CompiledSteps, size: int) -> list[Any]:
    return []


def _compile(programs: CompiledSteps, arguments: tuple[Any, ...]) -> Any:
    def stacked_step(
        state: TrainState, features: Any, own: Hyperparams, shared: Hyperparams, rates: Any
    ) -> tuple[TrainState, Any]:
        step = jax.vmap(lambda state, features, own, lr: programs.packed_step(state, features, own | shared, lr))
        state, metrics = step(state, _stacked(features), own, rates)
        return state, list(metrics)

    CompiledSteps.compilations += 1
    with programs.tracing():
        return programs.compile(jax.jit(stacked_step, donate_argnums=0).trace(*arguments))
