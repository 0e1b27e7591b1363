"""Each arm as the JSON of a comparison has it: its mean, its difference, its verdict and why."""

import dataclasses
import math
from collections import Counter
from typing import Any

from jaxformer.sweeps import two_modes
from jaxformer.sweeps.constant_difference import over_examples_of_seeds
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.differences import Coarse, OfSteps, share_interval
from jaxformer.sweeps.outcomes import Arm, Results
from jaxformer.sweeps.paired import over_examples
from jaxformer.sweeps.scores import SeedScores, scores_of
from jaxformer.sweeps.statistics import (
    LEVEL,
    MOST_PAIRS,
    NOT_AFTER_HOLM,
    NOT_WITHIN_MARGIN,
    POWER,
    Estimate,
    as_bounds,
    estimate,
    pairs_needed,
    power,
)
from jaxformer.sweeps.verdicts import FEWEST_CONSTANT, Judgement, judge

Entry = dict[str, Any]


def entries(results: Results, called: list[str]) -> list[Entry]:
    """The design counts earlier versions whether they are shown or not, so showing them changes no other verdict."""
    present = [arm for arm in results.arms if not arm.is_earlier]
    found = _entries(dataclasses.replace(results, arms=present), called[: len(present)])
    if earlier := results.arms[len(present) :]:
        unseen = max(results.design.earlier_versions - len(earlier), 0)
        design = dataclasses.replace(results.design, earlier_versions=unseen)
        found += _entries(dataclasses.replace(results, design=design), called)[len(present) :]
    return found


def _entries(results: Results, called: list[str]) -> list[Entry]:
    """An arm that repeats another is not tested. It could win by rounding, and would raise the bar for the rest."""
    design, metric, scores, originals = results.design, results.metric, scores_of(results), results.originals
    found = [_entry(arm, of_arm, design) for arm, of_arm in zip(results.arms, scores, strict=True)]
    places = sorted(set(originals))
    arms, distinct = [results.arms[place] for place in places], [scores[place] for place in places]
    judged = judge(
        distinct,
        design,
        metric,
        results.higher_is_better,
        lambda place: over_examples_of_seeds(arms[0], arms[place], metric),
    )
    changes = {0: {"verdict": "baseline"}}
    for place, each in zip(places[1:], judged, strict=True):
        is_whole = not (scores[0].has_lost or scores[place].has_lost)
        changes[place] = _against_baseline(each, design, len(judged) + design.earlier_versions, is_whole)
    for place, (entry, first) in enumerate(zip(found, originals, strict=True)):
        change = changes.get(place) or {"verdict": "same", "note": f"the same run as {called[first]}"}
        entry |= change | {"note": _joined(entry["note"], change.get("note", ""))}
    if results.unit == "example" and design.solved is None and design.reach is None:
        for index, entry in over_examples(arms, metric, [each.obstacle for each in distinct], design.margin).items():
            found[places[index]] |= entry
    return [{"label": label} | entry for label, entry in zip(called, found, strict=True)]


def level_of(arm: Arm, design: Design) -> float:
    """For an interval of the arm alone. The data may have chosen its number of seeds."""
    return LEVEL * design.share(len(arm.outcomes), not arm.to_come) if design.is_sequential else LEVEL


def _entry(arm: Arm, scores: SeedScores, design: Design) -> Entry:
    values, level = list(scores.values.values()), level_of(arm, design)
    solved = None if design.solved is None else round(sum(values))
    reached = None if design.reach is None else sum(map(math.isfinite, values))
    if solved is not None and values:
        score = Estimate(solved / len(values), share_interval(solved, len(values), level))
    else:  # The seeds that reach a level do not stand for those that never do.
        score = estimate(values if reached in (None, len(values)) else [], level=level)
    forgetting = estimate(list(arm.scores("retain/forgetting").values()), level=level)
    lost = Counter(
        each.status if each.status != "done" else "without the metric"
        for each in arm.outcomes
        if each.seed not in scores.values or each.status != "done"
    )
    return {
        "overrides": arm.overrides,
        "n": len(values),
        "solved": solved,
        "reached": reached,
        "mean": score.mean,
        "ci95": score.interval,
        "delta": None,
        "delta_ci95": None,
        "delta_unit": "seed",
        "p": None,
        "p_holm": None,
        "verdict": None,
        "seeds_needed": None,
        "note": _joined(*(f"{count} {status}" for status, count in lost.items())),
        "parameters": arm.started[0].manifest.parameters if arm.started else None,
        "trainable_parameters": arm.started[0].manifest.trainable_parameters if arm.started else None,
        "forgetting": forgetting.mean,
        "forgetting_ci95": forgetting.interval,
    }


def _against_baseline(found: Judgement, design: Design, comparisons: int, is_whole: bool) -> Entry:
    delta, why, is_inconclusive = found.delta, [found.why], found.verdict == "inconclusive"
    interval = found.test.interval(found.level) if found.test else None
    if found.of_examples:
        interval = found.of_examples.interval
        why.insert(0, "the same for every seed, so it is tested over examples")
    elif not found.test and found.pairs > 1 and not found.why:
        why.append(_constant(found))

    of_steps = found.test.test if isinstance(found.test, Coarse) else None
    is_in_a_gap = 0 < abs(delta or 0) <= found.resolution
    if is_inconclusive and interval and not found.is_explained:
        # Where the interval is not corrected for the other arms, it may show more than the verdict.
        differs, is_within = interval[0] > 0 or interval[1] < 0, max(map(abs, interval)) < (design.margin or 0)
        if found.exact and (differs or is_within):
            why.append("the t interval alone gives no verdict, and the counts do not bear it out")
        elif differs:
            why.append("not significant after the correction for all arms" if design.is_sequential else NOT_AFTER_HOLM)
        elif is_within:
            why.append(NOT_WITHIN_MARGIN)
        elif of_steps and (is_in_a_gap or interval[0] > -found.resolution or interval[1] < found.resolution):
            why.append(f"evaluations up to {found.resolution:,.0f} steps apart could explain it: lower eval.every")
    if is_inconclusive and is_whole and interval and not found.needs:
        unbounded = "it takes more seeds that reach the level to bound the difference"
        why.append(_what_it_shows(found, interval) or ("" if is_in_a_gap else unbounded))
    if interval and not all(map(math.isfinite, interval)):
        if not is_inconclusive and (least := min(map(abs, interval))) > 0:
            why.append(f"it takes at least {least:,.0f} steps {'more' if interval[0] > 0 else 'fewer'}")
        interval = None
    if interval and delta is None and isinstance(of_steps, OfSteps):
        delta = of_steps.estimate()
    return {
        "delta": delta,
        "delta_ci95": interval,
        "delta_unit": "example" if found.of_examples else "seed",
        "p": found.p,
        "p_holm": found.p_adjusted,
        "verdict": found.verdict,
        "seeds_needed": _seeds_needed(found, design, comparisons) if is_inconclusive else None,
        "note": _joined(*why),
    }


def _what_it_shows(found: Judgement, interval: list[float]) -> str:
    """Where seeds may land far from the rest, the t interval promises too much."""
    if found.exact and (test := found.strictest):
        return f"by both tests, {as_bounds(test.interval(found.level), 'seeds')}"
    text = as_bounds(interval, "examples" if found.of_examples else "seeds")
    return f"{text}, unless a rare seed solves or fails the task in one arm alone" if found.jump else text


def _constant(found: Judgement) -> str:
    few = found.pairs < FEWEST_CONSTANT
    remedy = f"{FEWEST_CONSTANT} seeds" if few else "the saved predictions of an eval.task, or --solved"
    needs_test = found.delta and found.verdict == "inconclusive"
    return "the difference does not vary with the seed" + (f", and a test of it needs {remedy}" if needs_test else "")


def _seeds_needed(found: Judgement, design: Design, comparisons: int) -> int | None:
    """In all, when they are added to this sweep: by a higher maximum for its rounds, or else by one more look."""
    if found.needs:
        return found.needs
    if not (found.is_open and found.deviation) or found.delta is None:
        return None
    distance, fewest = abs(found.delta), found.pairs + 1
    if design.margin and design.margin > 2 * distance:  # It is nearer to being called equivalent.
        distance = design.margin - distance
        fewest = max(fewest, two_modes.seeds_for_equivalence(found.jump, design.margin, LEVEL / comparisons))
    if distance <= found.resolution > 0:  # It takes closer evaluations, and not more seeds.
        return None
    effect, level = (distance - found.resolution) / found.deviation, LEVEL / comparisons
    if design.max_seeds:
        longer = dataclasses.replace(design, max_seeds=MOST_PAIRS)
        sizes = (size for size in longer.rounds if size >= fewest)
        return next((size for size in sizes if power(effect, size, level * longer.share(size)) >= POWER), None)
    later = dataclasses.replace(design, looks=(*design.looks, found.pairs))
    needed = pairs_needed(effect, level * later.share(fewest))
    return needed and max(needed, fewest)


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
