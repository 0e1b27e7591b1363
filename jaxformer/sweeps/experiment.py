"""A question, as a base config, arms and seeds."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jaxformer.core import shipped
from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike, call_in_file, call_with_pairs, name_and_arguments, pairs_in
from jaxformer.core.renamed import now_called, renamed_path
from jaxformer.core.settings import fields_of
from jaxformer.core.validate import flatten
from jaxformer.sweeps import BUDGETS
from jaxformer.sweeps.arms import MAX_TRIALS, NAME, check_size, named
from jaxformer.sweeps.design import AT_THE_END, DEFAULT_MAX_SEEDS, Design
from jaxformer.training.config import Config

TRUNK = "trunk"  # The stage that `branch_at` adds.
# The fields that a command may set over an experiment file's. A Slurm job reads the file again, and is given these.
ASKABLE = ("seeds", "max_seeds", "metric", "higher_is_better", "margin", "solved", "reach")
WIDEN, MAX_WIDEN = 4, 20


class UsualMetric(str):
    """A metric that nobody asked for. An online objective puts eval/reward in its place."""


@dataclass(frozen=True)
class Experiment:
    """Each arm is a dict of overrides by dotted path, and runs once for each seed. The first arm is the baseline."""

    config: ConfigLike
    arms: Sequence[Mapping[str, Any]]  # Or a dict of them, by name.
    seeds: Sequence[int] | Literal["auto"] = range(3)  # "auto" adds seeds in rounds, until each arm is decided.
    metric: str = UsualMetric("eval/loss")
    higher_is_better: bool | None = None  # Needed for a metric that an objective of your own logs.
    question: str = ""  # The report's title. An experiment file's docstring by default.
    # Runs that come first, by name and in order. Each starts from the weights of the one before, and `config` from the
    # last's. An arm sets a stage's field as "NAME.path", and leaves its training out with {"NAME": False}.
    stages: Mapping[str, ConfigLike] = dataclasses.field(default_factory=dict)
    # Evaluations of each finished trial, by name: each a dict with "task", "data" and any fields that `eval` takes.
    # Their metrics are called NAME/METRIC.
    benchmarks: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    # Fields such as optim.lr. Arms that differ only in these are candidates for one arm. They run with `tuning_seeds`,
    # and only the best on validation data runs with `seeds`.
    tuned: Sequence[str] = ()
    tuning_seeds: Sequence[int] = (MAX_TRIALS,)  # Past any range of seeds, so that adding seeds tunes nothing again.
    halving: int | None = None  # Candidates race, and at each round one in this many goes on.
    match: Sequence[str] = ()  # Give every arm the baseline's "parameters", and its "flops" or its "tokens".
    scaling: str | None = None  # Fit a power law of the metric in the arms' "parameters", "flops" or "tokens".
    file: str | None = None  # Where it was loaded from.
    flags: Sequence[str] = ()  # What asks for it on the command line.
    arguments: str = ""  # The k=v,... that the file's function was called with.
    _: dataclasses.KW_ONLY
    max_seeds: int | None = None  # The most that seeds="auto" gives an arm. By default DEFAULT_MAX_SEEDS.
    margin: float | None = None  # An arm whose difference is shown to be smaller than this is "equivalent".
    solved: float | None = None  # Compare the share of seeds whose final metric is at this level or better.
    reach: float | None = None  # Compare the steps until the metric first is at this level or better.
    # The step at which the arms part: up to it, each seed runs `config` once. By default arms share the steps in which
    # their schedules agree, which changes no result. 0: they share none.
    branch_at: int | None = None
    # Arms that differ in their optimizer or adaptation method all train at the config's rate. Otherwise each that sets
    # no rate is tuned around its usual one.
    shared_lr: bool = False
    # The most values that a tuned range gains while its best lies at an edge, for all fields or by field. By default
    # WIDEN. 0 keeps a range fixed.
    widen: int | Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.arms, Mapping):
            object.__setattr__(self, "arms", named(self.arms))
        if isinstance(self.arms, str) or not isinstance(self.arms, Iterable):
            raise UserError('arms must be a list of dicts, such as grid({"optim.lr": [1e-3, 3e-3]}).')
        for name in ("arms", "seeds", "tuning_seeds", "tuned", "match"):
            value = getattr(self, name)
            if name == "seeds" and isinstance(value, str) and value == "auto":
                continue
            value = [value] if isinstance(value, str) and name in ("tuned", "match") else value
            if not isinstance(value, Iterable) or isinstance(value, str):
                example = {"seeds": ', such as range(3), or "auto"', "tuning_seeds": ", such as range(3)"}.get(name, "")
                raise UserError(f"{name} must be a list{example}, but it is {value!r}.")
            object.__setattr__(self, name, list(itertools.islice(value, MAX_TRIALS + 1)))
        if not (self.arms and self.seeds and self.tuning_seeds):
            raise UserError("An experiment needs at least one arm and one seed.")
        if self.max_seeds is not None and self.seeds != "auto":
            raise UserError('max_seeds limits the seeds that "auto" adds. Give --seeds=auto too, or leave it out.')
        check_size(self.design.max_seeds or 0)
        self.check_seeds(tunes=bool(self.tuned))
        if not all(isinstance(arm, Mapping) for arm in self.arms):
            raise UserError('Each arm must be a dict of overrides, such as {"optim.lr": 1e-3}.')
        self._check_fairness()
        self._check_parts()
        if self.reach is not None and self.metric.partition("/")[0] in (*AT_THE_END, *self.benchmarks):
            raise UserError(
                f"reach counts the steps until a metric gets to a level, but {self.metric} is measured only at the end."
                " Use a train/ or an eval/ metric, or compare by solved."
            )

    @property
    def design(self) -> Design:
        most = DEFAULT_MAX_SEEDS if self.seeds == "auto" and self.max_seeds is None else self.max_seeds
        return Design(self.margin, self.solved, self.reach, most)

    @property
    def all_seeds(self) -> Sequence[int]:
        """Every seed that an arm may get."""
        return range(self.design.max_seeds or 0) if isinstance(self.seeds, str) else self.seeds

    def restated(
        self, seeds: Sequence[int] | str | None, max_seeds: int | None, metric: str | None, **levels: float | None
    ) -> "Experiment":
        """With what a command asks for. None keeps the experiment's own. `levels` are margin, solved and reach."""
        is_new = metric not in (None, self.metric)
        design = self.design.restated(is_new, **levels)
        changes: dict[str, Any] = {name: getattr(design, name) for name in levels}
        if metric:
            changes |= {"metric": metric} | ({"higher_is_better": None} if is_new else {})
        if seeds is not None:
            changes |= {"seeds": seeds, "max_seeds": self.max_seeds if isinstance(seeds, str) else None}
        if max_seeds is not None:
            changes["max_seeds"] = max_seeds
        return dataclasses.replace(self, **changes)

    def check_seeds(self, tunes: bool) -> None:
        seeds = [*self.all_seeds, *(self.tuning_seeds if tunes else ())]
        check_size(len(self.arms) * len(seeds))
        if len(set(map(str, seeds))) < len(seeds):
            among = " with the tuning seeds" if tunes else ""
            raise UserError(f"The seeds{among}, {seeds}, repeat, and a repeated run is no new evidence.")

    def _check_fairness(self) -> None:
        for path in self.tuned:
            if (renamed := renamed_path(path)) != path and any(renamed in flatten(arm) for arm in self.arms):
                raise UserError(f"tuned: {now_called(path, renamed)}")
        if not all(any(path in flatten(arm) for arm in self.arms) for path in self.tuned):
            raise UserError(f'tuned lists fields that the arms set, such as ["optim.lr"], but it is {self.tuned!r}.')
        if self.halving is not None and not (isinstance(self.halving, int) and self.halving > 1):
            raise UserError(f"halving is a whole number from 2, not {self.halving!r}.")
        if not isinstance(self.shared_lr, bool):
            raise UserError(f"shared_lr is True or False, not {self.shared_lr!r}. The rate itself is optim.lr.")
        counts = self.widen.values() if isinstance(self.widen, Mapping) else [self.widen]
        if self.widen is not None and not all(type(count) is int and 0 <= count <= MAX_WIDEN for count in counts):
            raise UserError(
                f"widen is a whole number from 0 to {MAX_WIDEN}, or one for each field, not {self.widen!r}."
            )
        if {*self.match} - {*BUDGETS} or {"flops", "tokens"} <= {*self.match}:
            raise UserError(f"match takes parameters, and flops or tokens, but it is {self.match!r}.")
        if self.scaling not in (None, *BUDGETS):
            raise UserError(f"scaling is one of {', '.join(BUDGETS)}, but it is {self.scaling!r}.")

    def _check_parts(self) -> None:
        if self.branch_at is not None and not (type(self.branch_at) is int and self.branch_at >= 0):
            raise UserError(f"branch_at is the number of the step after which arms part, not {self.branch_at!r}.")
        taken = [NAME, *(field.name for field in fields_of(Config))]
        if not isinstance(self.stages, Mapping) or any(
            not str(name).isidentifier() or name in taken for name in self.stages
        ):
            raise UserError(
                'stages must be configs under plain names that no config field has, as in {"pretrain": "mlm"}.'
            )
        if self.branch_at and TRUNK in self.stages:
            raise UserError(f"branch_at adds a stage called {TRUNK}. Give yours another name.")
        if not isinstance(self.benchmarks, Mapping) or not all(
            re.fullmatch(r"(?!(train|eval|test)$)\w[\w-]*", str(name))
            and isinstance(each, Mapping)
            and {"task", "data"} <= each.keys()
            for name, each in self.benchmarks.items()
        ):
            raise UserError(
                'benchmarks must be like {"lambada": {"task": "last_word", "data": PATH}}, under plain names other than'
                " train, eval and test."
            )


def load_experiment(name: str | os.PathLike[str]) -> Experiment:
    """The experiment with a shipped name or in a Python file, as `NAME` or `NAME:k=v,...`."""
    file, arguments = name_and_arguments(os.fspath(name))
    return dataclasses.replace(experiment_in(shipped.find("experiments", file), arguments), flags=[os.fspath(name)])


def experiment_in(path: Path, arguments: str) -> Experiment:
    experiment = call_in_file(path, "get_experiment", lambda get: call_with_pairs(get, pairs_in(arguments)))
    if not isinstance(experiment, Experiment):
        raise UserError(f"{path}: get_experiment() must return an Experiment, but it returned {experiment!r}.")
    question = experiment.question or shipped.summary(path)
    return dataclasses.replace(experiment, question=question, file=str(path.resolve()), arguments=arguments)
