"""What a trial spends, and making the arms spend alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.sweeps.trials import Trial
from jaxformer.training.inputs import corpus_of
from jaxformer.training.static_config import separate

MAX_GAP = 0.05
# What is changed to reach a number of trained parameters: the first of these that an arm's config has.
SIZE_FIELDS = (
    "adapt.lora.rank",
    "adapt.qlora.rank",
    "adapt.adapter.size",
    "adapt.prefix.tokens",
    "adapt.prompt.tokens",
    "model.mlp_dim",
)


class Budget(NamedTuple):
    parameters: int
    trainable_parameters: int
    tokens: int  # With padding.
    flops: float  # Of the steps.
    evaluation_flops: float

    @classmethod
    def of(cls, trial: Trial) -> "Budget":
        """It needs the data, but no device and no traced step."""
        config = trial.config
        corpus, steps = corpus_of(config, trial.opened), config.train.steps
        structure, lengths = separate(corpus.task, trial.opened)[0], config.objective.name.lengths(config)
        layout, rows = structure.layout, steps * config.train.batch_size
        row = structure.model.family.flops(structure.model, lengths)
        evaluations = max(-(-steps // config.eval.every), 1) if config.eval.every else 1
        scored = sum(data.count * (evaluations if part == "eval" else 1) for part, data in corpus.held_out.items())
        flops = rows * row * layout.share_of_flops()
        return cls(layout.count(), layout.count(trained_only=True), rows * lengths.tokens, flops, scored * row / 3)

    def spent(self, what: str) -> float:
        return getattr(self, "trainable_parameters" if what == "parameters" else what)


class Matcher:
    """The first arm that it is given sets the budgets. Stages count. An arm with no steps is left as it is."""

    def __init__(self, match: Sequence[str], trial_of: Callable[[Flat], Trial]) -> None:
        self._trial_of = trial_of
        self._gaps = dict.fromkeys(sorted(match, key=lambda what: what != "parameters"), 0.0)  # Size decides FLOPs.
        self._fields: set[str] = set()
        self._budgets: dict[str, Budget] = {}
        self._target: Budget | None = None

    def matched(self, arm: Flat) -> Flat:
        if not self._gaps:
            return arm
        self._target = self._target or self._budget(arm)
        if not self._target.tokens:
            raise UserError("The baseline trains nothing, so there is nothing to match. Put another arm first.")
        for what in self._gaps if self._trial_of(arm).config.train.steps else ():
            if self._budget(arm).spent(what) != self._target.spent(what):
                arm = self._adjusted(arm, what, self._target.spent(what))
        return arm

    def record(self) -> dict[str, Any]:
        return {"fields": sorted(self._fields), "gaps": self._gaps}

    def _budget(self, arm: Flat) -> Budget:
        trial = self._trial_of(arm)
        if trial.kind not in self._budgets:
            every = [Budget.of(each) for each in (*trial.stages, trial)]
            totals = {what: sum(each.spent(what) for each in every) for what in ("tokens", "flops")}
            self._budgets[trial.kind] = every[-1]._replace(**totals)  # type: ignore[arg-type]
        return self._budgets[trial.kind]

    def _adjusted(self, arm: Flat, what: str, target: float) -> Flat:
        config = self._trial_of(arm).config
        values = record.to_flat(config) | {"model.mlp_dim": config.model.mlp_size}
        field = next(path for path in SIZE_FIELDS if path in values) if what == "parameters" else "train.steps"
        if field in arm:
            raise UserError(f"Matching {what} chooses {field}, so only the baseline can set it.")
        unit = max(config.mesh.tensor, 1) if field == "model.mlp_dim" else 1
        spent = {values[field]: self._budget(arm).spent(what)}
        guess = values[field] + unit
        while guess not in spent and len(spent) < 8:  # Secants. Most budgets are linear in their field, and take one.
            spent[guess] = self._budget(arm | {field: guess}).spent(what)
            (a, at_a), (b, at_b) = list(spent.items())[-2:]
            if at_a != at_b:
                guess = unit * max(round((b + (target - at_b) * (b - a) / (at_b - at_a)) / unit), 1)
        best = min(spent, key=lambda value: abs(spent[value] - target))
        if (gap := abs(spent[best] / target - 1)) > MAX_GAP:
            raise UserError(
                f"It cannot match the baseline's {target:,.0f} {what} within {MAX_GAP:.0%}: the nearest is"
                f" {spent[best]:,.0f}, with {field}={best}. Bring it closer with other fields."
            )
        self._gaps[what] = max(self._gaps[what], gap)
        self._fields.add(field)
        return arm | {field: best}
