"""Callbacks: code that runs on the host around each step. Evaluation, logging and saving are callbacks too."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.metrics import Metrics
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features
from jaxformer.storage.checksums import sha256_of

STOPPED = "train/stopped"  # A request to end is logged, so that a resumed run knows of it.


@dataclass
class Step:
    """One update, as callbacks see it."""

    trainer: Any  # The Trainer. It imports this module, so its type cannot be named here.
    stepper: Any = field(repr=False)
    number: int  # Counted from 1.
    batch: Features = field(default_factory=dict, repr=False)
    lr: float = 0.0
    rollouts: Features = field(default_factory=dict, repr=False)  # An online objective's batch, as it was sampled.
    metrics: Metrics = field(default_factory=dict)
    values: Any = field(default=None, repr=False)  # The metrics on the devices, until `finish` reads them.
    divergence: str | None = None  # Why the run has diverged.
    is_last: bool = False  # Whether the run is done with it, at train.steps or early.

    @property
    def state(self) -> Any:
        """The TrainState: before the update in `before_step`, and after it in `after_step`."""
        return self.stepper.state

    @state.setter
    def state(self, state: Any) -> None:
        self.stepper.state = state

    @property
    def extra(self) -> dict[str, Tree]:
        """What the callbacks' `init` returned. Checkpoints hold it, with the changes made here."""
        return self.state.extra

    @property
    def seed(self) -> int:
        """For whatever is drawn at this step. It follows from the run's seed and the step's number."""
        return int(np.random.SeedSequence([self.trainer.config.seed, self.number]).generate_state(1)[0])

    def log(self, name: str, value: Any) -> None:
        """Adds a number to the step's metrics."""
        if name.startswith(("eval/", "test/")):
            raise UserError(f"A callback logs {name} at a step. Return held-out metrics from its `evaluate` instead.")
        add_metrics(self.metrics, {name: value})

    def stop(self) -> None:
        """Makes this the run's last step."""
        self.metrics[STOPPED] = 1.0

    def finish(self, callbacks: Sequence["Callback"]) -> "Step":
        """Waits for the devices, reads the step's metrics, and shows them to the callbacks."""
        measured = dict(zip(self.trainer.compiled.metric_names, self.stepper.fetch(self.values), strict=True))
        if measured.pop("diverged"):
            loss, max_loss = measured["train/loss"], self.trainer.config.train.max_loss
            beyond = f" (train.max_loss is {max_loss:g})" if loss > (max_loss or math.inf) else ""
            self.divergence = (
                f"Step {self.number} was not applied: its loss was {loss:.4g}{beyond}, its gradient norm"
                f" {measured['train/grad_norm']:.4g} and the weights' norm after it"
                f" {measured['train/weight_norm']:.4g}."
            )
        self.metrics = add_metrics(measured | {"train/lr": float(self.lr)}, self.metrics)
        for callback in callbacks:
            callback.after_step(self)
        return self


class Callback(Option):
    """Subclass it and register it, and list its name in train.callbacks."""

    # The names that it logs, each with whether higher is better, so that a sweep or eval.metric can rank by them.
    metrics: ClassVar[Mapping[str, bool | None]] = {}

    def init(self, trainer: Any, state: Any) -> dict[str, Tree]:
        """What it keeps from step to step, by name: numbers, arrays, or trees of them. They become `step.extra`."""
        return {}

    def before_step(self, step: Step) -> None:
        """May replace `step.batch` or `step.lr`."""

    def after_step(self, step: Step) -> None:
        """`step.metrics` now has the loss."""

    def evaluate(self, trainer: Any, state: Any) -> Mapping[str, float]:
        """More held-out metrics, with names such as eval/reward."""
        return {}

    def waits_at(self, number: int) -> bool:
        """Whether `after_step` looks at this step's state. If none does, later steps are queued before it is called."""
        return True


def files_named_by(callbacks: Sequence[Callback]) -> dict[str, str]:
    """For each callback, the hashes of the files and the models' folders that its settings name, as lines of text.

    They count as part of its source, so that a run is stale once its prompts or its reward model have changed.
    """
    found: dict[str, str] = {}
    for callback in callbacks:
        values = record.deciding(callback).values()
        names = [
            x for value in values for x in (value if isinstance(value, list) else [value]) if x and isinstance(x, str)
        ]
        if lines := [f"{sha256_of(file)}  {name}/{file.name}\n" for name in names for file in _files_at(name)]:
            found[f"{callback.option_name}.inputs.txt"] = "".join(lines)
    return found


def _files_at(name: str) -> list[Path]:
    """A run stands for its weights by its result, and any other model by all that lies beside its config.json."""
    with contextlib.suppress(OSError, ValueError):  # Text that cannot be a path.
        path = storage.path(split_at(name)[0])
        if (path / "result.json").is_file():
            return [path / "result.json"]
        return [
            file for file in (sorted(path.iterdir()) if (path / "config.json").is_file() else [path]) if file.is_file()
        ]
    return []


def add_metrics(metrics: Metrics, added: Mapping[str, Any]) -> Metrics:
    """Changes `metrics`, and returns it. No number is ever replaced."""
    for name, value in added.items():
        if name in metrics or name == "step" or name.startswith("speed/"):
            raise UserError(f"A callback logs {name}, which the run has already. Give it another name.")
        if np.ndim(value):
            raise UserError(
                f"A callback logs {name} with the shape {np.shape(value)}. Log one number, such as its mean."
            )
        metrics[name] = float(value)
    return metrics
