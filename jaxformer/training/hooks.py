"""The built-in callbacks, which make a loop of steps a run: evaluating, logging, saving and stopping."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jaxformer.checkpoints.metrics import Metrics, MetricsLog, NoLog, read_metrics
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record
from jaxformer.models import weights
from jaxformer.parallel import hosts
from jaxformer.parallel.runtime import peak_flops
from jaxformer.parallel.spanning import Vote
from jaxformer.training import set_scores
from jaxformer.training.callbacks import STOPPED, Callback, Step
from jaxformer.training.checks import check_run
from jaxformer.training.early_stopping import EarlyStopping
from jaxformer.training.guards import UserCallbacks
from jaxformer.training.profile import Profiling
from jaxformer.training.progress import ProgressDisplay
from jaxformer.training.rollouts import TIED_STEPS, why_tied
from jaxformer.training.run import Run
from jaxformer.training.samples import SavingSamples
from jaxformer.training.signals import StopRequest


class BuiltIn(contextlib.ExitStack):
    """The callbacks of a run that goes on from the step `first`. Entering opens its log, and tries its evaluation."""

    def __init__(self, run: Run, first: Step) -> None:
        super().__init__()
        self._run, self._first = run, first

    def __enter__(self) -> "BuiltIn":
        run, first, trainer = self._run, self._first, self._first.trainer
        with contextlib.ExitStack() as opened:
            self._logging = logging = opened.enter_context(contextlib.closing(Logging(run, first)))
            profiling = Profiling(run.config.log.profile, run.folder.path, first.stepper.shares_process())
            self._profiling = opened.enter_context(contextlib.closing(profiling))
            self.stopping = opened.enter_context(contextlib.closing(Stopping(first.stepper.stop, trainer.mesh)))
            self._evaluating = Evaluating(run, logging.stopwatch)
            self._saving = Saving(run, logging, self._evaluating.early_stopping)
            first.metrics = hosts.run_on_main(lambda: logging.log.last)
            self._evaluating.begin(first)
            self.enter_context(opened.pop_all())
        return self

    def in_order(self) -> list[Callback]:
        """A step's line in the log has its evaluation, and is written before its checkpoint."""
        trainer = self._first.trainer
        added = [UserCallbacks(trainer, self._first.state)] if trainer.callbacks else []
        writing = [self._logging, SavingSamples(self._run), self._saving]
        return [self._profiling, *added, self.stopping, self._evaluating, *writing]

    def result(self, last: Step) -> RunResult:
        """Saves the last state, and says how the run ended."""
        self._saving.save(last.state)
        result = self._evaluating.result(last)
        self._run.checkpoints.wait()
        last.stepper.stop.has_progress |= last.number > self._first.number
        return result


class Stopwatch:
    """Times the steps, without the pauses for compiling, evaluating and saving."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._started = clock, clock()

    def skip(self, seconds: float) -> None:
        self._started += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = self._clock()
        yield
        self.skip(self._clock() - started)

    def lap(self) -> float:
        started, self._started = self._started, self._clock()
        return self._started - started


class Logging(Callback):
    """Writes metrics.jsonl and shows progress."""

    def __init__(self, run: Run, first: Step) -> None:
        self._config, self._manifest = config, manifest = run.config, run.manifest
        self._peak_flops = peak_flops(list(first.trainer.mesh.devices.flat), config.model.dtype)
        self.log = NoLog()
        if hosts.is_first():
            self.log = MetricsLog(run.folder.metrics, first.number, config.log, record.to_flat(config), manifest)
        shown = config.log.progress and hosts.is_first() and not first.stepper.shares_process()
        self._progress = ProgressDisplay(first.number, config.train.steps, shown)
        self._first = self._logged = first.number
        self.stopwatch = Stopwatch(first.stepper.clock)

    def waits_at(self, number: int) -> bool:
        return False

    def before_step(self, step: Step) -> None:
        if step.number == self._first + 1:
            self.stopwatch.lap()

    def after_step(self, step: Step) -> None:
        if step.number == self._first + 1:
            self.stopwatch.skip(step.stepper.seconds_compiling)
        if (
            step.divergence
            or "eval/loss" in step.metrics
            or step.number == 1
            or _every(self._config.log.every, step.number)
        ):
            rate, self._logged = (step.number - self._logged) / self.stopwatch.lap(), step.number
            step.metrics["speed/tokens_per_second"] = rate * self._manifest.tokens_per_step
            step.metrics["speed/utilisation"] = rate * self._manifest.flops_per_step / self._peak_flops
            self.log.write(step.number, step.metrics)
            self._progress.update(step.number, step.metrics)

    def close(self) -> None:
        self._progress.close()
        self.log.close()


class Evaluating(Callback):
    """Scores the held-out data, stops early, and chooses the checkpoint that stands for the run."""

    def __init__(self, run: Run, stopwatch: Stopwatch) -> None:
        self._run, self._config, self._stopwatch = run, run.config, stopwatch
        logged = hosts.run_on_main(lambda: [row for row in read_metrics(run.folder.metrics) if "eval/loss" in row])
        self.early_stopping = EarlyStopping(run.config, logged)

    def waits_at(self, number: int) -> bool:
        return self._config.evaluates_at(number)

    def after_step(self, step: Step) -> None:
        if not step.divergence and (self.waits_at(step.number) or STOPPED in step.metrics):
            with self._stopwatch.paused():
                step.metrics |= self._evaluate(step)
            self._judge(step)

    def begin(self, first: Step) -> None:
        """`first` is the step that the run goes on from, with the log's last line. That may have been its last."""
        trainer, variables = first.trainer, first.trainer.variables(first.state.params)
        if first.number < self._config.train.steps:
            check_run(trainer, first.state.params, first.number)
            trainer.validation.try_sets(trainer.compiled, trainer.hyperparams, first.state.params, variables)
        if self._config.train.steps and not first.number:
            trainer.validation.sanity_check(variables)
            trainer.retention.sanity_check(variables)
        if first.number == self._config.train.steps != first.metrics.get("step"):  # No step, or the log lost its end.
            first.metrics = self._evaluate(first)
        self._judge(first)

    def result(self, last: Step) -> RunResult:
        settings, number = self._config.eval, int(last.state.step)
        status, reason = "diverged" if last.divergence else "done" if last.is_last else "stopped", last.divergence
        if status == "done" and STOPPED in last.metrics:
            reason = "A callback stopped the run."
        elif status == "done" and number < self._config.train.steps:
            reason = f"{self.early_stopping.metric} had no new best in {settings.patience} evaluations."
        if status == "done" and number and last.metrics.get(TIED_STEPS) == number:
            reason = f"{reason or ''} In every step, {why_tied(last.metrics, self._config)}".strip()
        metrics = {name: x for name, x in last.metrics.items() if name != "step" and not name.startswith("speed/")}
        had = self._run.manifest.sets or {}
        if chosen := self.early_stopping.step if status == "done" else None:
            # A set may have been added since that step. It is then scored afterwards, on the chosen weights.
            metrics = set_scores.without(metrics, had) | self.early_stopping.metrics
        metrics = set_scores.without(metrics, had.keys() - settings.named_sets.keys())
        sha256 = weights.sha256(last.trainer.variables(self._params_of(chosen, last)))
        return RunResult(status, number, sha256, reason, chosen, {"eval/loss": None} | metrics)

    def _evaluate(self, step: Step) -> Metrics:
        """At the last step, the chosen weights also meet the test data, and their predictions are saved."""
        trainer, folder = step.trainer, self._run.folder.path
        is_final = step.number == self._config.train.steps and self._config.eval.choose == "last"
        metrics = trainer.evaluate(step.state, folder if is_final else None)
        self.early_stopping.observe(step.number, metrics)
        if math.isfinite(metrics["eval/loss"]) and self._is_last(step):
            chosen = self.early_stopping.step or step.number
            variables = trainer.variables(params := self._params_of(chosen, step))
            if not is_final:
                trainer.validation.metrics(variables, "eval", folder, chosen)
            if "test" in trainer.corpus.held_out:
                metrics |= trainer.validation.loss(trainer.compiled, trainer.hyperparams, params, "test")
            metrics |= trainer.validation.metrics(variables, "test", folder, chosen)
            metrics |= trainer.retention.metrics(variables, folder, chosen)
        return metrics

    def _is_last(self, step: Step) -> bool:
        return step.number == self._config.train.steps or self.early_stopping.exhausted or STOPPED in step.metrics

    def _judge(self, step: Step) -> None:
        step.is_last = self._is_last(step)
        # No later step looks at the weights that the last one leaves.
        loss = math.nan if step.metrics.get("eval/loss") is None else step.metrics["eval/loss"]
        if step.is_last and not (math.isfinite(loss) and loss <= (self._config.train.max_loss or loss)):
            step.divergence = f"After the last step the held-out loss was {loss:.4g}."

    def _params_of(self, number: int | None, now: Step) -> weights.Tree:
        if number in (None, now.number):
            return now.state.params
        return self._run.checkpoints.params_of(number, now.trainer.compiled.abstract_state.params)


class Saving(Callback):
    """Saves at each checkpoint.every-th step, at the milestones, and at a new best."""

    def __init__(self, run: Run, logging: Logging, early_stopping: EarlyStopping) -> None:
        self._checkpoints, self._every = run.checkpoints, run.config.checkpoint.every
        self._run, self._logging, self._early_stopping = run, logging, early_stopping

    def waits_at(self, number: int) -> bool:
        return _every(self._every, number) or number in self._checkpoints.milestones

    def after_step(self, step: Step) -> None:
        self._checkpoints.raise_if_failed()
        if not step.divergence and (self.waits_at(step.number) or self._early_stopping.step == step.number):
            self._logging.log.publish()
            with self._logging.stopwatch.paused():
                self.save(step.state)

    def save(self, state: Any) -> None:
        self._run.record_inputs()
        # A branch may never beat its trunk's best, whatever this run does after they have parted.
        partings = (step for step in self._run.manifest.partings or () if step <= int(state.step))
        self._checkpoints.milestones.update(filter(None, map(self._early_stopping.step_at, partings)))
        self._checkpoints.save(int(state.step), state.durable(), self._early_stopping.step)


class Stopping(Callback):
    """A signal reaches one host, or each at another step. So they vote with each step, and read that with its loss."""

    def __init__(self, request: StopRequest, mesh: Mesh) -> None:
        self._request, self._vote = request, Vote(mesh) if hosts.count() > 1 else None
        self._votes: deque[jax.Array] = deque()
        self._agreed = False

    @property
    def is_due(self) -> bool:
        return self._agreed if self._vote else bool(self._request)

    def waits_at(self, number: int) -> bool:
        return False

    def before_step(self, step: Step) -> None:
        if self._vote:
            self._votes.append(self._vote.cast(bool(self._request)))

    def after_step(self, step: Step) -> None:
        if self._vote:
            self._agreed |= bool(self._votes.popleft())

    def close(self) -> None:
        jax.block_until_ready(list(self._votes))


def _every(period: int, number: int) -> bool:
    return period > 0 and number % period == 0
