"""Token shards: all of a text's tokens, whichever documents are held out, with a table of the pieces they came from.

A piece is the part of a document that lies in one window of the text. Each is encoded on its own.
"""

from pathlib import Path

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data.cache import Facts
from jaxformer.data.text import TextShard
from jaxformer.tokenization.config import TokenizerKind, load_tokenizer
from jaxformer.tokenization.tokenizer import Tokenizer

SHARD_BYTES = 2**24  # Of text. A shard is the unit of parallel work, and the most that an interruption loses.
WINDOW_BYTES = 2**18
TOKENS, PIECES = "ids.tokens", "pieces.bin"
# "hash" is the document's, and "offset" counts the document's bytes before the piece.
PIECE = np.dtype([("hash", "<u8"), ("offset", "<i8"), ("tokens", "<u4"), ("bytes", "<u4"), ("lost_bytes", "<u4")])


def windows_of(text: TextShard) -> list[range]:
    """For each token shard, the offsets at which its windows start."""
    starts = range(0, text.size, SHARD_BYTES)
    return [range(start, min(start + SHARD_BYTES, text.size), WINDOW_BYTES) for start in starts]


def write_tokens(text: TextShard, windows: range, kind: TokenizerKind, model: bytes, name: str, folder: Path) -> Facts:
    tokenizer = load_tokenizer(kind, model)
    with (folder / TOKENS).open("wb") as token_file, (folder / PIECES).open("wb") as piece_file:
        for offset in windows:
            window = text.window(offset, offset + windows.step)
            arrays, pieces = [], []
            columns = (window.starts - window.start).tolist(), (window.ends - window.start).tolist()
            for start, end, hash_ in zip(*columns, window.hashes.tolist(), strict=True):
                piece = (encoded := window.text[max(start, 0) : end]).decode()
                arrays.append(ids := encode_piece(tokenizer, piece, start >= 0, end <= len(window.text), name))
                pieces.append((hash_, max(-start, 0), len(ids), len(encoded), tokenizer.lost_bytes(piece)))
            if arrays:
                token_file.write(as_stored(np.concatenate(arrays), tokenizer, name))
                piece_file.write(np.array(pieces, PIECE).tobytes())
    return {}


def encode_piece(tokenizer: Tokenizer, text: str, opens: bool, closes: bool, name: str) -> np.ndarray:
    """With the separators that go around a document, if the piece opens or closes one."""
    try:
        ids = tokenizer.encode(text)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    before = [tokenizer.bos] if opens and tokenizer.bos is not None else []
    after = [tokenizer.eos] if closes and tokenizer.eos is not None else []
    return np.concatenate([before, ids, after], dtype=np.int64, casting="unsafe")


def dtype_of(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def as_stored(ids: np.ndarray, tokenizer: Tokenizer, name: str) -> bytes:
    return checked_ids(ids, tokenizer.vocab_size, name).astype(dtype_of(tokenizer)).tobytes()


def checked_ids(ids: np.ndarray, vocab_size: int, name: str) -> np.ndarray:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{name} has the token id {outside[0]}, outside the vocabulary of {vocab_size} (ids 0 to {vocab_size - 1})."
            " Correct the data, or raise tokenizer.vocab_size."
        )
    return ids
