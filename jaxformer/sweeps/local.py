"""The local executor. Jobs run in this process, so that they share executables and frozen weights."""

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

from jaxformer.errors import InUse, UserError
from jaxformer.parallel import hosts, lanes
from jaxformer.parallel.mesh import make_mesh
from jaxformer.runs import frozen
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.metrics import read_metrics
from jaxformer.sweeps import pacing, watch
from jaxformer.sweeps.jobs import Job, Sweep
from jaxformer.sweeps.pacing import Pace
from jaxformer.sweeps.stages import within
from jaxformer.training.signals import StopRequest, catching_signals
from jaxformer.training.stepping import Seat, Stack

logger = logging.getLogger(__name__)

MOST_LANES = 256


class Local:
    """`parallel` and `stack` say how many trials run side by side or under one `vmap`. None: as measured."""

    is_here = True

    def __init__(self, parallel: int | None = None, stack: int | None = None) -> None:
        for name, count in (("parallel", parallel), ("stack", stack)):
            if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_LANES):
                raise UserError(f"--{name} is a whole number from 1 to {MOST_LANES}, not {count!r}.")
        if (parallel or 1) > 1 and (stack or 1) > 1:
            raise UserError("Trials run side by side or stacked. Give --parallel or --stack, not both.")
        if max(parallel or 1, stack or 1) > 1 and hosts.count() > 1:
            raise UserError("Several hosts run one trial at a time. Leave out --parallel and --stack.")
        self._parallel, self._stack = parallel, stack
        self._paces: dict[str, Pace] = {}
        self._stop = StopRequest()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with frozen.keeping(), catching_signals(self._stop):
            yield

    def has_stopped(self) -> bool:
        return any(hosts.gather(bool(self._stop), "going on to the next trial"))

    def run(self, sweep: Sweep, jobs: list[Job]) -> list[Job]:
        """Returns those that it tried, and so not those that another launcher holds."""
        tried: list[Job] = []
        kinds = defaultdict(list)
        for job in jobs:
            is_apart = job.base or watch.is_suspect(job.task) or watch.crash_of(job.task)
            kinds[job if is_apart else sweep.plan.by_name[job.name].kind].append(job)

        def attempt(job: Job, seat: Seat | None = None) -> None:
            try:
                sweep.do(job, self._stop, seat)
                tried.append(job)
            except InUse:
                pass
            finally:
                if seat:
                    seat.stack.leave(seat.slot)

        def drain(queue: deque[Job]) -> None:
            while queue and not self.has_stopped():
                attempt(queue.popleft())

        for own in kinds.values():
            if self.has_stopped():
                break
            pace = self._pace(sweep, own)
            stacks, rest = _stacks(sweep, own, pace)
            for seats in (seats for seats in stacks if not self._stop):
                lanes.run([partial(attempt, *each) for each in seats], on_error=self._stop.make)
            count = 1 if pace.stacked else min(pace.lanes, len(rest))
            lanes.run([partial(drain, deque(rest))] * max(count, 1), pace.devices_each, self._stop.make)
        return tried

    def _pace(self, sweep: Sweep, jobs: list[Job]) -> Pace:
        trial = sweep.plan.by_name[jobs[0].name]
        if len(jobs) == 1 or hosts.count() > 1:
            return Pace()
        size = make_mesh(trial.config).size
        if (self._stack or 1) > 1:
            if size > 1:
                raise UserError(f"--stack needs trials on one device, and these take {size}. Set mesh.data=1.")
            return Pace(self._stack or 1, stacked=True)
        if self._parallel:
            return pacing.side_by_side(self._parallel, size)
        if trial.kind not in self._paces and len(jobs) * trial.config.train.steps >= pacing.FEWEST_STEPS:
            self._paces[trial.kind], task = Pace(), f"measuring {trial.name}"
            if not watch.crash_of(task):
                try:
                    with watch.working_on(task):
                        may_stack = self._stack is None and not sweep.plan.experiment.halving
                        self._paces[trial.kind] = pacing.fastest(
                            within(trial.config, sweep.workdir), len(jobs), may_stack
                        )
                except Exception as error:  # If the trials have the same fault, each will say so.
                    logger.info("These trials run one at a time, since measuring met %r.", error)
        return self._paces.get(trial.kind, Pace())


def _stacks(sweep: Sweep, jobs: list[Job], pace: Pace) -> tuple[list[list[tuple[Job, Seat]]], list[Job]]:
    """New trials fill stacks in order, and one that has begun goes back to its place. Then those that run alone."""
    stacks: list[tuple[int, dict[int, Job]]] = []
    fresh, rest = list[Job](), list[Job]()
    for job in jobs:
        folder = RunFolder(sweep.workdir / job.name)
        manifest = folder.manifest() if len(jobs) > 1 and hosts.count() == 1 else None
        if manifest and pace.stacked and manifest.get("stack") and not any(read_metrics(folder.metrics)):
            manifest = None  # Its stack was killed as it formed, and those who had no folder yet need their places too.
        if manifest and manifest.get("stack"):
            size, slot = manifest["stack"]
            if not (room := next((own for n, own in stacks if n == size and slot not in own), {})):
                stacks.append((size, room))
            room[slot] = job
        else:  # A paused trial would leave a slot that costs as much as before.
            (fresh if pace.stacked and not manifest and job.until is None else rest).append(job)
    for start in range(0, len(fresh), pace.lanes):
        own = fresh[start : start + pace.lanes]
        stacks += [(len(own), dict(enumerate(own)))] * (len(own) > 1)
        rest += own * (len(own) == 1)
    made = [(Stack(size, own), own) for size, own in stacks]
    return [[(job, Seat(stack, slot)) for slot, job in own.items()] for stack, own in made], rest
