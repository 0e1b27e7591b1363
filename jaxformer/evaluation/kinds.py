"""What kind of number each metric is. That alone decides how it gets its interval."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Statistic = Callable[[np.ndarray], dict[str, float]]  # Of rows by index, which may repeat.
Bounds = tuple[float, float]

SHARE, SIGNED, POSITIVE, UNBOUNDED = (0.0, 1.0), (-1.0, 1.0), (0.0, math.inf), (-math.inf, math.inf)


class Ratio(NamedTuple):
    """The sum of the rows' tops over the sum of their bottoms. A mean is one."""

    tops: np.ndarray
    bottoms: np.ndarray
    bounds: Bounds = SHARE
    exponential: bool = False  # The metric is e to the power of the ratio.
    unseen_bottom: float = 0  # What a row could add to the bottoms, even if none of these does.
    span: Bounds | None = None  # Values that a row is known to be able to take, though it has no bounds.


class Resampled(NamedTuple):
    """Any other function of the rows. `support` and `bias` take a selection of them."""

    bounds: Bounds = UNBOUNDED
    support: Callable[[np.ndarray], float] = len  # The rows that it really rests on. With 0 it gets no interval.
    bias: Callable[[np.ndarray], float] = lambda picks: 0.0  # How far, and which way, few rows may put it off.


Kind = Ratio | Resampled


@dataclass(frozen=True)
class Described:
    """A statistic that knows the kinds of its metrics."""

    values: Statistic
    kinds: Mapping[str, Kind]

    def __call__(self, picks: np.ndarray) -> dict[str, float]:
        return self.values(picks)


def kinds_of(statistic: Statistic) -> dict[str, Kind]:
    return dict(statistic.kinds) if isinstance(statistic, Described) else {}


def with_bounds(statistic: Statistic, bounds: Mapping[str, Bounds]) -> Statistic:
    kinds = kinds_of(statistic)
    bounded = {name: kinds.get(name, Resampled())._replace(bounds=ends) for name, ends in bounds.items()}
    return Described(statistic, kinds | bounded)
