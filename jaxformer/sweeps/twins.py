"""Which arms are the same run, though their fields differ.

Runs are told apart by what is cheapest first. Only those that are still alike get a closer look, so a sweep in which
every field matters pays next to nothing.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

import jax

from jaxformer.core import record
from jaxformer.core.registry import is_builtin
from jaxformer.core.settings import all_fields, chosen_options
from jaxformer.core.validate import Flat
from jaxformer.layers.config import StackConfig
from jaxformer.parallel.config import PATHS
from jaxformer.sweeps.plan import Plan
from jaxformer.sweeps.trials import Trial
from jaxformer.training import fingerprints
from jaxformer.training.config import Config, learning_rate
from jaxformer.training.fingerprints import Program
from jaxformer.training.static_config import hyperparams_of
from jaxformer.training.trainer import Trainer

# What the fields of these sections do shows in the programs, the rates or the rows.
_OF_TRAINING = ("seed", "data.", "tokenizer.", "objective.", "adapt.", "optim.", "model.pretrained")
# A task may read longer rows than training does, and then these matter.
_OF_LONG_ROWS = ("window", "global_tokens", "full_attention_every", "layer_overrides", "transformer_xl")
MOST_STEPS = 10**6  # Longer schedules are compared at so many steps.


class Classes(NamedTuple):
    """For each arm, the first that it equals."""

    runs: list[int]
    programs: list[int]  # If the traced numbers and the schedule are left aside.


class Twins:
    """It is told of each kind of trial as that is checked. `trainer_of` sets one up again, with its step traced."""

    def __init__(self, plan: Plan, trainer_of: Callable[[Trial], Trainer]) -> None:
        self._plan, self._trainer_of = plan, trainer_of
        self._arms = plan.firsts
        self._runs = {each.name: each for trial in self._arms for each in (*trial.stages, trial)}
        self._kinds = {run.kind: plan.kinds[run.kind] for run in self._runs.values()}
        self._outlines: dict[str, Program] = {}
        self._whole = cache(self._whole_program)

    def add(self, kind: str, trainer: Trainer) -> None:
        """A kind whose step could not be traced is never added, and has no twin."""
        if kind not in self._kinds:
            return
        trial, manifest, step = self._kinds[kind], trainer.manifest, fingerprints.step_outline(trainer)
        # A stage's weights go by its name, which its fields decide. The stages themselves are compared instead.
        base = manifest.pretrained.get("base") if trial.stages else None
        counts = {part: x for part, x in manifest.data.items() if part not in ("removed", "sources")}
        facts = [
            step.digest,
            self._beyond_training(trial.config),
            {name: identity for name, identity in manifest.pretrained.items() if identity != base},
            [manifest.hashes, counts, trainer.corpus.weights, self._has_tasks(trial.config) and manifest.model],
        ]
        self._outlines[kind] = Program(record.digest(facts), step.reads)

    def classes(self) -> Classes:
        kinds = _firsts(
            self._kinds,
            lambda kind: self._outlines[kind].digest if kind in self._outlines else kind,
            self._rows_digest,
            lambda kind: whole.digest if (whole := self._whole(kind)) else kind,
        )

        def outline(name: str) -> Hashable:
            run = self._runs[name]
            if run.kind not in self._outlines:
                return name
            config, reads = run.config, self._outlines[run.kind].reads
            return kinds[run.kind], _numbers(config, reads), _rates(run, 8)

        def in_full(name: str) -> Hashable:
            run = self._runs[name]
            config, whole = run.config, self._whole(run.kind)
            if whole is None:
                return name
            return _numbers(config, whole.reads), _rates(run, MOST_STEPS), repr(self._beyond_training(config))

        runs = _firsts(self._runs, outline, in_full)
        stages = [tuple(runs[stage.name] for stage in trial.stages) for trial in self._arms]
        arms = range(len(self._arms))
        return Classes(
            list(_firsts(arms, lambda arm: (stages[arm], runs[self._arms[arm].name])).values()),
            list(_firsts(arms, lambda arm: (stages[arm], kinds[self._arms[arm].kind])).values()),
        )

    def _whole_program(self, kind: str) -> Program | None:
        with contextlib.suppress(Exception):  # A bug in one arm's code fails its own trials, when their turn comes.
            trial = self._kinds[kind]
            return fingerprints.whole_program(self._trainer_of(trial), is_branch=trial.trunk is not None)
        return None

    def _rows_digest(self, kind: str) -> str:
        with contextlib.suppress(Exception):
            return fingerprints.rows_digest(self._trainer_of(self._kinds[kind]))
        return kind

    def _has_tasks(self, config: Config) -> bool:
        """Whether more than the objective reads the model."""
        last = self._arms[0].config  # A stage hands its architecture on.
        readers = (x.eval.task.metrics or x.eval.sets or x.retain.data or x.callbacks for x in (config, last))
        return bool(self._plan.experiment.benchmarks or any(readers))

    def _beyond_training(self, config: Config) -> Flat:
        """The fields that may matter in ways that no fingerprint shows: to execution, evaluation or the user's code."""
        deciding, has_tasks = record.deciding(config), self._has_tasks(config)
        users = {option.option_name for option in chosen_options(config) if not is_builtin(type(option))}

        def counts(path: str) -> bool:
            if path not in deciding or path in PATHS:
                return True
            if not has_tasks:
                return not path.startswith((*_OF_TRAINING, "model."))
            return bool(users & set(path.split(".")[:-1])) or not (path.startswith(_OF_TRAINING) or path in _of_stack())

        return {path: value for path, value in record.to_flat(config).items() if counts(path)}


@cache
def _of_stack() -> frozenset[str]:
    """The model's fields that mean the same to a task as to training."""
    return frozenset(path for path, _ in all_fields(StackConfig, "model.") if path.split(".")[1] not in _OF_LONG_ROWS)


def _numbers(config: Config, reads: frozenset[str]) -> tuple[float, ...]:
    leaves = jax.tree.leaves_with_path(hyperparams_of(dataclasses.replace(config, seed=0)))
    return tuple(float(value) for path, value in leaves if jax.tree_util.keystr(path) in reads)


def _rates(run: Trial, count: int) -> str:
    config, steps = run.config, run.config.train.steps
    some = [*range(run.first_step + 1, steps, max(steps // count, 1)), steps] if steps else []
    with contextlib.suppress(Exception):  # As in `_whole_program`.
        return record.digest([float(learning_rate(config.optim, steps, step)) for step in some])
    return repr([config.optim, steps])


def _firsts(items: Iterable[Any], *keys: Callable[[Any], Hashable]) -> dict[Any, Any]:
    """For each item, the first that has all the same keys. A key is worked out only for items that are still alike."""
    firsts = dict.fromkeys(items)
    groups = [list(firsts)]
    for key in keys:
        alike = defaultdict(list)
        for number, group in enumerate(groups):
            for item in group:
                alike[number, key(item) if group[1:] else None].append(item)
        groups = list(alike.values())
    return firsts | {item: group[0] for group in groups for item in group}
