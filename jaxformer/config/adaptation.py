"""The fields under `adapt` and `retain`: which weights learn, and what the model should not forget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxformer.config.fields import choice, setting
from jaxformer.errors import UserError

if TYPE_CHECKING:
    from jaxformer.adaptation import Method


@dataclass(frozen=True)
class AdaptConfig:
    method: "Method" = choice("method", "full", "Which weights are trained, and which are added for that.")
    train: tuple[str, ...] = setting((), "Path patterns of weights to train beside the method's, such as *_norm.")
    freeze: tuple[str, ...] = setting(
        (), "Path patterns of weights to freeze, whatever the method and adapt.train say."
    )
    freeze_layers: int = setting(0, "Freeze so many of the first blocks, and the embeddings under them.", minimum=0)


@dataclass(frozen=True)
class RetainConfig:
    data: tuple[str, ...] = setting((), "Sources that are scored before and after training, to measure forgetting.")
    task: str | None = setting(None, "What they are scored on. None: what the base's head is for, such as perplexity.")
    limit: int | None = setting(None, "Score only the first so many records.", minimum=1)
    max_tokens: int | None = setting(None, "Tokens of a row. None: what the base was made for.", minimum=2)
    replay: float = setting(0.0, "Share of the training rows that are replayed from old data.", minimum=0, below=1)
    replay_from: tuple[str, ...] = setting((), "That data. Empty: retain.data, which then is no longer held out.")

    @property
    def replayed(self) -> tuple[str, ...]:
        return (self.replay_from or self.data) if self.replay else ()

    def check(self) -> None:
        if self.replay and not self.replayed:
            raise UserError("retain.replay needs something to replay. Set retain.replay_from or retain.data.")
        if not self.data and (self.task or self.limit or self.max_tokens):
            raise UserError("retain.task, retain.limit and retain.max_tokens are for scoring retain.data. Set that.")
