"""From text to token ids."""

from jaxformer.tokenization import files, learnt, simple, subword  # noqa: F401 (they register themselves)
from jaxformer.tokenization.tokenizer import Tokenizer, TokenizerKind, TrainingText, load_tokenizer

__all__ = ["Tokenizer", "TokenizerKind", "TrainingText", "load_tokenizer"]
