"""Grids, ablations and searches. Each gives a list of arms, so they are joined with + and crossed with `product`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat, flatten

MAX_TRIALS = 10_000
NAME = "name"  # An arm's key for what reports call it. It is no config field.

Arms = list[dict[str, Any]]
AxisValues = Mapping[str, Iterable[Any]]


def grid(axes: AxisValues) -> Arms:
    """Every combination of the axes' values. The last axis varies fastest."""
    return product(*([{path: value} for value in values] for path, values in _lists(axes).items()))


def zipped(axes: AxisValues) -> Arms:
    """The axes' first values together, then their second, and so on."""
    lists = _lists(axes)
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{path} has {len(values)}" for path, values in lists.items())
        raise UserError(f"Zipped axes need equally many values, but {lengths}.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def named(arms: Mapping[str, Mapping[str, Any]]) -> Arms:
    """Overrides under the names that reports show."""
    if not all(isinstance(arm, Mapping) for arm in arms.values()):
        raise UserError('Named arms are dicts of overrides, as in {"small": {"model.width": 64}}. For axes, use grid.')
    return [{NAME: str(name), **arm} for name, arm in arms.items()]


def one_at_a_time(axes: AxisValues) -> Arms:
    """The config as it is, then each value of each axis alone. List only values that the config does not have."""
    return [{}, *({path: value} for path, values in _lists(axes).items() for value in values)]


def leave_one_out(changes: Mapping[str, Any]) -> Arms:
    """All the changes, then all but each one. A change is a field with its value, or a name with several of them."""
    parts = {
        name: dict(value) if isinstance(value, Mapping) and all("." in key for key in value) else {name: value}
        for name, value in changes.items()
    }
    without = {f"without {name}": [part for part in parts.values() if part is not parts[name]] for name in parts}
    return named({name: _joined(kept) for name, kept in ({"all": list(parts.values())} | without).items()})


def product(*lists: Iterable[Mapping[str, Any]]) -> Arms:
    """Each arm of the first list with each of the second, and so on."""
    if any(isinstance(arms, Mapping | str) or not isinstance(arms, Iterable) for arms in lists):
        raise UserError("product takes lists of arms, such as those that grid and named give.")
    factors = [list(itertools.islice(arms, MAX_TRIALS + 1)) for arms in lists]
    check_size(math.prod(map(len, factors)))
    return [_joined(parts) for parts in itertools.product(*factors)]


@dataclass(frozen=True)
class Range:
    """An axis of `search`."""

    low: float
    high: float
    log: bool = False  # Even in the logarithm, as suits a rate.
    whole: bool = False

    def __post_init__(self) -> None:
        if not (-math.inf < self.low < self.high < math.inf) or (self.log and self.low <= 0):
            raise UserError(
                f"A range needs low < high, both above 0 if it is logarithmic, not {self.low}, {self.high}."
            )

    def at(self, share: float) -> float:
        low, high = self.low, self.high + self.whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return math.floor(value) if self.whole else min(max(float(f"{value:.5g}"), self.low), self.high)


def search(axes: Mapping[str, Range | Iterable[Any]], count: int, seed: int = 0) -> Arms:
    """Points of a Sobol sequence over ranges and lists of choices. A higher count keeps the earlier points."""
    from scipy.stats import qmc

    if not axes or not isinstance(count, int) or count < 1:
        raise UserError(f"A search needs an axis and a count of at least 1, not {count!r}.")
    check_size(count)
    choices = _lists({path: axis for path, axis in axes.items() if not isinstance(axis, Range)})
    # The plain sequence with its bits flipped, since SciPy's own scrambling may change between its versions.
    points = qmc.Sobol(len(axes), scramble=False).random_base2(math.ceil(math.log2(count)))[:count]
    shares = ((points * 2**30).astype(np.int64) ^ np.random.default_rng(seed).integers(2**30, size=len(axes))) / 2**30
    arms = (
        {
            path: axis.at(share) if isinstance(axis, Range) else choices[path][int(share * len(choices[path]))]
            for (path, axis), share in zip(axes.items(), point, strict=True)
        }
        for point in shares.tolist()
    )
    return list({repr(arm): arm for arm in arms}.values())


def check_size(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UserError(f"This sweep has more than the limit of {MAX_TRIALS:,} trials.")


def describe_arm(overrides: Mapping[str, Any]) -> str:
    return ", ".join(f"{path}={value}" for path, value in overrides.items()) or "base config"


def labels(arms: Sequence[Flat], names: Sequence[str | None]) -> list[str]:
    """An arm's overrides, or its name with those that tell it from others of that name."""
    values: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    counts: dict[str | None, int] = defaultdict(int)
    for arm, name in zip(arms, names, strict=True):
        counts[name] += 1
        for path, value in arm.items():
            values[name, path].append(repr(value))
    common = {key for key, seen in values.items() if len(seen) == counts[key[0]] and len(set(seen)) == 1}
    return [
        ", ".join([name, *(f"{path}={x}" for path, x in arm.items() if (name, path) not in common)])
        if name
        else describe_arm(arm)
        for arm, name in zip(arms, names, strict=True)
    ]


def _lists(axes: AxisValues) -> dict[str, list[Any]]:
    if not isinstance(axes, Mapping):
        raise UserError(f'Axes are a dict, such as {{"optim.lr": [1e-3, 3e-3]}}, not {axes!r}.')
    lists = {}
    for path, values in axes.items():
        several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        lists[path] = list(itertools.islice(values, MAX_TRIALS + 1)) if several else []
        if not lists[path]:
            raise UserError(f"The axis {path} needs a list of values, but it has {values!r}.")
        check_size(len(lists[path]))
    return lists


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    arm: dict[str, Any] = {}
    for path, value in (item for part in parts for item in flatten(part).items()):
        if path in arm and path != NAME:
            raise UserError(f"{path} is set twice in one arm, to {arm[path]!r} and to {value!r}. Keep one of them.")
        arm[path] = f"{arm[path]}, {value}" if path in arm else value
    return arm
