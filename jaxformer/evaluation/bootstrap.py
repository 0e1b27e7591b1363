"""Percentile intervals, from resampling the units of an evaluation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxformer.evaluation.metrics import Row, Statistic

LEVEL = 0.05


def units_of(rows: Sequence[Row], among: Sequence[int] | None = None) -> dict[Any, np.ndarray]:
    """The rows of each unit of resampling. A question that is asked several times is still one unit."""
    units = defaultdict(list)
    for index in range(len(rows)) if among is None else among:
        units[rows[index].get("unit", rows[index].get("record"))].append(index)
    return {unit: np.array(indices) for unit, indices in units.items()}


def resampled(statistic: Statistic, units: Sequence[np.ndarray], resamples: int) -> dict[str, np.ndarray]:
    """Each metric's value in each resample. The draws depend only on the number of units, so two models' are paired."""
    values = [statistic(picks) for picks in _selections(units, resamples)]
    return {name: np.array([each[name] for each in values]) for name in values[0]}


def _selections(units: Sequence[np.ndarray], resamples: int) -> Iterator[np.ndarray]:
    rng, rows, sizes = np.random.default_rng(0), np.concatenate(units), list(map(len, units))
    for _ in range(resamples):
        copies = np.bincount(rng.integers(len(units), size=len(units)), minlength=len(units))
        yield rows.repeat(copies.repeat(sizes))


def interval(values: np.ndarray) -> list[float] | None:
    """None if the metric is undefined in more resamples than an interval leaves out."""
    known = values[np.isfinite(values)]
    if len(known) < (1 - LEVEL) * len(values):
        return None
    return np.quantile(known, [LEVEL / 2, 1 - LEVEL / 2]).tolist()


def p_value(differences: np.ndarray) -> float | None:
    """The two-sided p-value against no difference. None if the resampled differences do not vary."""
    known = differences[np.isfinite(differences)]
    if interval(differences) is None or math.isclose(known.min(), known.max(), abs_tol=1e-12):
        return None
    return min(1.0, 2 * (min(int((known <= 0).sum()), int((known >= 0).sum())) + 1) / (len(known) + 1))


def estimates(statistic: Statistic, units: Sequence[np.ndarray], resamples: int | None) -> dict[str, Any]:
    values = {name: float(value) for name, value in statistic(np.concatenate(units)).items()}
    each = resampled(statistic, units, resamples) if resamples and len(units) > 1 else {}
    return {"metrics": values, "ci95": {name: interval(each[name]) if each else None for name in values}}
