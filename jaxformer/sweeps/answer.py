"""The comparison in a sentence or two."""

import math
from collections import Counter
from typing import Any


def answer(summary: dict[str, Any]) -> str:
    (baseline, *variants), metric = summary["arms"], summary["quantity"]
    states = Counter(trial["status"] for trial in summary["trials"])
    open_count = sum(states[status] for status in ("pending", "unfinished", "stopped"))
    caveats = [f"{count:,} {status}" for status in ("diverged", "failed") if (count := states[status])]
    if open_count:
        caveats.append(f"{open_count:,} still to finish")
    ending = f" Of {len(summary['trials']):,} trials: {', '.join(caveats)}." if caveats else ""
    if all(arm["mean"] is None and not (arm.get("reached") is not None and arm["n"]) for arm in summary["arms"]):
        return f"No arm has a result{' yet' if open_count else ''}.{ending}"
    if not variants and (counted := _count(baseline)):
        return f"{baseline['label']} {counted} ({metric}).{ending}"
    if not variants:
        interval = baseline["ci95"] and f" (95% interval {_between(baseline['ci95'])})"
        return f"{baseline['label']} reaches {metric} {baseline['mean']:.4g}{interval or ''}.{ending}"

    reference = "the baseline" if baseline["label"] == "baseline" else f"the baseline ({baseline['label']})"
    verdicts = Counter(arm["verdict"] for arm in variants)
    for verdict in ("better", "worse"):
        if decided := [arm for arm in variants if arm["verdict"] == verdict]:
            arm = max(decided, key=lambda arm: abs(arm["delta"] or 0))
            verdicts[verdict] -= 1
            several_better = verdict == "better" and len(decided) > 1
            return (
                f"{arm['label']} is {verdict} than {reference}: {_how(arm, baseline, metric)}."
                + _others(verdicts)
                + (" The better arms are not tested against each other." if several_better else "")
                + ending
            )
    margin = summary["design"]["margin"]
    if alike := verdicts.pop("equivalent", 0):
        first = next(arm for arm in variants if arm["verdict"] == "equivalent")
        subject = f"{first['label']} is" if alike == 1 else f"{alike:,} arms are"
        note = f" {first['note'][0].upper()}{first['note'][1:]}." if alike == 1 and first["note"] else ""
        return (
            f"{subject} equivalent to {reference}: the difference in {metric} is shown to be"
            f" under {margin:g}.{note}{_others(verdicts)}{ending}"
        )
    if all(arm["p"] is None for arm in variants):
        return f"No arm can be judged against {reference}: {variants[0]['note']}.{ending}"
    hint = ""
    if within_reach := [arm for arm in variants if arm.get("seeds_needed")]:
        arm = min(within_reach, key=lambda arm: arm["seeds_needed"])
        hint = f" If the difference of {arm['label']} is real, about {arm['seeds_needed']:,} seeds would show it."
        hint = f" A verdict on {arm['label']} may take about {arm['seeds_needed']:,} seeds." if margin else hint
    return f"No arm differs clearly from {reference} in {metric}.{hint}{ending}"


def _others(verdicts: Counter[str]) -> str:
    rest = ", ".join(f"{count:,} {word}" for word, count in sorted(verdicts.items()) if count)
    return f" Other arms against the baseline: {rest}." if rest else ""


def _count(arm: dict[str, Any]) -> str:
    """Where a count says more than a mean, or there is no mean."""
    if arm.get("solved") is not None:
        return f"solves the task with {arm['solved']:,} of {arm['n']:,} seeds"
    if arm.get("reached") not in (None, arm["n"]):
        return f"reaches the level with {arm['reached']:,} of {arm['n']:,} seeds"
    return ""


def _how(arm: dict[str, Any], baseline: dict[str, Any], metric: str) -> str:
    if arm.get("solved") is not None:
        return f"it {_count(arm)}, and the baseline with {baseline['solved']:,} of {baseline['n']:,} ({metric})"
    if arm["delta"] is None:
        return (
            f"it takes {'fewer' if arm['verdict'] == 'better' else 'more'} {metric}. {arm['reached']:,} of its"
            f" {arm['n']:,} seeds get there, and {baseline['reached']:,} of the baseline's {baseline['n']:,}"
        )
    ends = sorted(end * math.copysign(1, arm["delta"]) for end in arm["delta_ci95"] or ())
    interval = f" (95% interval {_between(ends)}, over {arm['delta_unit']}s)" if ends else ""
    if arm.get("reached") is not None:
        return f"it takes {abs(arm['delta']):,.0f} {'more' if arm['delta'] > 0 else 'fewer'} {metric}{interval}"
    return f"its {metric} is {'higher' if arm['delta'] > 0 else 'lower'} by {abs(arm['delta']):.3g}{interval}"


def _between(ends: list[float]) -> str:
    places = min(max(0 if ends[1] - ends[0] >= 10 else 2, 1 - math.floor(math.log10(ends[1] - ends[0] or 1))), 12)
    return f"{ends[0]:.{places}f} to {ends[1]:.{places}f}"
