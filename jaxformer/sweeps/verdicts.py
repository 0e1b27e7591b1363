"""From each seed's number to each arm's verdict. The launcher, the report and the simulations all decide here."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxformer.evaluation.direction import is_share
from jaxformer.evaluation.intervals import Inference
from jaxformer.sweeps import two_modes
from jaxformer.sweeps.design import FIRST_ROUND, Design
from jaxformer.sweeps.differences import Coarse, Difference, OfMeans, OfShares, OfSteps, Weakest
from jaxformer.sweeps.scores import SeedScores
from jaxformer.sweeps.statistics import LEVEL, corrected, mean_and_error

FEWEST_CONSTANT = 3  # Equal arms that either learn or do not give one difference for two seeds 12.5% of the time.


@dataclass
class Judgement:
    pairs: int = 0
    share: float = 1.0  # Of the error rate, for this look.
    level: float = LEVEL  # Of the interval.
    delta: float | None = None
    deviation: float = 0.0  # Of the differences, where a t test is all that judges them.
    test: Difference | None = None
    exact: Difference | None = None  # Where seeds fall into two modes, the test of how many are in each.
    of_examples: Inference | None = None  # Where no seed changes the difference.
    jump: float | None = 0.0  # See two_modes.unseen_jump.
    resolution: float = 0.0  # Steps to a level are known only to within so many.
    p: float | None = None
    p_adjusted: float | None = None  # For all arms and looks.
    verdict: str = "inconclusive"
    why: str = ""
    is_explained: bool = False  # `why` gives a reason for the verdict, and not only the counts.
    is_open: bool = False  # More seeds may decide it.
    needs: int = 0  # The seeds that `equivalent` needs, if nothing else holds it back.

    @property
    def strictest(self) -> Difference | None:
        return Weakest([self.test, self.exact]) if self.test and self.exact else self.test or self.exact


def judge(
    arms: Sequence[SeedScores],
    design: Design,
    metric: str,
    higher_is_better: bool,
    over_examples: Callable[[int], Inference] = lambda place: Inference(),
) -> list[Judgement]:
    """For each arm but the first, which is the baseline. `higher_is_better` is of the metric."""
    baseline, *variants = arms
    # Seeds at chance scatter by a tenth of their accuracy, and neighbouring evaluations are no two groups either.
    noise = two_modes.LEAST_GAP * is_share(metric) if design.reach is None else max(arm.resolution for arm in arms)
    witnesses = two_modes.witnesses_among((list(a.values.values()) for a in arms if design.solved is None), noise)
    around = functools.partial(two_modes.modes_around, witnesses=witnesses, noise=noise)
    found = [_measured(baseline, arm, design, around, metric, higher_is_better) for arm in variants]
    comparisons = len(found) + design.earlier_versions
    for place, each in enumerate(found, 1):
        each.level = LEVEL * each.share / (comparisons if design.is_sequential else 1)
        # The t test is shown, since its readers know it. The exact test can only withhold the verdict.
        each.test = each.test or each.exact
        if each.resolution:
            each.test, each.exact = (test and Coarse(test, each.resolution) for test in (each.test, each.exact))
        if each.test:
            each.p = _two_sided(each.test)
        elif each.delta and each.pairs >= FEWEST_CONSTANT and (inference := over_examples(place)).p is not None:
            each.of_examples, each.p = inference, inference.p

    def adjusted(p_values: list[float | None]) -> list[float | None]:
        # No seed changes a test over examples, so further looks give it no further chances.
        ps = [p if p is None or each.of_examples else p / each.share for p, each in zip(p_values, found, strict=True)]
        return corrected(ps + [None] * design.earlier_versions, design.is_sequential)[: len(ps)]

    shown = strict = adjusted([each.p for each in found])
    if any(each.exact for each in found):
        strict = adjusted([_two_sided(test) if (test := each.strictest) else each.p for each in found])
    more_is_better = design.more_is_better(higher_is_better)
    for arm, each, p, strict_p in zip(variants, found, shown, strict, strict=True):
        each.p_adjusted = p
        if each.pairs > 1:
            why = _decide(each, baseline, arm, design, more_is_better, strict_p, LEVEL / comparisons)
            each.why, each.is_explained = "; ".join(filter(None, [each.why, why])), bool(why)
        else:
            each.why, each.is_explained = arm.obstacle or "fewer than two paired seeds", True
    return found


def _two_sided(test: Difference) -> float:
    return min(1.0, 2 * min(test.tails(0.0)))


def _measured(
    baseline: SeedScores,
    arm: SeedScores,
    design: Design,
    modes_around: Callable[[list[float]], two_modes.Modes | None],
    metric: str,
    higher_is_better: bool,
) -> Judgement:
    seeds = [] if arm.obstacle else [seed for seed in arm.values if seed in baseline.values]
    before, after, pairs = [baseline.values[seed] for seed in seeds], [arm.values[seed] for seed in seeds], len(seeds)
    found = Judgement(pairs, resolution=max(arm.resolution, baseline.resolution))
    if not pairs:
        return found
    asked = set(arm.seeds).intersection(baseline.seeds)
    is_whole = asked.isdisjoint(arm.to_come) and asked.isdisjoint(baseline.to_come)
    found.share = design.share(len(asked) if is_whole else pairs, is_whole)
    differences = [y - x for x, y in zip(before, after, strict=True)]
    if design.solved is not None:
        found.delta, found.test = sum(differences) / pairs, OfShares(round(sum(after)), round(sum(before)), pairs)
        return found
    error = 0.0
    if math.isfinite(largest := max(map(abs, before + after))):
        found.delta, error = mean_and_error(differences, largest)
    if error:
        assert found.delta is not None
        found.test, found.deviation = OfMeans(found.delta, error, pairs - 1), error * math.sqrt(pairs)
    elif design.reach is not None:
        # An arm whose every run diverged has no last step, and would never have got there.
        ends = [each.last_step for each in (arm, baseline)]
        longest = max((end for end in ends if end < math.inf), default=0)
        found.test = OfSteps(after, before, (min(ends[0], longest), min(ends[1], longest)), found.resolution)
        found.jump = None
        return found
    modes = modes_around(before + after)
    if modes and (highs := list(map(modes.is_high, after))) != (base_highs := list(map(modes.is_high, before))):
        found.exact, found.deviation = OfShares(sum(highs), sum(base_highs), pairs, modes.gap), 0.0
        found.why = (
            f"seeds land near {modes.low:.3g} or near {modes.high:.3g}, so the counts near {modes.high:.3g} are tested"
            f" too: {sum(highs)} of {pairs}, against the baseline's {sum(base_highs)}"
        )
    else:
        found.jump = two_modes.unseen_jump(
            before, after, modes, metric if design.reach is None else "", higher_is_better
        )
    return found


def _decide(
    found: Judgement,
    baseline: SeedScores,
    arm: SeedScores,
    design: Design,
    more_is_better: bool,
    p: float | None,
    level: float,
) -> str:
    """Sets the verdict, and returns any reason. `p` is adjusted for all arms and looks, and `level` for the arms."""
    if design.max_seeds and len(arm.seeds) < FIRST_ROUND:
        return f"the first round has {FIRST_ROUND} seeds"
    test, margin, differs = found.strictest, design.margin, p is not None and p < LEVEL
    above, below = test.tails(0.0) if test and not found.delta else (0.0, 0.0)
    ahead = (found.delta > 0 if found.delta else above < below) == more_is_better
    arm_lacks, baseline_lacks = _lack_seeds(baseline, arm, design)

    if margin and _is_within(found, margin, level * found.share):
        # It is never called better or worse by an amount that does not matter.
        if arm_lacks or baseline_lacks:
            return "it is within the margin, but not every seed finished"
        needs = two_modes.seeds_for_equivalence(found.jump, margin, level)
        if found.pairs < needs:
            found.needs, found.is_open = needs, needs <= (design.max_seeds or 0)
            return f"these seeds are within the margin, but it takes {needs:,} to rule out that others land far away"
        found.verdict = "equivalent"
        return f"it is {'better' if ahead else 'worse'}, but by less than the margin" if differs else ""
    if arm_lacks if ahead else baseline_lacks:
        return f"{'it' if ahead else 'the baseline'} leads, but not every seed finished" if differs else ""
    if differs:
        found.verdict = "better" if ahead else "worse"
    found.is_open = test is not None and not differs
    return ""


def _lack_seeds(baseline: SeedScores, arm: SeedScores, design: Design) -> tuple[bool, bool]:
    """Whether the arm does, and the baseline. The seeds that survive are the lucky ones, so such a side cannot win."""
    if design.is_sequential:  # The baseline goes on after an arm has stopped.
        is_waiting = bool(arm.to_come) or not baseline.to_come.isdisjoint(arm.seeds)
        return arm.has_lost or is_waiting, baseline.has_lost or is_waiting
    has_all = len(arm.values) == len(arm.seeds) and baseline.values.keys() <= arm.values.keys()
    return not has_all, len(baseline.values) < len(baseline.seeds)


def _is_within(found: Judgement, margin: float, level: float) -> bool:
    """Whether the interval at this level lies inside the margin."""
    if test := found.strictest:
        return max(map(abs, test.interval(level))) < margin
    return found.delta is not None and abs(found.delta) < margin and found.pairs >= FEWEST_CONSTANT
