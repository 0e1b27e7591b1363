"""The base class of the options that `reward.functions` lists."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jaxformer.core.registry import Option
from jaxformer.data.records import Record

Bounds = tuple[float, float]


class Completion(str):
    """A completion's text, without its end token or stop text."""

    tokens: list[int]  # As they were sampled, with any end token.
    finished: bool  # False: it was truncated at decode.max_new_tokens.

    @classmethod
    def of(cls, output: dict[str, Any]) -> "Completion":
        """From an output of generation."""
        completion = cls(output["text"])
        completion.tokens, completion.finished = output["tokens"], output["stop_reason"] in ("eos", "stop")
        return completion


class Reward(Option):
    """Implement `__call__`, or `many` to score a whole batch at once.

    A record has its file's own fields, and "prompt", "messages" and "answers", which is a list of texts.
    """

    # The least and the most that it can give, which intervals rest on. None: 0 and 1 if its values lie between those.
    bounds: ClassVar[Bounds | None] = None

    def bounds_within(self, max_tokens: int) -> Bounds | None:
        """Its bounds for completions of up to this many tokens."""
        return self.bounds

    def __call__(self, record: Record, completion: Completion) -> float:
        """The same arguments must give the same number, or a run would not resume or reproduce."""
        raise NotImplementedError("it needs a method __call__(self, record, completion)")

    def many(self, records: Sequence[Record], completions: Sequence[Completion]) -> Sequence[float] | None:
        """A number for each pair. None: `__call__` gives each."""
        return None

    def check_record(self, record: Record) -> None:
        """Raises UserError if this record cannot be scored. Every record is shown to it before the first step."""

    def if_truncated(self, value: float) -> float:
        """What a truncated completion gets in place of this value: no gain, and any penalty."""
        return min(value, 0.0)

    def models(self) -> tuple[str, ...]:
        """The names of the models that it runs. A stored result is stale once one of them changes."""
        return ()

    def inputs(self) -> Any:
        """Whatever else decides its numbers beside its settings and code, as JSON can hold it."""
        return None
