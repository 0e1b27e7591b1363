"""From text to token ids."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.tokenization.config import TokenizerKind, TrainingText, load_tokenizer
    from jaxformer.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer", "TokenizerKind", "TrainingText", "load_tokenizer"]
__getattr__ = exports(__name__, {"config": "TokenizerKind TrainingText load_tokenizer", "tokenizer": "Tokenizer"})
