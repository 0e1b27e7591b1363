"""The one loop. The host stays a couple of steps ahead of the devices and reads their metrics late."""

import contextlib
import math
from collections import deque
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxformer.checkpoints.checkpoints import Checkpoints
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import Metrics, MetricsLog, NoLog, read_metrics
from jaxformer.data.batches import prefetched
from jaxformer.models import weights
from jaxformer.parallel import hosts, lanes
from jaxformer.parallel.runtime import peak_flops
from jaxformer.parallel.spanning import Vote
from jaxformer.training.early_stopping import EarlyStopping
from jaxformer.training.profile import Profile
from jaxformer.training.progress import ProgressDisplay
from jaxformer.training.schedules import learning_rate
from jaxformer.training.setup import Setup
from jaxformer.training.signals import StopRequest
from jaxformer.training.step import TrainState
from jaxformer.training.stepping import Stepper

STEPS_AHEAD = 2  # Enough that the devices never wait, and few enough that a stop is prompt.


class Loop:
    def __init__(self, setup: Setup, folder: RunFolder, checkpoints: Checkpoints, stepper: Stepper) -> None:
        self.setup, self.config, self.checkpoints, self._stepper = setup, setup.config, checkpoints, stepper
        self.first_step, self._folder = int(self.state.step), folder.path
        self._peak_flops = peak_flops(list(setup.mesh.devices.flat), self.config.model.dtype)
        shown = self.config.log.progress and hosts.is_first() and not lanes.are_several()
        self._log = MetricsLog(folder.metrics, self.first_step, self.config) if hosts.is_first() else NoLog()
        self._progress = ProgressDisplay(self.first_step, self.config.train.steps, shown)
        self._pending: deque[tuple[int, float, jax.Array, jax.Array | None]] = deque()
        self._profile = Profile(self.config.log.profile, folder.path, self._wait)
        self._latest: Metrics = hosts.run_on_main(lambda: self._log.last)
        evaluated = hosts.run_on_main(lambda: [row for row in read_metrics(folder.metrics) if "eval/loss" in row])
        self._selection = EarlyStopping(self.config.eval, evaluated)
        # A signal reaches one host, or each at another step. They vote with each step, and read that with its metrics.
        self._vote = Vote(setup.mesh) if hosts.count() > 1 else None
        self._voted_to_stop = False
        self._divergence: str | None = None
        self._timed = lanes.clock(), self.first_step

    @property
    def state(self) -> TrainState:
        return self._stepper.state

    def run(self, row_offset: int, stop: StopRequest, until: int | None = None) -> dict[str, Any]:
        """Trains until the end, the step `until`, a divergence or a request to stop, and saves the last sound state."""
        with contextlib.closing(self._log), contextlib.closing(self._progress), self._profile:
            try:
                self._take_steps(row_offset, stop, until)
            finally:  # Hosts that failed at different steps must not leave work queued for the next trial.
                self._wait()
        step = int(self.state.step)
        self._save(step)
        result: dict[str, Any] = {"status": "done", "step": step}
        if self._divergence:
            result |= {"status": "diverged", "reason": self._divergence}
        elif not self._is_last(step):
            result["status"] = "stopped"
            if step == until:
                held_out = self._latest if step > self.first_step and self._evaluates(step) else self._held_out(step)
                own = {name: value for name, value in held_out.items() if name.startswith("eval/")}
                hosts.run_on_main(RunFolder(self._folder).add_pause, step, own)
        elif step < self.config.train.steps:
            result["reason"] = f"{self.config.eval.metric} had no new best in {self.config.eval.patience} evaluations."
        chosen = self._selection.step if result["status"] == "done" else None
        result["params_sha256"] = weights.sha256(self.setup.variables(self._params_of(chosen)))
        self.checkpoints.wait()
        metrics = {
            name: value for name, value in self._latest.items() if name != "step" and not name.startswith("speed/")
        }
        if chosen:
            result, metrics = result | {"chosen_step": chosen}, metrics | self._selection.metrics
        return result | {"metrics": {"eval/loss": None} | metrics}

    def _take_steps(self, row_offset: int, stop: StopRequest, until: int | None) -> None:
        config, setup = self.config, self.setup
        steps, size = config.train.steps, config.train.batch_size
        last = steps if until is None else min(until, steps)
        rows = range(row_offset + self.first_step * size, row_offset + last * size, size)
        batches = prefetched(setup.batch, rows)
        if steps and not self.first_step:
            setup.validation.sanity_check(setup.variables(self.state.params))
            setup.retention.sanity_check(setup.variables(self.state.params))
            self._timed = lanes.clock(), 0
        for step, features in enumerate(batches, self.first_step + 1):
            if (self._voted_to_stop if self._vote else stop) or self._divergence or self._selection.exhausted:
                break
            lr = learning_rate(config.optim, steps, step)
            with self._profile.around(step):
                metrics = self._stepper.step(features, lr)
                self._pending.append((step, lr, metrics, self._vote.cast(bool(stop)) if self._vote else None))
            if step == self.first_step + 1:
                self._timed = self._timed[0] + self._stepper.seconds_to_start, self._timed[1]
            saves = _every(config.checkpoint.every, step) or step in self.checkpoints.milestones
            self._settle(0 if saves or self._evaluates(step) else STEPS_AHEAD)
            self.checkpoints.raise_if_failed()
            if (saves or self._selection.step == step) and not self._divergence:
                self._log.publish()
                self._save(step)
        self._settle(0)
        if self.first_step == steps and self._latest.get("step") != steps:  # No step, or the log has lost its end.
            self._latest = self._evaluate(steps)
        if self.first_step == steps:
            self._check_evaluation(steps, self._latest)

    def _wait(self) -> None:
        jax.block_until_ready([queued[2:] for queued in self._pending])

    def _settle(self, ahead: int) -> None:
        """Reads, evaluates and logs every queued step but the newest `ahead`."""
        while len(self._pending) > ahead and not self._divergence:
            step, lr, values, votes = self._pending.popleft()
            self._voted_to_stop |= bool(votes)
            with lanes.waiting():
                fetched = np.asarray(values).tolist()
            metrics: Metrics = dict(zip(self.setup.programs.metric_names, fetched, strict=True))
            metrics["train/lr"] = lr
            self._latest = metrics
            if metrics.pop("diverged"):
                self._divergence = self._describe_divergence(step, metrics)
            if self._divergence or self._evaluates(step) or _every(self.config.log.every, step) or step == 1:
                metrics |= self._speed(step)
                if self._evaluates(step) and not self._divergence:
                    metrics |= self._evaluate(step)
                    self._check_evaluation(step, metrics)
                    self._timed = lanes.clock(), step
                self._log.write(step, metrics)
                self._progress.update(step, metrics)

    def _evaluates(self, step: int) -> bool:
        return step == self.config.train.steps or _every(self.config.eval.every, step)

    def _held_out(self, step: int, keep_in: Path | None = None) -> Metrics:
        setup, params = self.setup, self.state.params
        metrics = setup.evaluate(params, "eval")
        if math.isfinite(metrics["eval/loss"]):  # A task would refuse other weights, and hide that they diverged.
            variables = setup.variables(params)
            setup.validation.check_causality(variables)
            metrics |= setup.validation.metrics(variables, "eval", keep_in, step)
        return metrics

    def _evaluate(self, step: int) -> Metrics:
        """At the last step, the chosen weights also meet the test data, and their predictions are saved."""
        setup = self.setup

        def task(params: weights.Tree, *arguments: Any) -> Metrics:
            return setup.validation.metrics(setup.variables(params), *arguments)

        known_last = step == self.config.train.steps and self.config.eval.choose == "last"
        metrics = self._held_out(step, self._folder if known_last else None)
        self._selection.observe(step, metrics)
        if math.isfinite(metrics["eval/loss"]) and self._is_last(step):
            params, chosen = self._params_of(self._selection.step), self._selection.step or step
            if not known_last:
                task(params, "eval", self._folder, chosen)
            metrics |= setup.evaluate(params, "test") if "test" in setup.corpus.held_out else {}
            metrics |= task(params, "test", self._folder, chosen)
            metrics |= setup.retention.metrics(setup.variables(params), self._folder, chosen)
        return metrics

    def _is_last(self, step: int) -> bool:
        return step == self.config.train.steps or self._selection.exhausted

    def _params_of(self, step: int | None) -> weights.Tree:
        if step is None or step == int(self.state.step):
            return self.state.params
        return self.checkpoints.params_of(step, self.setup.programs.abstract_state.params)

    def _check_evaluation(self, step: int, metrics: Metrics) -> None:
        # No later step looks at the weights that the last one leaves.
        loss = math.nan if metrics["eval/loss"] is None else metrics["eval/loss"]
        if self._is_last(step) and not (math.isfinite(loss) and loss <= (self.config.train.max_loss or loss)):
            self._divergence = f"After the last step the held-out loss was {loss:.4g}."

    def _describe_divergence(self, step: int, metrics: Metrics) -> str:
        loss, limit = metrics["train/loss"], self.config.train.max_loss
        beyond = f" (train.max_loss is {limit:g})" if limit and loss > limit else ""
        return (
            f"Step {step} was not applied: its loss was {loss:.4g}{beyond}, its gradient norm"
            f" {metrics['train/grad_norm']:.4g} and the weights' norm after it {metrics['train/weight_norm']:.4g}."
        )

    def _save(self, step: int) -> None:
        started = lanes.clock()
        self.checkpoints.save(step, self.state.durable(), self._selection.step)
        self._timed = self._timed[0] + lanes.clock() - started, self._timed[1]

    def _speed(self, step: int) -> Metrics:
        """Since the last logged step, without the pauses for evaluating and saving."""
        (then, earlier), self._timed = self._timed, (lanes.clock(), step)
        rate = (step - earlier) * self.config.train.batch_size / (self._timed[0] - then)
        return {
            "speed/tokens_per_second": rate * self.setup.lengths.tokens,
            "speed/utilisation": rate * self.setup.flops_per_row / self._peak_flops,
        }


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0
