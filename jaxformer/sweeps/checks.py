"""Finding every trial's mistakes before the first one starts."""

import dataclasses
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxformer import storage
from jaxformer.checkpoints.folder import RunFolder, read_versioned
from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record, registry
from jaxformer.core.errors import UserError, from_extra, suggestion
from jaxformer.core.renamed import logged_name
from jaxformer.evaluation.direction import direction, is_share
from jaxformer.evaluation.sets import SETS, set_of
from jaxformer.parallel import hosts
from jaxformer.parallel.config import MeshConfig
from jaxformer.sweeps import watch
from jaxformer.sweeps.benchmarks import Benchmarks
from jaxformer.sweeps.branch_checks import check_branch
from jaxformer.sweeps.choice import chooser
from jaxformer.sweeps.edits import is_edited
from jaxformer.sweeps.idle_fields import refuse_idle_fields
from jaxformer.sweeps.outcomes import FINISHED, Arm, Outcome
from jaxformer.sweeps.plan import Plan, blaming
from jaxformer.sweeps.results import INDEX
from jaxformer.sweeps.scales import obstacle_between
from jaxformer.sweeps.scaling import FEWEST_SIZES
from jaxformer.sweeps.scores import check_watched
from jaxformer.sweeps.trials import Trial
from jaxformer.sweeps.trunks import decide_with_trunk
from jaxformer.sweeps.twins import Twins
from jaxformer.training import resume
from jaxformer.training.config import Config
from jaxformer.training.resume import Decision, OnChange
from jaxformer.training.set_configs import set_configs
from jaxformer.training.set_scores import changed_sets, without
from jaxformer.training.trainer import Trainer

logger = logging.getLogger(__name__)

OUR_NAMES = ("report.html", "precision.json", "attention.json", "slurm.json")


class Checked(NamedTuple):
    decisions: dict[str, Decision]  # By name, for each run that has a folder.
    manifests: dict[str, Manifest]  # By kind, but for those of later rounds' seeds that have not begun.
    directions: dict[str, bool | None]  # By metric, whether higher is better.
    same_as: dict[int, int]  # For each arm that is the same run as an earlier one, the first of those.


def check(plan: Plan, workdir: Path, on_change: OnChange, benchmarks: Benchmarks, here: bool) -> Checked:
    """Unless trials will run `here`, their meshes and kernels are left for their own devices to check."""
    metric = plan.experiment.metric
    hosts.assert_same_on_hosts({"trials": record.digest([trial.name for trial in plan.trials]), "metric": metric})
    same_as = hosts.run_on_main(lambda: _stored_same_as(plan, workdir, check_folder(plan, workdir), on_change))
    if any(trial.config.log.wandb for trial in plan.kinds.values()):
        from_extra("wandb", "wandb")
    names = [f"{name}/{each}" for name, evaluation in benchmarks.items() for each in evaluation.task.metrics]
    if (of_benchmark := metric.partition("/")[0] in benchmarks) and metric not in names:
        raise UserError(f"No benchmark has the metric {metric}. They have: {', '.join(names)}.")
    if is_share(metric) and not _may_be_users(plan, benchmarks):
        plan.design.check_for_share(metric)
    is_watched = not metric.startswith("eval/") or all(trial.config.eval.every for trial in plan.firsts)
    if plan.design.reach is not None and not is_watched:
        raise UserError(f"reach counts steps, so it needs {metric} on the way. Set eval.every.")
    watched = "" if plan.design.reach is None else set_of(metric)  # A named set whose whole curve is needed.
    needed = [] if of_benchmark else [metric]
    if plan.tuned:
        needed.append(chooser(metric, True)[0])

    present = set(hosts.run_on_main(lambda: [child.name for child in storage.children(workdir)]))
    begun: dict[str, list[Any]] = {kind: [] for kind in plan.kinds}
    for trial in (trial for trial in plan.by_name.values() if trial.name in present):
        begun[trial.kind].append(trial)
    checked = Checked({}, {}, _directions(plan, benchmarks), dict(same_as or ()))
    twins = Twins(plan, partial(traced, here=here)) if same_as is None and plan.arms[1:] else None
    logged: set[str] = set()
    trunks: dict[str, Trainer] = {}
    for kind, first in plan.kinds.items():
        # With stages each seed is a kind of its own. The first stands for those that rounds may never come to.
        if first.config.seed in range(1, plan.design.max_seeds or 0) and not begun[kind]:
            continue
        with blaming(plan.labels[first.arm]), hosts.together("checking a trial"):
            trainer = _trainer(first, here)
            checked.manifests[kind] = manifest = trainer.manifest
            for trial in begun[kind]:
                folder = RunFolder(workdir / trial.name)
                of_trunk = checked.decisions.get(trial.trunk.name) if trial.trunk else None
                checked.decisions[trial.name] = decide_with_trunk(trial, workdir, manifest, on_change, of_trunk)
                if trial.tunes and set_of(metric) in (manifest.sets or {}):
                    hosts.run_on_main(_check_pauses, folder, manifest, metric)
                is_counted = not (trial.tunes or trial.stage) or trial.until
                if watched in (manifest.sets or {}) and is_counted and checked.decisions[trial.name].action != "rerun":
                    hosts.run_on_main(_check_curve, folder, manifest, watched)
            if watched and first.trunk and watched in changed_sets(checked.manifests[first.trunk.kind], manifest):
                raise UserError(f"reach needs {metric} on the trunk too. Set {SETS}{watched} in the config.")
            for evaluation in () if first.stage else benchmarks.values():
                evaluation.task.check_model(trainer.validation.model(), evaluation.config)
            decisions = [checked.decisions[trial.name] for trial in begun[kind]]
            if twins or all(each.action != "answer" or each.new_sets for each in decisions):
                logged |= _check_step(trainer, [] if first.stage else needed, f"checking {first.name}")
            if first.until:
                trunks[kind] = trainer
            elif first.trunk and "compiled" in vars(trainer):
                check_branch(trunks[first.trunk.kind], trainer)
            if twins and "compiled" in vars(trainer):
                twins.add(kind, trainer)
    if metric in logged and (renamed := logged_name(metric, logged - {metric})) != metric:
        raise UserError(f"Some arms have {metric} and others {renamed}. Set eval.task, and compare its metric.")
    if checked.directions[metric] is None:
        raise UserError(f"Nothing says which way {metric} is better. Set higher_is_better in the Experiment.")
    if twins:
        refuse_idle_fields(plan, classes := twins.classes())
        checked.same_as.update((arm, first) for arm, first in enumerate(classes.runs) if first != arm)
    if not of_benchmark:
        _warn_of_scales(plan, checked)
    return checked


def check_kept_stages(trials: Iterable[Trial], checked: Checked) -> None:
    """For on_change="keep", with the trials that may have to run."""
    for trial in trials:
        decision, *stages = (checked.decisions.get(each.name, Decision("start")) for each in (trial, *trial.stages))
        if decision.action == "start" and any(stage.stale for stage in stages):
            raise UserError("A new trial cannot start from a stage that is out of date. Use --on_change=rerun.")


def _check_pauses(folder: RunFolder, manifest: Manifest, metric: str) -> None:
    """The weights of a round of halving are gone, so a set that came later cannot be scored on them."""
    if (pauses := folder.pauses().values()) and (
        set_of(metric) in changed_sets(folder.required_manifest(), manifest)
        or any(set_of(metric) not in map(set_of, metrics) for metrics in pauses)
    ):
        raise UserError(
            f"Halving has ranked its candidates without today's eval.sets.{set_of(metric)}, so it cannot choose by"
            f" {metric}. Choose another --workdir, or keep the sweep's metric and use `report --metric={metric}`."
        )


def _check_curve(folder: RunFolder, manifest: Manifest, name: str) -> None:
    """A set that has changed is about to lose its figures."""
    if stored := folder.manifest():
        changed = changed_sets(stored, manifest)
        check_watched(str(folder.path), (without(row, changed) for row in read_metrics(folder.metrics)), name)


def _stored_same_as(
    plan: Plan, workdir: Path, stored: dict[str, Any] | None, on_change: OnChange
) -> list[tuple[int, int]] | None:
    """`Checked.same_as`, if these very arms are under way. They were compared when they began, or predate that."""
    if not stored or on_change == "rerun" or [arm["overrides"] for arm in stored["arms"]] != plan.arms:
        return None
    if plan.base.eval.sets and not any(path.startswith(SETS) for path in stored["base"]):
        return None  # Longer rows may tell arms apart, such as two windows.
    if on_change != "keep" and is_edited(plan, workdir, stored):
        return None
    trials = (entry["name"] for entry in stored["trials"] if entry["name"] in plan.by_name)
    if not any(resume.holds_work(RunFolder(workdir / name)) for name in trials):
        return None
    return [(number, arm["same_as"]) for number, arm in enumerate(stored["arms"]) if "same_as" in arm]


def _warn_of_scales(plan: Plan, checked: Checked) -> None:
    """Warns of arms that cannot be compared with the baseline, before any compute is spent on them."""
    metric, firsts = plan.experiment.metric, [plan.kinds[kind] for kind in checked.manifests]
    firsts = [trial for trial in firsts if not trial.stage]
    baseline, *variants = (
        Arm({}, [Outcome(Path(), 0, RunResult("pending"), checked.manifests[first.kind], record.to_flat(first.config))])
        for first in firsts
    )
    for trial, arm in zip(firsts[1:], variants, strict=True):
        if trial.name not in checked.decisions and (why := obstacle_between(baseline, arm, metric)):
            logger.warning("Arm %s will get no verdict on %s: %s.", plan.labels[trial.arm], metric, why)
    if plan.experiment.scaling and len(set(plan.groups)) < FEWEST_SIZES:
        logger.warning("This sweep will get no scaling law, which needs at least %d arms.", FEWEST_SIZES)


def _may_be_users(plan: Plan, benchmarks: Benchmarks) -> bool:
    """Whether the user's code may be what gives the metric, in units of its own."""
    parts: list[Any] = [evaluation.task for evaluation in benchmarks.values()]
    for config in (trial.config for trial in plan.kinds.values()):
        parts += [each.eval.task for each in (config, *set_configs(config).values())]
        parts += [config.objective, *config.train.callbacks, *config.reward.functions]
    return not all(registry.is_builtin(type(part)) for part in parts)


def _directions(plan: Plan, benchmarks: Benchmarks) -> dict[str, bool | None]:
    """Whether higher is better, by metric. It is stored, since a report does not import the user's tasks."""
    tasks = [
        (part, trial.config.eval.task) for trial in plan.kinds.values() if not trial.stage for part in ("eval", "test")
    ]
    for trial in (trial for trial in plan.kinds.values() if not trial.stage):
        tasks += [(f"eval/{name}", config.eval.task) for name, config in set_configs(trial.config).items()]
    tasks += [(name, evaluation.task) for name, evaluation in benchmarks.items()]
    found = {f"{part}/{name}": rises for part, task in tasks for name, rises in task.metrics.items()}
    for trial in plan.kinds.values():
        found |= {name: rises for callback in trial.config.callbacks for name, rises in callback.metrics.items()}
    metric, given = plan.experiment.metric, plan.experiment.higher_is_better
    return found | {metric: found.get(metric, direction(metric)) if given is None else given}


def _trainer(trial: Trial, here: bool) -> Trainer:
    return Trainer(trial.config if here else _on_any_device(trial.config), opened=trial.opened)


def traced(trial: Trial, here: bool) -> Trainer:
    (trainer := _trainer(trial, here)).trace(rank=lambda *_: {})
    return trainer


def _on_any_device(config: Config) -> Config:
    model = dataclasses.replace(config.model, attention_backend="auto")
    return dataclasses.replace(config, model=model, mesh=MeshConfig(data=1))


def _check_step(trainer: Trainer, metrics: list[str], task: str) -> set[str]:
    """The metrics as the arm logs them. A bug in its code fails its trials alone, when their turn comes."""
    if watch.crash_of(task):
        return set()
    try:
        with hosts.together("tracing the step"), watch.working_on(task):
            trainer.trace(rank=lambda *_: {})  # Kernels are raced only on the devices that train.
            names = trainer.metric_names()
    except UserError:
        raise
    except Exception:
        return set()
    logged = [logged_name(metric, names) for metric in metrics]
    for metric in (metric for metric in logged if metric not in names):
        raise UserError(f"It has no metric {metric}.{suggestion(metric, names)} It has: {', '.join(names)}.")
    return set(logged)


def check_folder(plan: Plan, workdir: Path) -> dict[str, Any] | None:
    """The folder's index, if it has one. A sweep of another base config is refused once a trial has finished."""
    if (workdir / "manifest.json").exists() or (workdir / "evaluation.json").exists():
        raise UserError(f"{workdir} belongs to a single run or evaluation. Choose another --workdir.")
    # Before the index is read, since a launcher writes that first.
    taken = [name for name in OUR_NAMES if storage.occupied(workdir / name)]
    stored = read_versioned(workdir / INDEX)
    if stored is None:
        if taken:
            raise UserError(f"{workdir} holds a {taken[0]} that belongs to no sweep. Choose another --workdir.")
        return None
    # Arms and seeds may come and go, as long as the sweep is still about the same runs.
    swept = {path for arm in (*plan.arms, *(entry["overrides"] for entry in stored["arms"])) for path in arm}
    deciding = record.deciding(plan.base).keys() - swept
    changed = {path: pair for path, pair in record.changes(stored["base"], plan.base).items() if path in deciding}
    if not changed or any(entry["name"] in plan.by_name for entry in stored["trials"]):
        return stored
    present = {child.name for child in storage.children(workdir)}
    begun = [RunFolder(workdir / entry["name"]) for entry in stored["trials"] if entry["name"] in present]
    if any((result := folder.result()) and result.status in FINISHED for folder in begun):
        raise UserError(
            f"{workdir} holds a sweep of another config:{record.describe_changes(changed)}\nChoose another --workdir."
        )
    for folder in begun:  # Their folders and checkpoints stay. Only a sweep that is still running would lose its index.
        with storage.owning(folder.path):
            pass
    return stored
