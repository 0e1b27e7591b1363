"""From text to token ids."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.tokenization.tokenizer import Tokenizer, TokenizerKind, TrainingText, load_tokenizer

__all__ = ["Tokenizer", "TokenizerKind", "TrainingText", "load_tokenizer"]
__getattr__ = exports(__name__, {"tokenizer": "Tokenizer TokenizerKind TrainingText load_tokenizer"})
