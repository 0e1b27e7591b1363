"""The fields under `reward`, and the weighted sum that they describe."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.settings import choice, setting
from jaxformer.data.messages import WHOLE
from jaxformer.data.records import Record
from jaxformer.rewards.reward import Bounds, Completion, Reward

LARGEST = 1e18  # Its square is still finite in float32.
ROUNDING = 1e-6  # By which a value may pass its bounds.


class Rewards(NamedTuple):
    total: np.ndarray
    each: dict[str, np.ndarray]  # By the function's name, before its weight.


@dataclass(frozen=True)
class RewardConfig:
    functions: "tuple[Reward, ...]" = choice(
        "reward",
        (),
        "Reward functions, whose values are summed. The first also decides whether a completion passes.",
        known_as=("reward_funcs",),
    )
    weights: tuple[float, ...] = setting((), "Weight of each reward function in the sum. Empty: 1 for each.")
    score_truncated: bool = setting(
        False, "Score truncated completions like finished ones. False: each function gives them at most 0."
    )

    def check(self) -> None:
        if self.weights and len(self.weights) != len(self.functions):
            raise UserError(
                f"reward.weights has {len(self.weights)} numbers, and reward.functions lists {len(self.functions)}."
            )
        if any(weight < 0 for weight in self.weights):  # A truncated completion would escape such a penalty.
            raise UserError("reward.weights cannot be negative. Let a penalty's function return negative numbers.")
        for function in self.functions:
            if function.bounds is not None and not _are_bounds(function.bounds):
                raise UserError(
                    f"The reward {function.option_name} has bounds = {function.bounds!r}. Give the least and the most"
                    " that it can return, as in (0, 1) or (0, math.inf)."
                )

    @property
    def parts(self) -> list[str]:
        """The functions that are logged apart. A lone one is the reward itself."""
        return [function.option_name for function in self.functions] if self.functions[1:] else []

    def bounds_of(self, function: Reward, max_tokens: int) -> Bounds | None:
        """What a function's values can be, with those of truncated completions. None if it does not say."""
        if (bounds := function.bounds_within(max_tokens)) is None:
            return None
        ends = [*bounds, *(() if self.score_truncated else map(function.if_truncated, bounds))]
        return min(ends), max(ends)

    def check_record(self, record: Record) -> None:
        for function in self.functions:
            _blaming(function, record, function.check_record, as_given(record))

    def score(self, records: Sequence[Record], completions: Sequence[Completion]) -> Rewards:
        """Of each record's completion. A function that raises, or gives no finite number, is an error."""
        each = {function.option_name: self._of(function, records, completions) for function in self.functions}
        weights = self.weights or (1,) * len(each)
        return Rewards(np.dot(weights, list(each.values())), each)

    def _of(self, function: Reward, records: Sequence[Record], completions: Sequence[Completion]) -> np.ndarray:
        given = list(map(as_given, records))
        values = _blaming(function, records[0], function.many, given, completions, subject="the batch that opens with")
        if values is None:
            triples = zip(records, given, completions, strict=True)
            values = [_blaming(function, record, function, *arguments) for record, *arguments in triples]
        elif len(values) != len(completions):
            raise UserError(f"The reward {function.option_name} gave {len(values)} numbers for {len(completions)}.")
        checked = []
        for record, completion, value in zip(records, completions, values, strict=True):
            number = value.item() if getattr(value, "shape", None) == () else value
            if not (isinstance(number, numbers.Real) and abs(float(number)) <= LARGEST):
                raise UserError(
                    f"The reward {function.option_name} gave {value!r:.40} for the completion {completion[:60]!r} of"
                    f" {_name(record)}. It must give a finite number."
                )
            low, high = function.bounds or (-LARGEST, LARGEST)
            if not low - ROUNDING <= float(number) <= high + ROUNDING:
                raise UserError(
                    f"The reward {function.option_name} gave {number} for the completion {completion[:60]!r} of"
                    f" {_name(record)}, which is outside its bounds = {function.bounds}. Correct one or the other."
                )
            is_whole = completion.finished or self.score_truncated
            checked.append(float(number) if is_whole else function.if_truncated(float(number)))
        return np.array(checked)


def as_given(record: Record) -> Record:
    """What a reward function sees."""
    return {"prompt": record["prompt"]} | record[WHOLE] | {x: record[x] for x in ("messages", "answers", "variables")}


def _are_bounds(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and all(isinstance(end, numbers.Real) for end in value) and value[0] < value[1]


def _blaming(function: Reward, record: Record, call: Callable[..., Any], *arguments: Any, subject: str = "") -> Any:
    try:
        return call(*arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        place = f"{subject} {_name(record)}".strip()
        raise UserError(f"The reward {function.option_name} fails on {place}: {cause}") from error


def _name(record: Record) -> str:
    return f"the record whose prompt is {record['prompt'][:200]!r}"
