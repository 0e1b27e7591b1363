"""A sweep's plan with its folder. Each depends on the other, since a stored sweep may fix its arms' steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformer.checkpoints.migration import as_hashed
from jaxformer.core import record
from jaxformer.parallel import hosts
from jaxformer.sweeps.experiment import Experiment
from jaxformer.sweeps.plan import Plan, make_plan, matched_by_formula
from jaxformer.sweeps.precision import stored_precision
from jaxformer.training.workdir import default_folder, name_of


def plan_in_folder(
    experiment: Experiment, overrides: Mapping[str, Any], workdir: Path | None, name: str
) -> tuple[Plan, Path]:
    """Without a `workdir`, the folder is under ./runs. It is named by `name`, or else by what the arms change."""
    plan = make_plan(experiment, overrides, workdir)
    if workdir is not None:
        return plan, workdir
    axes = {path for arm in plan.arms for path in arm}
    if "flops" in experiment.match:  # The formula and the trace may disagree on whether any arm needs other steps.
        for folder in (_default(plan, axes, name), _default(plan, axes ^ {"train.steps"}, name)):
            if matched_by_formula(folder):
                return make_plan(experiment, overrides, folder), folder
    return plan, _default(plan, axes, name)


def _default(plan: Plan, axes: set[str], name: str) -> Path:
    fixed = as_hashed({path: value for path, value in record.identity(plan.base).items() if path not in axes})
    hashed_axes = sorted(as_hashed(dict.fromkeys(axes)))
    # With stages, each seed has a base of its own, and added seeds must find the same folder.
    seed = plan.trials[0].config.seed
    runs = [(each.config, each.opened) for each in plan.kinds.values() if not each.stage and each.config.seed == seed]

    def named_by(paths: list[str]) -> Path:
        words = [name_of(plan.experiment.config, "sweep"), *(path.rpartition(".")[2] for path in paths[:3])]
        return default_folder(name or "-".join(words), [fixed, hashed_axes], runs, _dtype_in)

    if hashed_axes != sorted(axes) and hosts.run_on_main((former := named_by(hashed_axes)).exists):
        return former
    return named_by(sorted(axes))


def _dtype_in(folder: Path) -> str | None:
    precision = stored_precision(folder)
    return precision.dtype if precision else None
