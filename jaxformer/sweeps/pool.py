"""Running jobs at once on a CPU, each on cores of its own: one in this process, and one in each worker process."""

import contextlib
import logging
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxformer.parallel import compile_once, threads
from jaxformer.parallel.limits import free_memory
from jaxformer.parallel.worker import Lost
from jaxformer.sweeps import trial_worker, watch
from jaxformer.sweeps.jobs import Job, Sweep, with_remedy
from jaxformer.sweeps.trial_worker import CannotServe, Launcher, TrialWorker
from jaxformer.training.signals import StopRequest

logger = logging.getLogger(__name__)

PROCESS_BYTES = 3 * 2**28  # JAX, the compiler and Orbax, with room to spare.
STEPS_OF_MEMORY = 3  # A trial also evaluates, and copies its state to save it.


class Share(NamedTuple):
    processes: int
    threads: int  # Of each.

    def __str__(self) -> str:
        return f"{self.processes} at once with {threads.in_words(self.threads)} each"


class Pool:
    """The workers outlast a round of jobs, and keep what they have traced."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop, self.workers = stop, list[TrialWorker]()
        self.step_bytes: dict[str, int] = {}  # By kind, as far as they have been compiled.
        self.is_refused = False  # Whether workers cannot run this sweep.
        self.most: int | None = None  # Processes, once the system has killed one.
        self._free: int | None = None
        self._launcher: Launcher | None = None
        self._turns: Path | None = None
        self._opened = contextlib.ExitStack()

    def close(self) -> None:
        self._keep(0)
        self._opened.close()
        self._turns = None

    def room(self) -> int:
        """How many processes fit in memory, if each runs the largest step so far. A process keeps what it has taken."""
        if self._free is None:
            self._free = free_memory()
        each = PROCESS_BYTES + STEPS_OF_MEMORY * max(self.step_bytes.values(), default=0)
        fitting = max((self._free + PROCESS_BYTES) // each, 1)  # The launcher has had its own.
        return min(fitting, self.most or fitting)

    def turns(self) -> Path:
        """From the first call on, this process and the workers compile each program once between them."""
        if self._turns is None:
            self._turns = Path(self._opened.enter_context(tempfile.TemporaryDirectory(prefix="jaxformer-")))
            self._opened.enter_context(compile_once.among(self._turns))
        return self._turns

    def run(self, sweep: Sweep, costs: Mapping[Job, float], share: Share) -> tuple[list[Job], list[Job]]:
        """Returns the jobs that were tried, and those that are left because this share has turned out not to work."""
        if self.workers and self.workers[0].threads != share.threads:
            self._keep(0)
        self._keep(self.room() - 1)
        while len(self.workers) < share.processes - 1:
            self.workers.append(TrialWorker(share.threads, self.turns()))
        try:
            self._launcher = self._launcher or Launcher.of(sweep)
        except CannotServe as error:
            self.refuse(error)
            return [], list(costs)
        ongoing = _Round(self, sweep, costs, share, self._launcher)
        ongoing.run()
        if self.is_refused:
            self._keep(0)
        return ongoing.tried, ongoing.waiting

    def refuse(self, cause: object) -> None:
        if not self.is_refused:
            logger.warning(
                "The trials share one process, which is slower on many cores. %s Workers need your code in the"
                " experiment's file or in the config's imports.",
                cause,
            )
        self.is_refused = True

    def _keep(self, count: int) -> None:
        while len(self.workers) > count:
            self.workers.pop().close()


class _Round:
    """Each process takes the next job when it is free. A thread of the launcher waits on each worker."""

    def __init__(self, pool: Pool, sweep: Sweep, costs: Mapping[Job, float], share: Share, launcher: Launcher) -> None:
        self._pool, self._sweep, self._costs, self._share, self._launcher = pool, sweep, costs, share, launcher
        self._stop, self._workers = pool.stop, pool.workers[: share.processes - 1]
        self.waiting, self.tried = sorted(costs, key=costs.__getitem__, reverse=True), list[Job]()
        self._lost: list[Job] = []
        self._errors: list[BaseException] = []
        self._kinds: dict[TrialWorker | None, str] = {}  # Of each process's latest job. None is the launcher.
        self._lock, self._has_answered = threading.Lock(), threading.Event()

    def run(self) -> None:
        with self._passing_on_signals():
            feeders = [threading.Thread(target=self._feed, args=(each,), daemon=True) for each in self._workers]
            with self._beside(feeders), threads.using(self._share.threads):
                self._take_jobs(None)
            if self._errors:
                raise self._errors[0]
            while self._lost and not (self._stop or self._pool.is_refused):
                self._try_alone(self._lost.pop(0))
        self.waiting += self._lost

    @contextlib.contextmanager
    def _beside(self, feeders: list[threading.Thread]) -> Iterator[None]:
        for feeder in feeders:
            feeder.start()
        try:
            try:
                yield
            except Exception as error:
                self._errors.append(error)
                self._stop.make()
            for feeder in feeders:
                feeder.join()
        except BaseException:  # A second Ctrl-C waits for no save.
            self._stop.make()
            for worker in self._workers:
                worker.kill()
            for feeder in feeders:
                feeder.join(10)
            raise

    @contextlib.contextmanager
    def _passing_on_signals(self) -> Iterator[None]:
        """A worker has a session of its own, so the terminal's signals do not reach it."""
        is_over = threading.Event()

        def pass_on() -> None:
            while not is_over.wait(0.1):
                for worker in self._workers if self._stop else ():
                    worker.stop()

        threading.Thread(target=pass_on, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _feed(self, worker: TrialWorker) -> None:
        try:
            self._take_jobs(worker)
        except BaseException as error:
            self._errors.append(error)
            self._stop.make()
        finally:
            self._has_answered.set()

    def _take_jobs(self, worker: TrialWorker | None) -> None:
        while self._goes_on() and self.waiting and self._is_loaded(worker) and (job := self._next(worker)):
            try:
                self._attempt(worker, job)
            except Lost as error:
                self._lost.append(job)
                if error.status == -signal.SIGKILL:  # Memory may have run out.
                    self._pool.most = max(self._share.processes - 1, 2)
                if not self._stop:
                    cause, folder = watch.cause_of(error.status or 0), self._sweep.workdir / job.name
                    logger.warning("A worker was lost. %s The trial in %s will be tried alone.", cause, folder)

    def _goes_on(self) -> bool:
        with self._lock:
            return not (self._stop or self._pool.is_refused) and self._pool.room() >= self._share.processes

    def _is_loaded(self, worker: TrialWorker | None) -> bool:
        if worker:
            try:
                worker.load(self._launcher, self._sweep, next(iter(self._costs)))
            except (CannotServe, Lost) as error:
                if not self._stop:
                    self._pool.refuse(error if isinstance(error, CannotServe) else f"A worker did not start: {error}.")
                return False
            finally:
                self._has_answered.set()
        return True

    def _next(self, worker: TrialWorker | None) -> Job | None:
        """One of the longest. Of those, first a kind that this process has traced, and then one that no other has."""

        def rank(job: Job) -> tuple[bool, bool]:
            return self._kind(job) != self._kinds.get(worker), self._kind(job) in self._kinds.values()

        with self._lock:
            if not self.waiting:
                return None
            least = self._costs[self.waiting[0]] / 2
            job = min((job for job in self.waiting if self._costs[job] >= least), key=rank)
            self.waiting.remove(job)
            self._kinds[worker] = self._kind(job)
            return job

    def _kind(self, job: Job) -> str:
        return self._sweep.plan.by_name[job.name].kind

    def _compile(self, worker: TrialWorker | None, job: Job) -> None:
        """The compiler says how much memory a step takes, before any is taken."""
        if self._kind(job) not in self._pool.step_bytes:
            needed = worker.step_bytes(self._sweep, job) if worker else trial_worker.step_bytes(self._sweep, job)
            with self._lock:
                self._pool.step_bytes[self._kind(job)] = needed

    def _attempt(self, worker: TrialWorker | None, job: Job, is_alone: bool = False) -> None:
        """A job that this share turns out not to suit goes back among the waiting ones."""
        try:
            self._compile(worker, job)
            self._has_answered.wait()  # Should no worker serve, a trial on few threads would be slow for nothing.
            if not (is_alone or self._goes_on()):
                self.waiting.append(job)
            elif (worker.attempt if worker else trial_worker.attempt)(self._sweep, job, self._stop):
                self.tried.append(job)
        except CannotServe as error:
            self._pool.refuse(error)
            self.waiting.append(job)

    def _try_alone(self, job: Job) -> None:
        """With the machine to itself, which shows whether it was this trial that killed its worker."""
        worker, *others = self._workers
        for other in others:
            other.close()
        try:
            if self._is_loaded(worker):
                self._attempt(worker, job, is_alone=True)
            else:
                self.waiting.append(job)
        except Lost as error:
            if not self._stop:
                self._sweep.fail(job, with_remedy(watch.cause_of(error.status or 0)))
                self.tried.append(job)
