"""Choosing among an arm's candidates on validation data. The launcher and the report decide with the same code."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from jaxformer.checkpoints.result import RunResult
from jaxformer.sweeps.arms import labels
from jaxformer.sweeps.halving import Candidate, Race, race
from jaxformer.sweeps.outcomes import Arm, Outcome, Results
from jaxformer.sweeps.scales import obstacle_between


def chooser(metric: str, higher_is_better: bool) -> tuple[str, bool]:
    """The validation metric that goes with an experiment's, and whether higher is better in it."""
    part, _, name = metric.partition("/")
    return (f"eval/{name}", higher_is_better) if part in ("eval", "test") else ("eval/loss", False)


def groups_of(results: Results) -> list[list[Arm]]:
    groups = defaultdict(list)
    for index, arm in enumerate(results.arms):
        groups[index if arm.group is None else arm.group].append(arm)
    return list(groups.values())


def race_of(group: list[Arm], results: Results, given_up: Callable[[Outcome], bool] = lambda outcome: True) -> Race:
    """A seed that is `given_up` or diverges puts its candidate out, since the rest are the lucky ones."""
    if len(group) == 1:
        return Race(0, [], [0])
    metric, higher_is_better = chooser(results.metric, results.higher_is_better)

    def candidate(arm: Arm) -> Candidate:
        is_out = any(o.status == "diverged" or (o.status == "failed" and given_up(o)) for o in arm.tuning)
        signed = [x if x is None else x if higher_is_better else -x for x in _values(arm, metric)]
        return Candidate([-math.inf if x is not None and math.isnan(x) else x for x in signed], is_out)

    return race(list(map(candidate, group)), len(group[0].pauses), results.halving)


def _values(arm: Arm, metric: str) -> Iterator[float | None]:
    """The mean over the tuning seeds, for each round that all of them have finished. NaN stands for no number."""
    for step in (*arm.pauses, None):
        if not all(outcome.has_reached(step) for outcome in arm.tuning):
            return
        seen = [outcome.metrics_at(step) for outcome in arm.tuning]
        values = [math.nan if row.get(metric) is None else row[metric] for row in seen if row is not None]
        yield statistics.fmean(values) if len(values) == len(seen) else None


def at_their_best(results: Results) -> Results:
    """Each arm as its winner. While a race is open, its first candidate stands in, with no results."""
    if not results.tuned:
        return results
    arms, passed_over, tuning, warnings, groups = [], [], [], [], groups_of(results)
    called = labels([_untuned(group[0], results) for group in groups], [group[0].name for group in groups])
    for group, label in zip(groups, called, strict=True):
        state = race_of(group, results)
        best = group[state.ranking[0]] if state.ranking else None
        shown = best or dataclasses.replace(group[0], overrides=_untuned(group[0], results), tuning=[])
        if not best:  # Trials of an earlier choice are no answer to this one.
            status = RunResult("pending" if state.waiting else "skipped")
            shown.outcomes = [Outcome(each.workdir.parent, each.seed, status) for each in shown.outcomes]
        arms.append(shown)
        passed_over += [dataclasses.replace(arm, outcomes=[]) for arm in group if arm is not best]
        if group[1:]:
            for arm in (arm for index, arm in enumerate(group) if index not in state.waiting):
                _mark_paused(arm)
            tuning.append({"label": label} | _record(group, best, results))
            warnings += [f"{label}: {doubt}" for doubt in _doubts(group, best, state, results)]
        elif len(groups) < len(results.arms) and any(each.config["train.steps"] for each in shown.started):
            warnings.append(f"{label}: it was not tuned, and other arms were, so it may be at a disadvantage.")
    return dataclasses.replace(results, arms=arms, passed_over=passed_over, tuning=tuning, warnings=warnings)


def _untuned(arm: Arm, results: Results) -> dict[str, Any]:
    return {
        path: value for path, value in arm.overrides.items() if path not in (*results.tuned, *results.matched_fields)
    }


def _mark_paused(arm: Arm) -> None:
    for index, outcome in enumerate(arm.tuning):
        if outcome.status == "stopped" and str(outcome.result.step) in outcome.pauses:
            arm.tuning[index] = dataclasses.replace(
                outcome, result=dataclasses.replace(outcome.result, status="paused")
            )


def _record(group: list[Arm], best: Arm | None, results: Results) -> dict[str, Any]:
    metric = chooser(results.metric, results.higher_is_better)[0]
    tried = [outcome for arm in group for outcome in arm.tuning]
    return {
        "metric": metric,
        "chosen": best and {path: best.overrides[path] for path in results.tuned if path in best.overrides},
        "steps": sum(outcome.result.step or 0 for outcome in tried),
        "steps_without_halving": sum(outcome.config.get("train.steps", 0) for outcome in tried),
        "candidates": [
            {
                "values": {path: arm.overrides.get(path) for path in results.tuned},
                "status": next((o.status for o in arm.tuning if o.status != "done"), "done"),
                "pauses": arm.pauses,
                "scores": [None if x is None or math.isnan(x) else x for x in _values(arm, metric)],
            }
            for arm in group
        ],
    }


def _doubts(group: list[Arm], best: Arm | None, state: Race, results: Results) -> Iterator[str]:
    metric = chooser(results.metric, results.higher_is_better)[0]
    if best is None:
        yield (
            "tuning has not finished." if state.waiting else "every candidate diverged or failed, so it has no result."
        )
        return
    if failed := sum(any(outcome.status == "failed" for outcome in arm.tuning) for arm in group):
        yield f"{failed} of its candidates failed, so its best may change when they are tried again."
    if any(outcome.result.metrics.get(metric) is None for outcome in best.tuning):
        yield f"no candidate has {metric} to choose by, so the first is shown."
    first, *rivals = (Arm(arm.overrides, arm.tuning) for arm in group)
    if why := next(filter(None, (obstacle_between(first, arm, metric) for arm in rivals)), ""):
        yield f"{metric} cannot choose among its values, since one has {why}. Do not tune that."
    for path in results.tuned:
        tried = {value for arm in group if type(value := arm.overrides.get(path)) in (int, float)}
        if len(tried) > 1 and (value := best.overrides.get(path)) in (min(tried), max(tried)):  # type: ignore[type-var]
            yield f"its best {path}, {value}, is at the edge of those that were tried."
