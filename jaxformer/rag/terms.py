"""The words that search and the validator go by."""

import hashlib
from functools import cache, lru_cache
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError, from_extra, suggestion
from jaxformer.tokenization.words import words_of

# Lucene's, with which the published BM25 scores were made.
_STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these they this"
    " to was will with".split()
)


@cache
def _stemmer(language: str) -> Any:
    library = from_extra("Stemmer", "rag")
    if language not in (known := library.algorithms()):
        raise UserError(f"rag.language={language} is none of: none, {', '.join(known)}.{suggestion(language, known)}")
    return library.Stemmer(language)


def terms_of(text: str, language: str) -> list[str]:
    words = [word for word in words_of(text) if language != "english" or word not in _STOP_WORDS]
    return words if language == "none" else _stemmer(language).stemWords(words)


def term_ids(text: str, language: str) -> np.ndarray:
    """Terms are identified by hash, so a passage's ids do not depend on what else the index holds."""
    return np.frombuffer(b"".join(map(_hashed, terms_of(text, language))), "<i8")


@lru_cache(2**18)
def _hashed(term: str) -> bytes:
    return hashlib.blake2b(term.encode(), digest_size=8).digest()
