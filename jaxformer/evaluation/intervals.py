"""Intervals and paired tests over the units of an evaluation.

A plain bootstrap knows only the units that it has seen, so three right of three would be certain. Here each end of an
interval comes from a bootstrap with one more unit, which is as far out on that side as the metric can be. For units
that are right or wrong, that is exactly the Clopper-Pearson interval and McNemar's exact test.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxformer.evaluation.kinds import Bounds, Ratio, Resampled, Statistic, kinds_of

LEVEL = 0.05
# With no bound, the added unit lies this many times Student's quantile from the value, in deviations of a unit.
# It is the least that holds the level for five lognormal values.
REACH = 1.75

Units = Sequence[np.ndarray]  # The rows of each unit.


class Inference(NamedTuple):
    interval: list[float] | None = None  # 95%.
    p: float | None = None  # Two-sided, against zero. It is under LEVEL just when the interval leaves zero out.


def grouped(keys: Sequence[Any], among: Iterable[int] | None = None) -> dict[Any, np.ndarray]:
    """The rows that have each key."""
    groups = defaultdict(list)
    for index in range(len(keys)) if among is None else among:
        groups[keys[index]].append(index)
    return {key: np.array(indices) for key, indices in groups.items()}


def estimates(statistic: Statistic, units: Units, resamples: int | None) -> dict[str, Any]:
    """Each metric, and its interval unless `resamples` is None."""
    values = {name: float(value) for name, value in statistic(np.concatenate(units)).items()}
    ends: dict[str, list[float] | None] = dict.fromkeys(values)
    kinds, draws = kinds_of(statistic), dict[str, np.ndarray]()
    for name, value in values.items():
        if not resamples or not math.isfinite(value):
            continue
        if isinstance(kind := kinds.get(name, Resampled()), Ratio):
            found = _Linear.of(kind, units).inference().interval
            ends[name] = _finite(_exp(found)) if found and kind.exponential else found
        else:
            draws = draws or _resampled(statistic, units, resamples)
            ends[name] = _Drawn.of(kind, units, value, draws[name]).inference().interval
    return {"metrics": values, "ci95": ends}


def difference(
    name: str, first: tuple[Statistic, Units], second: tuple[Statistic, Units], resamples: int, level: float = LEVEL
) -> Inference:
    """The second model's metric minus the first's. Their units are the same examples, in the same order."""
    kinds = [kinds_of(statistic).get(name, Resampled()) for statistic, _ in (first, second)]
    if isinstance(kinds[0], Ratio) and isinstance(kinds[1], Ratio):
        base = _Linear.of(kinds[0], first[1])
        found = _Linear.of(kinds[1], second[1]).minus(base).inference(level)
        if not (kinds[0].exponential and found.interval):
            return found
        # The test is of the exponents. It gives a factor, which applies to a baseline that is uncertain too.
        gains = np.outer(_exp(found.interval) - 1, _exp(base.inference(level).interval or [base.value]))
        return Inference(_finite([gains.min(), gains.max()]), found.p)
    before, after = (
        _Drawn.of(
            kind if isinstance(kind, Resampled) else Resampled(),
            units,
            statistic(np.concatenate(units))[name],
            _resampled(statistic, units, resamples)[name],
        )
        for kind, (statistic, units) in zip(kinds, (first, second), strict=True)
    )
    return after.minus(before).inference(level)


class _Linear(NamedTuple):
    """A ratio of sums, under the Bayesian bootstrap: each unit counts by an exponential draw. It has a closed form."""

    value: float
    pulls: np.ndarray  # Each unit's weight, times how far its own ratio lies from the value.
    weights: np.ndarray  # They sum to 1.
    added: float  # The weight of the added unit: that of the unit in which a random token or word lies.
    bounds: Bounds
    span: Bounds | None  # Without bounds, the added unit lies at least this far out.

    @classmethod
    def of(cls, ratio: Ratio, units: Units) -> "_Linear":
        rows, starts = np.concatenate(units), np.cumsum([0, *map(len, units[:-1])])
        tops, bottoms = (np.add.reduceat(side[rows], starts) for side in (ratio.tops, ratio.bottoms))
        total = bottoms.sum() or math.nan
        value, weights = tops.sum() / total, bottoms / total
        added = max(float(weights @ weights), ratio.unseen_bottom / total)
        return cls(value, tops / total - value * weights, weights, added, ratio.bounds, ratio.span)

    def minus(self, other: "_Linear") -> "_Linear":
        weights, added = (self.weights + other.weights) / 2, max(self.added, other.added)
        bounds, span = _between(self.bounds, other.bounds), self.span and other.span and _between(self.span, other.span)
        return _Linear(self.value - other.value, self.pulls - other.pulls, weights, added, bounds, span)

    def inference(self, level: float = LEVEL) -> Inference:
        if not math.isfinite(self.value):
            return Inference()
        count = int(np.count_nonzero(self.weights))
        jackknife = self.pulls / (1 - self.weights).clip(1e-12)
        variance = (count - 1) / count * (jackknife @ jackknife)
        if not (extremes := _extremes(self.value, self.bounds, math.sqrt(variance / self.added), count)):
            return Inference()
        if self.span:
            extremes = min(extremes[0], self.span[0]), max(extremes[1], self.span[1])
        low, high = (self._end(extreme, level) for extreme in extremes)
        p = 2 * min(self._tail(0, extremes[0], 1), self._tail(0, extremes[1], -1))
        return Inference([max(low, self.bounds[0]), min(high, self.bounds[1])], min(p, 1.0))

    def _end(self, extreme: float, level: float) -> float:
        def excess(point: float) -> float:
            return self._tail(point, extreme, 1 if extreme < self.value else -1) - level / 2

        if math.isclose(extreme, self.value, abs_tol=1e-12) or excess(extreme) >= 0:
            return float(extreme)
        return scipy.optimize.brentq(excess, extreme, self.value)

    def _tail(self, point: float, extreme: float, sign: int) -> float:
        """The chance that the ratio is at most `point`, or for a sign of -1 at least, with a unit added at `extreme`.

        The units on each side of the point sum to about a gamma variable, and to exactly one if they are equal.
        """
        terms = sign * np.append(self.pulls + self.weights * (self.value - point), self.added * (extreme - point))
        above, below = terms[terms > 1e-15], -terms[terms < -1e-15]
        if not (len(above) and len(below)):
            return float(not len(above))
        up, down = (side @ side / side.sum() for side in (above, below))
        return float(scipy.special.betainc(above.sum() / up, below.sum() / down, down / (up + down)))


class _Drawn(NamedTuple):
    """Any other metric, by its value in each resample."""

    value: float
    draws: np.ndarray
    support: float  # The number of units that it rests on.
    bounds: Bounds
    bias: tuple[float, float]  # How much too high it may be, and how much too low.

    @classmethod
    def of(cls, kind: Resampled, units: Units, value: float, draws: np.ndarray) -> "_Drawn":
        rows = np.concatenate(units)
        repeats = len(rows) / len(units)  # At worst, the rows of a unit are copies of one.
        # Resampling adds a metric's bias a second time, and so shows how large it is.
        known = draws[np.isfinite(draws)]
        biases = np.array([2 * (known.mean() - value) if len(known) else 0, kind.bias(rows) * math.sqrt(repeats)])
        bias = biases[biases > 0].sum(), -biases[biases < 0].sum()
        return cls(value, draws, kind.support(rows) / repeats, kind.bounds, bias)

    def minus(self, other: "_Drawn") -> "_Drawn":
        support, bounds = min(self.support, other.support), _between(self.bounds, other.bounds)
        bias = max(self.bias[0], other.bias[1]), max(self.bias[1], other.bias[0])
        return _Drawn(self.value - other.value, self.draws - other.draws, support, bounds, bias)

    def inference(self, level: float = LEVEL) -> Inference:
        known = np.isfinite(self.draws)
        if not (self.support and known.any() and math.isfinite(self.value)):
            return Inference()
        deviation = float(self.draws[known].std()) * math.sqrt(self.support)
        if not (extremes := _extremes(self.value, self.bounds, deviation, self.support)):
            return Inference()
        added = np.random.default_rng(1).beta(1, self.support, len(self.draws))
        # A resample in which the metric is undefined counts as the worst.
        lows, highs = (
            np.sort(np.where(known, (1 - added) * self.draws + added * extreme + shift, bound).clip(*self.bounds))
            for extreme, shift, bound in zip(extremes, (-self.bias[0], self.bias[1]), self.bounds, strict=True)
        )
        left_out = math.ceil(level / 2 * (len(lows) + 1)) - 2
        if not (ends := _finite([min(lows[left_out], self.value), max(highs[-1 - left_out], self.value)])):
            return Inference()
        beyond = min(np.count_nonzero(lows <= 0), np.count_nonzero(highs >= 0))
        return Inference(ends, min(2 * (int(beyond) + 1) / (len(lows) + 1), 1.0))


def _resampled(statistic: Statistic, units: Units, resamples: int) -> dict[str, np.ndarray]:
    """Each metric's value in each resample. The draws depend only on the number of units, so two models' are paired."""
    rng, rows, sizes, values = np.random.default_rng(0), np.concatenate(units), np.array(list(map(len, units))), []
    for _ in range(resamples):
        copies = np.bincount(rng.integers(len(units), size=len(units)), minlength=len(units))
        values.append(statistic(rows.repeat(copies.repeat(sizes))))
    return {name: np.array([each[name] for each in values], np.float64) for name in values[0]}


def _extremes(value: float, bounds: Bounds, deviation: float, count: float) -> Bounds | None:
    """Where the added unit lies for each end. None if there are no bounds, and no spread to take their place."""
    if _finite(bounds):
        return bounds
    if count < 2 or not deviation > 1e-12 * max(abs(value), 1):
        return None
    reach = REACH * float(scipy.special.stdtrit(count - 1, 1 - LEVEL / 2)) * deviation
    return value - reach, value + reach


def _between(first: Bounds, second: Bounds) -> Bounds:
    return first[0] - second[1], first[1] - second[0]


def _exp(values: Sequence[float]) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(values)


def _finite(ends: Iterable[float]) -> list[float] | None:
    floats = list(map(float, ends))
    return floats if all(map(math.isfinite, floats)) else None
