"""Taking the rows of a token stream apart, and putting rows together again."""

from collections.abc import Sequence

import numpy as np

from jaxformer.data.examples import padded
from jaxformer.data.rows import Rows
from jaxformer.tokenization.tokenizer import Tokenizer


def rows_of(parts: Sequence[tuple[np.ndarray, np.ndarray]], size: int, isolated: bool) -> Rows:
    """From each row's tokens and their documents."""
    tokens, documents = (padded([part[side] for part in parts], size)[0] for side in range(2))
    return Rows.of(tokens, documents, isolated)


def longest_document(tokens: np.ndarray, documents: np.ndarray, tokenizer: Tokenizer) -> tuple[int, int]:
    """Where the row's longest piece of a document starts and ends, without its separators."""
    if not len(tokens):
        return 0, 0
    places = np.flatnonzero(documents == np.bincount(documents).argmax())
    start, stop = places[0], places[-1] + 1
    start += tokens[start] == tokenizer.bos
    return start, max(stop - (tokens[stop - 1] == tokenizer.eos), start)


def as_one_text(tokens: np.ndarray, documents: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The row with no separator at either end, and one between documents."""
    text = tokens[(np.diff(documents, prepend=0) == 0) | (tokens != tokenizer.bos)]
    return text[:-1] if len(text) and text[-1] == tokenizer.eos else text


def words_of(tokens: np.ndarray, tokenizer: Tokenizer) -> list[np.ndarray]:
    """The places of each word's tokens."""
    return np.split(np.arange(len(tokens)), np.flatnonzero(tokenizer.word_starts(tokens))[1:]) if len(tokens) else []


def present(token: int | None) -> list[int]:
    return [] if token is None else [token]
