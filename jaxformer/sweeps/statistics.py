"""t intervals, paired tests, their power, and Holm's correction."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxformer.evaluation.intervals import LEVEL
from jaxformer.sweeps.differences import OfMeans

POWER = 0.8
MOST_PAIRS = 5000
NOT_AFTER_HOLM = "not significant after Holm's correction"
NOT_WITHIN_MARGIN = "not within the margin after the correction for all arms"


class Estimate(NamedTuple):
    mean: float | None
    interval: list[float] | None = None  # 95%.
    p: float | None = None  # Two-sided, against a true mean of zero.
    unit: str = "seed"  # What the interval and the test are over.


def mean_and_error(values: Sequence[float], scale: float = 0.0) -> tuple[float, float]:
    """The standard error is 0 for values that do not vary beyond the rounding of numbers as large as `scale`."""
    count = len(values)
    mean = math.fsum(values) / count
    error = math.dist(values, [mean] * count) / math.sqrt(count * max(count - 1, 1))
    return mean, error if error > 1e-12 * max(scale, abs(mean)) else 0.0


def estimate(values: Sequence[float], scale: float = 0.0, level: float = LEVEL) -> Estimate:
    """Values that do not vary get no interval and no test."""
    if not values:
        return Estimate(None)
    mean, error = mean_and_error(values, scale)
    if not error:
        return Estimate(mean)
    test = OfMeans(mean, error, len(values) - 1)
    return Estimate(mean, test.interval(level), 2 * min(test.tails(0)))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted p-values. An arm that could not be tested still counts as a comparison that was asked for."""
    adjusted: list[float | None] = [None] * len(p_values)
    running = 0.0
    for rank, (p, index) in enumerate(sorted((p, index) for index, p in enumerate(p_values) if p is not None)):
        adjusted[index] = running = max(running, min(1.0, (len(p_values) - rank) * p))
    return adjusted


def corrected(p_values: Sequence[float | None], is_sequential: bool) -> list[float | None]:
    """For all comparisons. Holm's steps have no intervals that agree with them, so later looks take Bonferroni's."""
    return [p if p is None else min(p * len(p_values), 1.0) for p in p_values] if is_sequential else holm(p_values)


def as_bounds(interval: Sequence[float], unit: str) -> str:
    """What an inconclusive arm does show. An end beyond zero would amount to a verdict, and is left out."""
    low, high = (f"{end:+.3g}" if abs(end) < 1000 else f"{end:+,.0f}" for end in interval)
    sides = [f"at least {low}"] if -math.inf < interval[0] <= 0 else []
    sides += [f"at most {high}"] if 0 <= interval[1] < math.inf else []
    return f"its {unit} show only that the difference is {' and '.join(sides)}" if sides else ""


def power(effect: float, pairs: int, level: float = LEVEL) -> float:
    """The chance that a paired t test finds a true difference of `effect` standard deviations of the differences."""
    freedom, shift = pairs - 1, abs(effect) * math.sqrt(pairs)
    critical = scipy.special.stdtrit(freedom, 1 - level / 2)
    missed = np.nan_to_num(scipy.special.nctdtr(freedom, shift, [critical, -critical]))  # It gives NaN far in a tail.
    return float(1 - missed[0] + missed[1])


def pairs_needed(effect: float, level: float = LEVEL) -> int | None:
    """The fewest paired seeds that give the test POWER. None if that is more than any sweep can have."""
    # A known deviation would need this many, and an estimated one a few more.
    fewest = ((scipy.special.ndtri(1 - level / 2) + scipy.special.ndtri(POWER)) / max(abs(effect), 1e-9)) ** 2
    if fewest > MOST_PAIRS:
        return None
    return next(pairs for pairs in itertools.count(max(int(fewest), 2)) if power(effect, pairs, level) >= POWER)
