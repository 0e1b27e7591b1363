"""Reading sweep and run folders into arms. It needs neither the data nor the user's code, and a sweep may be live."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import RunFolder, read_versioned
from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.result import RunResult
from jaxformer.core.errors import UserError
from jaxformer.core.renamed import logged_name
from jaxformer.core.validate import Flat
from jaxformer.evaluation.direction import direction, is_share
from jaxformer.evaluation.folder import EvalFolder
from jaxformer.evaluation.sets import SETS
from jaxformer.parallel.config import PATHS
from jaxformer.sweeps import notes, rounds
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.outcomes import FINISHED, Arm, Outcome, Results
from jaxformer.sweeps.tuned import at_their_best
from jaxformer.sweeps.versions import same_inputs
from jaxformer.training.set_scores import unscored

INDEX = "sweep.json"


def read_results(
    folders: Sequence[Path],
    metric: str | None = None,
    margin: float | None = None,
    solved: float | None = None,
    reach: float | None = None,
) -> Results:
    """The first folder gives the baseline, and the metric and its levels unless they are given."""
    distinct = {storage.absolute(folder): folder for folder in folders}.values()
    results, *rest = (_read_folder(folder) for folder in distinct)
    apart = [dataclasses.replace(each, arms=list(map(dataclasses.replace, each.arms))) for each in (results, *rest)]
    joined = list(results.arms)  # What each arm of each folder has become.
    for arm in (arm for other in rest for arm in other.arms):
        if twin := next((known for known in results.arms if _more_seeds_of(known, arm)), None):
            # A seed that both have counts once, by its finished run if there is one.
            by_seed = {o.seed: o for o in sorted(arm.outcomes + twin.outcomes, key=lambda o: o.status == "done")}
            twin.tuning += [trial for trial in arm.tuning if trial.seed not in {o.seed for o in twin.tuning}]
            twin.outcomes = [by_seed[seed] for seed in sorted(by_seed)]
        else:
            results.arms.append(arm)
        joined.append(twin or arm)
    if rest:
        results.design = rounds.joined_design(apart, joined)
        _label_by_differences(results.arms)
        results.question, results.origin, results.matched, results.matched_fields = "", {}, {}, []
        results.unit = "example" if all(each.unit == "example" for each in (results, *rest)) else "seed"
        results.tuning += [race for other in rest for race in other.tuning if race not in results.tuning]
        results.bases += [base for other in rest for base in other.bases if base not in results.bases]
        results.passed_over += [arm for other in rest for arm in other.passed_over]
        results.directions = {name: way for each in (*rest, results) for name, way in each.directions.items()}
        results.warnings += [warning for other in rest for warning in other.warnings]
        results.compilations += sum(other.compilations for other in rest)
    known = sorted({name for arm in results.arms for o in arm.outcomes for name in o.result.metrics})
    metric = logged_name(metric, known) if metric else results.metric
    results.design = results.design.restated(metric != results.metric, margin, solved, reach)
    if metric != results.metric:
        ways = {name: results.directions.get(name, direction(name)) for name in known}
        known = [name for name in known if ways[name] is not None]
        if metric not in known:
            raise UserError(f"These trials cannot be ranked by {metric}. Choose from: {', '.join(known)}.")
        results.metric, results.higher_is_better = metric, bool(ways[metric])
    values = [value for arm in results.arms for value in arm.scores(metric).values()]
    if is_share(metric) and (margin, solved, reach) != (None,) * 3 and max(values, default=2) <= 1:
        results.design.check_for_share(metric)
    return results


def _read_folder(folder: Path) -> Results:
    index = read_versioned(folder / INDEX)
    if index is None:
        config = RunFolder(folder).config() if RunFolder(folder).manifest() else None
        if config is None:
            raise UserError(f"{folder} holds neither a sweep nor a run. Give the folder that --workdir named.")
        arms = [Arm({}, [_Reader(folder).outcome(folder, {"seed": config["seed"]})])]
        is_rewarded = config.get("eval.task") == "reward"
        return Results(arms, metric="eval/reward", higher_is_better=True) if is_rewarded else Results(arms)
    return results_of(folder, index)


def results_of(folder: Path, index: dict[str, Any]) -> Results:
    """Each arm as its best candidate, with the seeds that it needs."""
    return rounds.as_needed(at_their_best(read_sweep(folder, index)))


def read_sweep(folder: Path, index: dict[str, Any], only_tuning: bool = False) -> Results:
    """Every candidate as an arm."""
    reader = _Reader(folder, index["benchmarks"])
    arms = [Arm(arm["overrides"], [], arm["name"], arm["group"], [], arm["pauses"]) for arm in index["arms"]]
    widening = index.get("widening", {"listed": len(arms), "beyond": {}, "is_former": True})
    for number, (arm, entry) in enumerate(zip(arms, index["arms"], strict=True)):
        arm.is_added, arm.beyond = number >= widening["listed"], widening["beyond"].get(str(number), {})
        arm.same_as = folder, entry.get("same_as", number)
    for entry in index["trials"]:
        if entry["tunes"] or not only_tuning:
            arm = arms[entry["arm"]]
            (arm.tuning if entry["tunes"] else arm.outcomes).append(reader.outcome(folder / entry["name"], entry))
    facts = ("question", "metric", "higher_is_better", "unit", "tuned", "halving", "scaling", "origin")
    results = Results(arms, directions=index.get("directions", {}), **{key: index[key] for key in facts})
    results.metric = _as_logged(results.metric, [trial for arm in arms for trial in (*arm.outcomes, *arm.tuning)])
    results.design = Design.from_json(index.get("design"))
    results.breaks_ties = not widening["is_former"]
    results.matched, results.matched_fields = index["matched"]["gaps"], index["matched"]["fields"]
    for base in index["bases"]:
        if scored := reader.benchmarks(notes.read(folder / base["name"]).get("untrained", {})):
            results.bases.append(
                {"overrides": arms[base["arm"]].overrides, "model": base["model"], "benchmarks": scored}
            )
    results.compilations = reader.compilations
    results.compilations += sum(notes.read(folder / name).get("compilations", 0) for name in index["stages"])
    return results


def _as_logged(metric: str, trials: Sequence[Outcome]) -> str:
    """While trials race, they have only the validation metric that goes with a test metric."""
    logged = {
        name for trial in trials for metrics in (trial.result.metrics, *trial.pauses.values()) for name in metrics
    }
    return logged_name(metric, logged | {name.replace("eval/", "test/", 1) for name in logged})


class _Reader:
    """What a trial has in common with the one before is held once, or ten thousand would take a gigabyte."""

    def __init__(self, folder: Path, benchmarks: Sequence[str] = ()) -> None:
        self._folder, self._names, self.compilations = folder, benchmarks, 0
        self._present = {folder.name, *(child.name for child in storage.children(folder))}
        self._config: Flat = {}
        self._manifest: dict[str, Any] = {}  # Its fields.

    def benchmarks(self, folders: dict[str, str]) -> dict[str, dict[str, Any]]:
        found = {name: EvalFolder(self._folder / folders[name]).result() for name in self._names if name in folders}
        return {name: result for name, result in found.items() if result}

    def outcome(self, path: Path, entry: dict[str, Any]) -> Outcome:
        if path.name not in self._present:
            return Outcome(path, entry["seed"], RunResult("pending"))
        folder, note = RunFolder(path), notes.read(path)
        config = folder.config() or {}
        result = folder.result() or RunResult("unfinished" if config else "pending")
        # No choice or verdict may go by only those trials that have been scored on a new set so far.
        if missing := unscored({path.split(".")[2] for path in config if path.startswith(SETS)}, result):
            result = dataclasses.replace(result, status="unfinished", reason=f"{SETS}{missing[0]} is yet to be scored.")
        if "error" in note:
            status = result.status if result.status in FINISHED else "failed"
            result = dataclasses.replace(result, status=status, reason=note["error"])
        noted = note.get("benchmarks", {})  # Under the name that the folder had before it was set aside.
        scored = self.benchmarks({name: f"{path.name}/{each.partition('/')[2]}" for name, each in noted.items()})
        metrics = {f"{name}/{key}": x for name, each in scored.items() for key, x in each["metrics"].items()}
        result = dataclasses.replace(result, metrics=result.metrics | metrics, stale=entry.get("stale"))
        self.compilations += note.get("compilations", 0)
        manifest = None
        if config:
            self._config = config = _sharing(config, self._config)
            self._manifest = _sharing(vars(folder.required_manifest()), self._manifest)
            manifest = Manifest(**self._manifest)
        pauses = folder.pauses() if entry.get("tunes") else {}
        return Outcome(path, entry["seed"], result, manifest, config, scored, folder.cost(), pauses)


def _sharing(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return old | {key: value for key, value in new.items() if value != old[key]} if new.keys() == old.keys() else new


def _identity(arm: Arm) -> Flat:
    if not arm.started:
        return {}
    identity = arm.started[0].manifest.identity | {path: arm.started[0].config[path] for path in PATHS}
    return {path: value for path, value in identity.items() if path != "seed"}


def _lineage(arm: Arm) -> str | None:
    origin = arm.started[0].manifest.started_from
    return origin.lineage if origin else None


def _more_seeds_of(known: Arm, arm: Arm) -> bool:
    """Whether two arms are one experiment. Seeds that both have finished must have ended in the same weights."""
    if not (known.started and arm.started):
        return False
    weights = [{o.seed: o.result.params_sha256 for o in each.outcomes if o.status == "done"} for each in (known, arm)]
    same_weights = all(weights[1].get(seed, sha256) == sha256 for seed, sha256 in weights[0].items())
    first, second = known.started[0], arm.started[0]
    read_same = first.manifest.pretrained == second.manifest.pretrained and same_inputs(first, second)
    return same_weights and read_same and _identity(known) == _identity(arm) and _lineage(known) == _lineage(arm)


def _label_by_differences(arms: list[Arm]) -> None:
    started = [arm for arm in arms if arm.started]
    paths = dict.fromkeys(path for arm in started for path in (*arm.overrides, *_identity(arm)))
    configs = [arm.started[0].config for arm in started]
    differing = [path for path in paths if len({repr(config.get(path)) for config in configs}) > 1]
    for arm, config in zip(started, configs, strict=True):
        arm.overrides = {path: config[path] for path in differing if path in config}
        if (origin := arm.started[0].manifest.started_from) and origin.lineage and len(set(map(_lineage, started))) > 1:
            arm.overrides["from"] = origin.as_given
    labels = Counter(repr(arm.overrides) for arm in arms)
    for arm in arms:
        if labels[repr(arm.overrides)] > 1:
            arm.overrides = arm.overrides | {"folder": str(arm.outcomes[0].workdir)}
