"""Early stopping, and the choice of a run's checkpoint. Both see only validation metrics."""

import math
from collections.abc import Iterable

from jaxformer.checkpoints.metrics import Metrics
from jaxformer.evaluation.config import EvalConfig
from jaxformer.evaluation.direction import direction


class EarlyStopping:
    """It is a function of the log, so a resumed run decides as an unbroken one."""

    def __init__(self, settings: EvalConfig, logged: Iterable[Metrics]) -> None:
        self._settings, self._sign = settings, 1 if direction(settings.metric, settings.task) else -1
        self._best: Metrics = {}
        self._since = 0  # Evaluations.
        for row in logged:
            self.observe(row["step"], row)

    def observe(self, step: int, metrics: Metrics) -> None:
        name = self._settings.metric
        value = metrics.get(name)
        self._since += 1
        if (
            value is not None
            and math.isfinite(value)
            and (not self._best or self._sign * (value - self._best[name]) > 0)
        ):
            self._best = {"step": step} | {key: own for key, own in metrics.items() if key.startswith("eval/")}
            self._since = 0

    @property
    def exhausted(self) -> bool:
        return self._since >= (self._settings.patience or math.inf)

    @property
    def step(self) -> int | None:
        """The one that stands for the run, if that is not simply the last."""
        return self._best.get("step") if self._settings.choose == "best" else None

    @property
    def metrics(self) -> Metrics:
        """Of that step."""
        return {name: value for name, value in self._best.items() if name != "step"} if self.step else {}
