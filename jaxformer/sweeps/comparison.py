"""A sweep's whole answer: its arms, trials, costs, benchmarks and warnings."""

import dataclasses
import statistics
from typing import Any

from jaxformer.evaluation.stored_intervals import current_warnings, with_current_intervals
from jaxformer.sweeps import completions
from jaxformer.sweeps.answer import answer
from jaxformer.sweeps.arms import labels
from jaxformer.sweeps.classes import of_arms
from jaxformer.sweeps.effects import effects
from jaxformer.sweeps.entries import entries, level_of
from jaxformer.sweeps.outcomes import Arm, Outcome, Results
from jaxformer.sweeps.scales import obstacle_between
from jaxformer.sweeps.scaling import laws
from jaxformer.sweeps.statistics import LEVEL, estimate
from jaxformer.sweeps.versions import mixes_versions, same_inputs

FLATTERED = (
    "{} is of the data that chose the tuned values, so it may flatter, though the seeds are fresh. Report a metric of"
    " other data, from data.test or from a further set in eval.sets."
)


def compare(results: Results) -> dict[str, Any]:
    """The JSON of `sweep` and `report`."""
    metric, design = results.metric, results.design
    obstacles = [obstacle_between(results.arms[0], arm, metric) for arm in results.arms[1:]]
    called = labels([arm.overrides for arm in results.arms], [arm.name for arm in results.arms])
    arms = entries(results, called)
    every = [*results.arms, *results.passed_over]
    trials = [
        {"workdir": str(outcome.workdir), "overrides": arm.overrides, "name": arm.name, "seed": outcome.seed}
        | {"tunes": tunes}
        | outcome.result.to_json()
        for tunes in (False, True)
        for arm in every
        for outcome in (arm.tuning if tunes else arm.outcomes)
    ]
    present = dataclasses.replace(results, arms=[arm for arm in results.arms if not arm.is_earlier])
    obstacles = obstacles[: len(present.arms) - 1]
    (found, of_effects), (fitted, of_laws) = effects(present, obstacles), laws(present, ["", *obstacles])
    started = [each for arm in present.arms for each in arm.started]
    flattered = [FLATTERED.format(metric)] if results.tuning and metric.startswith("eval/") else []
    classes, of_classes = of_arms(results, called)
    sampled, of_ties = completions.of_arms(results, called)
    doubts = of_classes + of_ties + results.warnings + flattered
    summary = {
        "question": results.question,
        "metric": metric,
        "higher_is_better": results.higher_is_better,
        "quantity": design.quantity(metric, results.higher_is_better),
        "design": design.described(results.higher_is_better),
        "unit": results.unit,
        "arms": arms,
        "effects": found,
        "tuning": results.tuning,
        "matched": results.matched,
        "scaling": fitted,
        "costs": [_cost(arm) for arm in results.arms],
        "spent": results.spent(),
        "trials": trials,
        "compilations": results.compilations,
        "benchmarks": _benchmark_table(results, called),
        "command": results.origin.get("command"),
        "warnings": doubts + _warnings(started, present.arms) + of_effects + of_laws,
    } | ({"by_class": classes} if classes else {})
    summary |= {"completions": sampled} if sampled else {}
    return {"answer": answer(summary)} | summary


def _benchmark_table(results: Results, called: list[str]) -> list[dict[str, Any]]:
    """Each row's metrics by benchmark. An interval is over seeds if several were asked for, and else over examples."""

    def cell(evaluations: list[dict[str, Any]], metric: str, planned: int, level: float) -> dict[str, Any]:
        values = [each["metrics"][metric] for each in evaluations if each["metrics"][metric] is not None]
        if planned == 1:
            return {
                "n": 1,
                "of": 1,
                "mean": (*values, None)[0],
                "ci95": evaluations[0]["ci95"][metric],
                "unit": "example",
            }
        # A value that is missing may have been infinite, so the rest do not stand for the arm.
        found = estimate(values if len(values) == len(evaluations) else [], level=level)
        return {"n": len(values), "of": planned, "mean": found.mean, "ci95": found.interval, "unit": "seed"}

    def row(each: list[dict[str, Any]], level: float = LEVEL) -> dict[str, Any]:
        by_name = {name: [of_seed[name] for of_seed in each if name in of_seed] for scored in each for name in scored}
        if len(each) == 1:
            by_name = {name: list(map(with_current_intervals, found)) for name, found in by_name.items()}
        return {
            name: {metric: cell(evaluations, metric, len(each), level) for metric in evaluations[0]["metrics"]}
            for name, evaluations in by_name.items()
        }

    rows = [base | {"untrained": True, "benchmarks": row([base["benchmarks"]])} for base in results.bases]
    for arm, label in zip(results.arms, called, strict=True):
        scored = row([outcome.benchmarks for outcome in arm.outcomes], level_of(arm, results.design))
        rows.append({"overrides": arm.overrides, "label": label, "untrained": False, "benchmarks": scored})
    return rows if any(each["benchmarks"] for each in rows) else []


def _cost(arm: Arm) -> dict[str, Any]:
    """An arm's cost over its finished seeds. It varies from run to run, so it is no part of the arm's entry."""
    done = [each for each in arm.outcomes if each.status == "done" and each.cost]
    costs = [each.cost or {} for each in done]
    return {
        what: statistics.fmean(each.spent(what) or 0 for each in done) if done else None for what in ("tokens", "flops")
    } | {
        "seconds": statistics.fmean(cost["seconds"] for cost in costs) if done else None,
        "shared": any(cost.get("shared") for cost in costs),
        "memory_bytes": max((cost["memory_bytes"] or 0 for cost in costs), default=0) or None,
    }


def _warnings(outcomes: list[Outcome], arms: list[Arm]) -> list[str]:
    def varies(among: list[Outcome], section: str, key: str | None = None) -> bool:
        sections = [getattr(outcome.manifest, section) for outcome in among]
        values = [each.get(key) for each in sections] if key else sections
        return any(value != values[0] for value in values)

    kept = {part for o in outcomes for entry in o.manifest.history for part in entry["kept_despite"]}
    kept |= {part for outcome in outcomes for part in outcome.result.stale or ()}
    trained = [outcome for outcome in outcomes if outcome.config.get("train.steps") != 0]
    checks = {
        "These trials ran on different versions of jaxformer.": varies(outcomes, "code", "sha256"),
        "These trials ran on different versions of the libraries.": varies(outcomes, "libraries"),
        "These trials ran on different kinds of device.": varies(outcomes, "devices", "kind"),
        "These trials trained on different text.": varies(trained, "hashes", "train_text"),
        "Only some arms pack their rows, so their steps hold more tokens. data.packing=none evens that out.": len(
            {o.config.get("data.packing") == "none" for o in outcomes}
        )
        > 1
        and not any("data.packing" in arm.overrides for arm in arms),
        "The seeds of one arm ran on different data or source.": not all(
            same_inputs(started[0], each) for started in (arm.started for arm in arms) for each in started[1:]
        ),
        "These trials ran on different versions of your Python source.": mixes_versions(outcomes),
        f"Some results were kept although this had changed: {', '.join(sorted(kept))}.": kept,
    }
    of_runs = dict.fromkeys(warning for outcome in outcomes for warning in outcome.manifest.warnings)
    for name, scored in (item for outcome in outcomes for item in outcome.benchmarks.items()):
        of_runs |= dict.fromkeys(f"{name}: {warning}" for warning in current_warnings(scored))
    return [warning for warning, applies in checks.items() if applies] + list(of_runs)
