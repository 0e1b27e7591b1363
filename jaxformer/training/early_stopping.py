"""Early stopping, and the choice of a run's checkpoint. Both see only validation metrics."""

import math
from collections.abc import Callable, Iterable

from jaxformer.checkpoints.metrics import Metrics
from jaxformer.core.errors import UserError
from jaxformer.core.renamed import logged_name
from jaxformer.evaluation.direction import direction
from jaxformer.evaluation.sets import set_of
from jaxformer.training.config import Config
from jaxformer.training.set_configs import set_configs


def higher_is_better(config: Config, metric: str) -> bool | None:
    """None if nothing says which way the metric is better."""
    declared = {name: rises for callback in config.callbacks for name, rises in callback.metrics.items()}
    scored_under = set_configs(config).get(name, config) if (name := set_of(metric)) else config
    return declared.get(metric, direction(metric, scored_under.eval.task))


def check_metric(config: Config, names: Callable[[], list[str]]) -> None:
    """Refuses an eval.metric that cannot choose a checkpoint. `names` lists the run's metrics, which takes a trace."""
    if (metric := config.eval.metric) != "eval/loss":
        ranking = [name for name in names() if name.startswith("eval/") and higher_is_better(config, name) is not None]
        if logged_name(metric, ranking) not in ranking:
            raise UserError(
                f"eval.metric={metric} cannot rank this run's checkpoints. These can: {', '.join(ranking)}."
            )


class EarlyStopping:
    """Early stopping depends only on the metrics log, so a resumed run decides as an unbroken one."""

    def __init__(self, config: Config, logged: Iterable[Metrics]) -> None:
        self._settings, self._sign = config.eval, 1 if higher_is_better(config, config.eval.metric) else -1
        self.metric = config.eval.metric  # As the log calls it.
        self._best: Metrics = {}
        self._since = 0  # Evaluations.
        self._leaders: list[int] = []  # The steps that have been the best.
        for row in logged:
            self.observe(row["step"], row)

    def observe(self, step: int, metrics: Metrics) -> None:
        name = self.metric = logged_name(self._settings.metric, metrics)
        value = metrics.get(name)
        self._since += 1
        if (
            value is not None
            and math.isfinite(value)
            and (not self._best or self._sign * (value - self._best[name]) > 0)
        ):
            self._best = {"step": step} | {key: x for key, x in metrics.items() if key.startswith("eval/")}
            self._since = 0
            self._leaders.append(step)

    @property
    def exhausted(self) -> bool:
        return self._since >= (self._settings.patience or math.inf)

    @property
    def step(self) -> int | None:
        """The one that stands for the run, if that is not simply the last."""
        return self._best.get("step") if self._settings.choose == "best" else None

    def step_at(self, number: int) -> int | None:
        """What `step` was when the run had come so far."""
        return max((step for step in self._leaders if step <= number), default=None) if self.step else None

    @property
    def metrics(self) -> Metrics:
        """That step's metrics."""
        return {name: value for name, value in self._best.items() if name != "step"} if self.step else {}
