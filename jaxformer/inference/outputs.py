"""One output as it grows on the host: its text, its stop strings, its constraint and its stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxformer.inference.constraints import Constraint
from jaxformer.tokenization.tokenizer import Ids


@dataclass
class Output:
    show: Callable[[Ids], str]  # From tokens to text.
    ends: frozenset[int]  # Tokens that end it, and are no part of its text.
    stops: Sequence[str]
    budget: int  # Most new tokens.
    limit: str  # The stop reason once it has that many: "length" or "context".
    constraint: Constraint | None = None
    stream: Callable[[str], None] | None = None
    forces_end: bool = False  # So an end token at the limit says only that the limit was reached.
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    stop_reason: str | None = None
    score: float | None = None  # A sampler with its own loop gives none.
    forced: list[int] | None = None  # The forced prefix, which comes before `tokens`.
    log_probs: list[float] | None = None  # Of each token, if they were asked for.
    _streamed: int = 0

    def update(self, tokens: list[int], score: float | None) -> None:
        """Takes all the tokens so far."""
        if self.stop_reason:
            return
        ended = bool(tokens) and tokens[-1] in self.ends
        complete = bool(self.constraint and self.constraint.consume(tokens[len(self.tokens) : len(tokens) - ended]))
        self.tokens, self.text, self.score = tokens, self.show(tokens[: len(tokens) - ended]), score
        if places := [place for stop in self.stops if (place := self.text.find(stop)) >= 0]:
            self.text, self.stop_reason = self.text[: min(places)], "stop"
        elif complete or (ended and not (self.forces_end and len(tokens) >= self.budget)):
            self.stop_reason = "eos"
        elif len(tokens) >= self.budget:
            self.stop_reason = self.limit
        if self.stream and (settled := self._settled()) > self._streamed:
            self.stream(self.text[self._streamed : settled])
            self._streamed = settled

    def _settled(self) -> int:
        """How much of the text can no longer turn out to be half a character or the start of a stop string."""
        if self.stop_reason:
            return len(self.text)
        text = self.text.rstrip("\N{REPLACEMENT CHARACTER}")
        open_ends = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return len(text) - max(open_ends, default=0)

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "text": self.text,
            "stop_reason": self.stop_reason,
            "tokens": self.tokens,
            "score": self.score,
        }
        result |= {} if self.forced is None else {"forced": self.forced}
        result |= {} if self.log_probs is None else {"log_probs": self.log_probs}
        return result | (self.constraint.verdict(self.text, self.stop_reason == "eos") if self.constraint else {})
