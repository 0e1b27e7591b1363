"""Measuring whether trials of one kind go faster one by one, side by side, or stacked."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxformer.config.schema import Config
from jaxformer.parallel import lanes
from jaxformer.parallel.runtime import core_count, memory_of
from jaxformer.training.setup import Inputs, Setup
from jaxformer.training.stepping import Seat, Stack, Stepper, stepper

logger = logging.getLogger(__name__)

FEWEST_STEPS = 400  # Of all the trials together. With fewer, measuring costs more than it can save.
SECONDS = 0.25  # Of each measurement.
FILLS_DEVICE = 0.1  # Seconds of a step that leaves no room for another.
GAIN = 1.15  # A smaller one may be noise.
MOST_AT_ONCE = 8


class Pace(NamedTuple):
    lanes: int = 1
    devices_each: int | None = None  # None: the lanes share their devices.
    stacked: bool = False

    def __str__(self) -> str:
        how = "stacked" if self.stacked else "on devices of their own" if self.devices_each else "side by side"
        return f"{self.lanes} {how}" if self.lanes > 1 else "one at a time"


def side_by_side(count: int, mesh_size: int) -> Pace:
    """On devices of their own if there are enough. Programs that span devices could deadlock if they shared them."""
    if count > 1 and count * mesh_size <= jax.device_count():
        return Pace(count, mesh_size)
    return Pace(count) if mesh_size == 1 else Pace(min(count, jax.device_count() // mesh_size), mesh_size)


def fastest(config: Config, trials: int, may_stack: bool) -> Pace:
    """Only a stack changes a result's last bits. On a CPU it gains less than lanes do, so it is not tried there."""
    setup = Setup(Inputs.of(config))
    size, device = setup.mesh.size, setup.mesh.devices.flat[0]
    is_cpu, alone = device.platform == "cpu", _seconds(setup, Pace(), 2)
    has_idle_devices = not is_cpu and 2 * size <= jax.device_count()
    options = [side_by_side(min(trials, jax.device_count() // size), size)] * has_idle_devices
    if size == 1 and alone < FILLS_DEVICE:
        most = min(trials, MOST_AT_ONCE, memory_of(device) // (3 * setup.programs.step_bytes))
        # One more than the cores, since a lane that is setting up or saving leaves its core idle.
        options += [Pace(min(most, core_count() + 1))] * (is_cpu and core_count() > 1)
        options += [Pace(most, stacked=True)] * (may_stack and not is_cpu and not config.train.deterministic)
    if not (options := [pace for pace in options if pace.lanes > 1]):
        return Pace()
    steps = min(max(round(SECONDS / alone), 2), 200)
    alone = _seconds(setup, Pace(), steps)
    gain, best = max(((alone / _seconds(setup, pace, steps), pace) for pace in options), key=lambda pair: pair[0])
    logger.info("With %s, steps ran %.2f times as fast as one at a time.", best, gain)
    return best if gain > GAIN else Pace()


def _seconds(setup: Setup, pace: Pace, steps: int) -> float:
    """For each step of each trial. The weights are scratch ones, and the rate is 0."""
    stack, ready = Stack(pace.lanes, range(pace.lanes)), dict[int, tuple[Stepper, Any]]()

    def prepare(lane: int) -> None:
        own = Setup(Inputs.of(setup.config)) if pace.devices_each else setup
        ready[lane] = stepper(own, own.initial_state(), Seat(stack, lane) if pace.stacked else None), own.batch(0)

    def take(count: int, lane: int) -> None:
        taker, features = ready[lane]
        metrics = [taker.step(features, 0.0) for _ in range(count)]
        with lanes.waiting():
            jax.block_until_ready(metrics)

    def timed(task: Callable[[int], None]) -> float:
        started = time.perf_counter()
        lanes.run([partial(task, lane) for lane in range(pace.lanes)], pace.devices_each)
        return time.perf_counter() - started

    return [timed(task) for task in (prepare, partial(take, 1), partial(take, steps))][-1] / (steps * pace.lanes)
