"""The fields under `tokenizer`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxformer.core.settings import choice, setting

if TYPE_CHECKING:
    from jaxformer.tokenization.tokenizer import TokenizerKind


@dataclass(frozen=True)
class TokenizerConfig:
    kind: "TokenizerKind" = choice("tokenizer", "byte", "How text becomes token ids.")
    vocab_size: int | None = setting(
        None, "Pieces to learn, most symbols to keep (char, word), or how many ids exist (ids).", minimum=2
    )
    sample_bytes: int = setting(8_000_000, "Most training text that words and pieces are learnt from.", minimum=1000)
    specials: tuple[str, ...] = setting((), "Tokens to add if they are missing. An objective adds those that it needs.")
    chat_template: str | None = setting(
        None, "Jinja over `messages`, as in transformers. None: the tokenizer's own, or in training a plain one."
    )
