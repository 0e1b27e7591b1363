"""Rewards for a completion's form: a pattern, a JSON Schema, and its length."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.data.records import Record
from jaxformer.inference.constraints import read_schema, schema_check
from jaxformer.rewards.reward import Bounds, Completion, Reward


@register("reward", "regex")
@dataclass(frozen=True)
class Regex(Reward):
    """1 if the whole completion matches, apart from the white space around it, and else 0."""

    bounds = (0, 1)
    pattern: str | None = setting(None, "A regular expression. Its dot matches line breaks too.")

    def check(self) -> None:
        if not self.pattern:
            raise UserError("The reward regex needs reward.regex.pattern.")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise UserError(f"reward.regex.pattern is no regular expression: {error}.") from None

    def __call__(self, record: Record, completion: Completion) -> float:
        return float(bool(re.fullmatch(self.pattern or "", completion.strip(), re.DOTALL)))


@register("reward", "json")
@dataclass(frozen=True)
class Json(Reward):
    """1 if the completion is JSON that follows a schema, and else 0."""

    bounds = (0, 1)
    schema: str = setting("{}", "A JSON Schema: a file, or the JSON itself. The default accepts any JSON.")

    def inputs(self) -> Any:
        return read_schema(self.schema)

    def many(self, records: Sequence[Record], completions: Sequence[Completion]) -> list[float]:
        check = schema_check(self.inputs())

        def follows(text: str) -> bool:
            try:
                check(text)
            except (ValueError, RecursionError):
                return False
            return True

        return [float(follows(completion)) for completion in completions]


@register("reward", "length")
@dataclass(frozen=True)
class Length(Reward):
    """A length penalty: minus per_token for each token beyond free_tokens."""

    free_tokens: int = setting(0, "Number of tokens that are not penalised. The end token counts as one.", minimum=0)
    per_token: float = setting(0.01, "Penalty for each further token.", above=0)

    def bounds_within(self, max_tokens: int) -> Bounds:
        return self.per_token * min(self.free_tokens - max_tokens, 0), 0

    def __call__(self, record: Record, completion: Completion) -> float:
        return self.per_token * min(self.free_tokens - len(completion.tokens), 0)
