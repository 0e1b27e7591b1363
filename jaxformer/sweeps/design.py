"""What a sweep's verdicts are about, and how its number of seeds was chosen."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxformer.core.errors import UserError

# With fewer, one of four equal arms would too often solve a task with every seed while the baseline does with none.
FIRST_ROUND = 5
DEFAULT_MAX_SEEDS = 16
LATER_LOOKS = 0.25  # What all looks that nobody planned may add to the error rate, as a share of it.
AT_THE_END = ("test", "retain")  # Their metrics are measured once, so no steps to a level can be counted.


@dataclass(frozen=True)
class Design:
    margin: float | None = None  # A smaller difference does not matter. It is in the units of what is compared.
    solved: float | None = None  # Compare the share of seeds whose final metric is at this level or better.
    reach: float | None = None  # Compare the steps until the metric first is at this level or better.
    max_seeds: int | None = None  # Seeds are added in rounds, up to this many an arm. None if their number is fixed.
    looks: tuple[int, ...] = ()  # The numbers of seeds that earlier verdicts on these trials had. 0 stands for rounds.
    earlier_versions: int = 0  # Of arms that an edit has replaced. Each was one more chance of a false verdict.

    def __post_init__(self) -> None:
        object.__setattr__(self, "looks", tuple(self.looks))
        for name in ("margin", "solved", "reach"):
            value = getattr(self, name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
            if value is not None and not is_number:
                raise UserError(f"{name} must be a finite number, but it is {value!r}.")
        if self.margin is not None and self.margin <= 0:
            raise UserError(f"margin is the least difference that matters, so it is above 0, but it is {self.margin}.")
        if self.solved is not None and self.reach is not None:
            raise UserError("Give solved or reach, not both. `report` can compare the same trials by the other later.")
        if self.solved is not None and self.margin is not None and self.margin >= 1:
            raise UserError(f"With solved, margin is a share of the seeds, such as 0.3, but it is {self.margin}.")
        if self.max_seeds is not None and not (type(self.max_seeds) is int and self.max_seeds >= FIRST_ROUND):
            raise UserError(f"max_seeds must be a whole number from {FIRST_ROUND}, but it is {self.max_seeds!r}.")

    def check_for_share(self, metric: str) -> None:
        """Refuses what a metric from 0 to 1 cannot have, such as a percentage."""
        margin = self.margin if self.reach is None else None
        for name, value in {"solved": self.solved, "reach": self.reach, "margin": margin}.items():
            if value is not None and not (0 <= value < 1 or (value == 1 and name != "margin")):
                hint = f" For {value:g}%, give {value / 100:g}." if 0 < value <= 100 else ""
                raise UserError(f"{name} is {value:g}, but {metric} is a share from 0 to 1.{hint}")

    def restated(self, new_metric: bool, margin: float | None, solved: float | None, reach: float | None) -> "Design":
        """With the levels that are given. The others are kept, unless they are in units that are no longer compared."""
        kept = dataclasses.replace(self, margin=None, solved=None, reach=None) if new_metric else self
        if solved is None and reach is None:
            solved, reach = kept.solved, kept.reach
        if margin is None and (solved is None, reach is None) == (kept.solved is None, kept.reach is None):
            margin = kept.margin
        return dataclasses.replace(self, margin=margin, solved=solved, reach=reach)

    @property
    def rounds(self) -> tuple[int, ...]:
        """The seeds that an open arm has after each round. A higher maximum only adds to them."""
        assert self.max_seeds, "Only a design with a maximum has rounds."
        return (*self._rounds_before(self.max_seeds)[1:], self.max_seeds)

    def _rounds_before(self, seeds: int) -> list[int]:
        """4, which stands for no look, and then 5, 7, 9, 12, 16, 21 and so on, while they are under `seeds`.

        Seeds that an earlier look has paid for all go into the first round.
        """
        size = FIRST_ROUND
        sizes = [FIRST_ROUND - 1, max((FIRST_ROUND, *self.looks))]
        while (size := size + max(2, size // 3)) < seeds:
            if size > sizes[-1]:
                sizes.append(size)
        return sizes if sizes[1] < seeds else sizes[:1]

    @functools.cached_property
    def earlier_looks(self) -> int:
        """One seed gives no verdict, and earlier rounds are among the present ones."""
        return sum(seeds > 1 or not (seeds or self.max_seeds) for seeds in self.looks)

    @property
    def is_sequential(self) -> bool:
        """Whether the number of seeds may depend on what earlier ones showed."""
        return bool(self.max_seeds or self.earlier_looks)

    def share(self, seeds: int, is_whole: bool = True) -> float:
        """The share of the error rate that a look at so many seeds may spend. The rounds' shares sum to under 1.

        A look is not whole while some of its trials are still to finish.
        """
        looks = self.earlier_looks
        if self.max_seeds:
            budget = LATER_LOOKS / looks if looks else 1.0
        else:
            budget = LATER_LOOKS / (looks * (looks + 1)) if looks else 1.0
        if not is_whole or (self.max_seeds and seeds < FIRST_ROUND):
            return budget * LATER_LOOKS / max(seeds * (seeds - 1), 1)
        if not self.max_seeds:
            return budget
        # Up to n seeds, 1 - (4 / n)^2 is spent. Early rounds get most, since a clear difference should be cheap.
        before = self._rounds_before(seeds)
        return budget * ((before[0] / before[-1]) ** 2 - (before[0] / seeds) ** 2)

    def more_is_better(self, higher_is_better: bool) -> bool:
        """Of what is compared, given the metric's direction."""
        return self.solved is not None or (self.reach is None and higher_is_better)

    def quantity(self, metric: str, higher_is_better: bool) -> str:
        """What is compared, in words."""
        sign = ">=" if higher_is_better else "<="
        if self.solved is not None:
            return f"share with {metric} {sign} {self.solved:g}"
        return metric if self.reach is None else f"steps to {metric} {sign} {self.reach:g}"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"looks": list(self.looks)}

    def described(self, higher_is_better: bool | None) -> dict[str, Any]:
        """As a comparison has it."""
        more_is_better = None if higher_is_better is None else self.more_is_better(higher_is_better)
        return self.to_json() | {"sequential": self.is_sequential, "more_is_better": more_is_better}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "Design":
        """A sweep that stored none had a fixed number of seeds."""
        return cls(**stored or {})
