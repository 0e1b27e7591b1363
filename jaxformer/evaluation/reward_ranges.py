"""What a reward can be, which its interval rests on. A sum's range follows from those of its functions."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxformer.evaluation.kinds import SHARE, UNBOUNDED, Bounds
from jaxformer.objectives.online import PART
from jaxformer.rewards.config import RewardConfig, Rewards


class Range(NamedTuple):
    bounds: Bounds
    span: Bounds  # The bounds, with the furthest value that was seen in place of an infinite one.

    @classmethod
    def of(cls, values: np.ndarray, declared: Bounds | None = None) -> "Range":
        """Values whose bounds nobody has declared are shares if they all could be."""
        least, most = float(values.min()), float(values.max())
        low, high = declared or (SHARE if least >= 0 and most <= 1 + 1e-9 else UNBOUNDED)
        low, high = min(float(low), least), max(float(high), most)
        return cls((low, high), (low if math.isfinite(low) else least, high if math.isfinite(high) else most))

    def stored(self) -> dict[str, Any]:
        """For a row of predictions, so that a report needs no reward's code. None stands for no bound."""
        bounds = [end if math.isfinite(end) else None for end in self.bounds]
        return {"bounds": bounds} | ({"span": list(self.span)} if None in bounds else {})

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Range":
        (low, high), (least, most) = stored["bounds"], stored.get("span", stored["bounds"])
        return cls((-math.inf if low is None else low, math.inf if high is None else high), (least, most))


def reward_ranges(config: RewardConfig, rewards: Rewards, max_tokens: int) -> dict[str, Range]:
    """By metric: of the sum, and of each function that is logged apart."""
    each = {
        function.option_name: Range.of(rewards.each[function.option_name], config.bounds_of(function, max_tokens))
        for function in config.functions
    }
    weights = np.array(config.weights or [1.0] * len(each))
    counts = weights > 0  # Zero times an infinite bound is undefined.
    bounds, span = np.tensordot(weights[counts], np.array(list(each.values()))[counts], 1).tolist()
    return {"reward": Range(tuple(bounds), tuple(span))} | {PART + name: each[name] for name in config.parts}
