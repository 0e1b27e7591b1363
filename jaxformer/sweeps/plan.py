"""From an experiment to every trial that it may run."""

import contextlib
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxformer.checkpoints.folder import read_versioned
from jaxformer.checkpoints.older_folders import kept_defaults
from jaxformer.core.errors import UserError
from jaxformer.core.load import warn_of_unused
from jaxformer.core.validate import Flat, flatten
from jaxformer.evaluation.scoring import draws
from jaxformer.evaluation.sets import set_of, split_metric
from jaxformer.models.params import param_infos
from jaxformer.objectives.online import is_online
from jaxformer.parallel import hosts
from jaxformer.parallel.config import AUTO, Precision
from jaxformer.sweeps import halving
from jaxformer.sweeps.arms import NAME, describe_arm, labels
from jaxformer.sweeps.budgets import Budget, Matcher
from jaxformer.sweeps.candidates import Addition, Candidates, is_former, listed_candidates, stored_additions, widened
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.experiment import Experiment, UsualMetric
from jaxformer.sweeps.results import INDEX
from jaxformer.sweeps.trials import Maker, Trial
from jaxformer.sweeps.unused import without_repeats
from jaxformer.training.config import Config
from jaxformer.training.inputs import corpus_of
from jaxformer.training.precision import settle
from jaxformer.training.set_configs import set_configs


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    overrides: Mapping[str, Any]
    candidates: Candidates
    maker: Maker
    pauses: list[list[int]]  # For each arm, the steps at which halving looks at it.
    trials: list[Trial]  # Arm by arm, so that trials which share an executable follow each other.
    matched: dict[str, Any]  # The "fields" that matching has set, and the largest gap that is left in each budget.
    unit: str  # What varies: the "seed", or the "example" if no seed changes anything.
    kept_defaults: (
        Flat  # If the folder began before some defaults changed. Trials are named by what differs from these.
    )

    @property
    def arms(self) -> list[Flat]:
        """With every candidate, and with what matching has set."""
        return self.candidates.arms

    @property
    def names(self) -> list[str | None]:
        return self.candidates.names

    @property
    def groups(self) -> list[int]:
        """For each arm, the first that it differs from only in tuned fields."""
        return self.candidates.groups

    @property
    def tuned(self) -> list[str]:
        return self.candidates.tuned

    @cached_property
    def base(self) -> Config:
        """As it was asked for, so it is the same on any device, and whichever rates are tried."""
        config = self.trials[0].config
        if unasked := self.candidates.unasked:
            config = self.maker.trial(_without(self.arms[0], unasked), config.seed).config
        return settle(dataclasses.replace(config, seed=0), AUTO)

    @property
    def design(self) -> Design:
        """Where no seed changes anything, there are none to add."""
        design = self.experiment.design
        return design if self.unit == "seed" else dataclasses.replace(design, max_seeds=None)

    @cached_property
    def labels(self) -> list[str]:
        return labels(self.arms, self.names)

    @cached_property
    def by_name(self) -> dict[str, Trial]:
        """Every trial and stage by name, with each stage before its first trial."""
        stages = {stage.name: dataclasses.replace(stage, arm=t.arm) for t in self.trials[::-1] for stage in t.stages}
        return {each.name: stages.get(each.name, each) for last in self.trials for each in (*last.stages, last)}

    @cached_property
    def kinds(self) -> dict[str, Trial]:
        """The first run of each kind."""
        firsts: dict[str, Trial] = {}
        for trial in self.by_name.values():
            firsts.setdefault(trial.kind, trial)
        return firsts

    @cached_property
    def firsts(self) -> list[Trial]:
        """The first trial of each arm."""
        return [next(trials) for _, trials in itertools.groupby(self.trials, lambda trial: trial.arm)]

    @cached_property
    def numbered(self) -> list[Trial]:
        """The trials as --trial counts them. The first candidate's trials stand for those of whichever wins."""
        scored = [trial for trial in self.trials if not trial.tunes and self.groups[trial.arm] == trial.arm]
        if self.design.max_seeds:  # So that they can be run in order, and a raised maximum renumbers none.
            scored.sort(key=lambda trial: trial.config.seed)
        return [trial for trial in self.trials if trial.tunes and trial.arm < self.candidates.listed] + scored


def make_plan(
    experiment: Experiment,
    overrides: Mapping[str, Any],
    workdir: Path | None = None,
    kept: Flat | None = None,
    additions: Sequence[Addition] = (),
    maker: Maker | None = None,
) -> Plan:
    """`kept` are former defaults to plan with, for a folder that is yet to be found.

    `additions` widen ranges, beside the folder's. An earlier plan's `maker` keeps the configs that it read.
    """
    stored_index = hosts.run_on_main(read_versioned, workdir / INDEX) if workdir else None
    kept = kept_defaults(workdir / INDEX) if workdir else kept or {}
    maker = maker or Maker(experiment, overrides, kept, workdir)
    asked = [{path: value for path, value in arm.items() if path != NAME} for arm in experiment.arms]
    names = [str(arm[NAME]) if NAME in arm else None for arm in experiment.arms]
    swept = {path for arm in asked for path in flatten(arm)}
    if {"seed", *(f"{name}.seed" for name in experiment.stages)} & (swept | set(overrides)):
        raise UserError(
            "A sweep runs every arm with each of its seeds. Set them with --seeds, not with the field seed."
        )
    if (both := swept & flatten(overrides).keys()) and not experiment.branch_at:  # There it sets the trunk's value.
        raise UserError(f"{min(both)} is swept, so an override of it would have no effect. Change the arms instead.")

    stored = matched_by_formula(workdir) if workdir and "flops" in experiment.match else None
    matcher = Matcher(experiment.match, maker, experiment.all_seeds[0], stored)
    typed, arms, firsts = [], [], []
    for arm in asked:
        with blaming(describe_arm(arm)):
            typed.append(maker.typed(arm))
            arms.append(matcher.matched(typed[-1]))
            firsts.append(maker.trial(arms[-1], experiment.all_seeds[0]))
    distinct = without_repeats(typed, names, firsts)
    typed, arms = ([_without(each[number], unused) for number, unused in distinct.items()] for each in (typed, arms))
    names, firsts = [names[number] for number in distinct], [firsts[number] for number in distinct]
    former = is_former(stored_index) if stored_index else bool(kept)
    if "flops" in (*experiment.match, experiment.scaling) and any(is_online(first.config) for first in firsts):
        raise UserError("An online run's FLOPs leave out its sampling and its rewards, so they are no fair budget.")
    if isinstance(experiment.metric, UsualMetric) and is_online(firsts[0].config):
        experiment = dataclasses.replace(experiment, metric="eval/reward")
    listed = listed_candidates(experiment, typed, arms, names, firsts, maker, former)
    candidates = widened(listed, [*additions, *stored_additions(stored_index or {}, listed)], matcher.matched)
    arms, groups = candidates.arms, candidates.groups

    by_example = all(_ignores_seed(trial, experiment) for trial in {trial.kind: trial for trial in firsts}.values())
    sizes, trials = Counter(groups), dict[str, Trial]()
    for index, arm in enumerate(arms):
        tuning = experiment.tuning_seeds if sizes[groups[index]] > 1 else ()
        seeds = [(seed, tunes) for tunes in (True, False) for seed in (tuning if tunes else experiment.all_seeds)]
        for seed, tunes in seeds[: len(tuning) + 1 if by_example else None]:
            with blaming(describe_arm(arm)):
                trial = dataclasses.replace(maker.trial(arm, seed), arm=index, tunes=tunes)
            if (twin := trials.setdefault(trial.name, trial)) is not trial:
                remedy = "Remove one."
                if Precision.of(twin.config.model) != Precision.of(trial.config.model):
                    remedy = "A precision of auto may mean either. Name the precision of both."
                raise UserError(
                    f"The arms ({describe_arm(arms[twin.arm])}) and ({describe_arm(arm)}) are the same run. {remedy}"
                )
    for first in firsts if experiment.scaling == "flops" else ():
        Budget(first).check_flops()
    configs = {trial.arm: trial.config for trial in trials.values() if trial.arm < listed.listed}
    pauses = _pauses(list(configs.values()), listed.groups, experiment.halving, experiment.branch_at or 0)
    pauses += [pauses[group] for group in groups[listed.listed :]]  # They make none, but their rounds line up.
    unit = "example" if by_example else "seed"
    plan = Plan(experiment, overrides, candidates, maker, pauses, list(trials.values()), matcher.record(), unit, kept)
    for name, fields in maker.by_stage(dict.fromkeys(swept) | dict(overrides)).items():
        of_stage = [trial.config for trial in plan.kinds.values() if trial.stage == name]
        warn_of_unused(fields if of_stage else {}, of_stage)
    return plan


def _without(arm: Flat, paths: set[str]) -> Flat:
    return {path: value for path, value in arm.items() if path not in paths}


def matched_by_formula(workdir: Path) -> dict[str, Any] | None:
    """The folder's sweep.json, if a release before format 2 matched its arms on FLOPs."""
    index = hosts.run_on_main(read_versioned, workdir / INDEX)
    return index if index and index["matched"].get("by_formula") else None


def _pauses(configs: list[Config], groups: list[int], factor: int | None, start: int) -> list[list[int]]:
    """Halving compares candidates after the same share of their own steps, so all wait for the longest warm-up."""
    sizes, warm = Counter(groups), dict.fromkeys(groups, Fraction())
    lengths = [config.train.steps - start for config in configs]
    for config, steps, group in zip(configs, lengths, groups, strict=True):
        warm[group] = max(warm[group], Fraction(config.optim.warmup_steps - start, steps or 1))
    return [
        [start + step for step in halving.pauses(steps, math.ceil(warm[group] * steps), sizes[group], factor)]
        for steps, group in zip(lengths, groups, strict=True)
    ]


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Arm {label}: {error}") from None


def _ignores_seed(trial: Trial, experiment: Experiment) -> bool:
    """Whether it only scores given weights, on a task that draws nothing and whose predictions give the metric."""
    part, name = split_metric(experiment.metric)
    config = set_configs(trial.config).get(set_of(experiment.metric), trial.config)
    of_task = part.partition("/")[0] in ("eval", "test") and name in config.eval.task.metrics
    has_predictions = part in experiment.benchmarks or of_task
    base = trial.opened.base
    if config.train.steps or trial.stages or not base or draws(config) or not has_predictions:
        return False
    task = corpus_of(trial.config, trial.opened).task
    offered = base.offers(task.model.head, task.labels)
    return all(offered.get(path) == info.shape for path, info in param_infos(task.model).items())
