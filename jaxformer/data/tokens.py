"""Token shards on disk, and the memory-mapped stream that a source's shards form."""

import bisect
import contextlib
import itertools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxformer import storage
from jaxformer.data.cache import Facts
from jaxformer.data.split import Split
from jaxformer.data.text import TextShard
from jaxformer.errors import UserError
from jaxformer.tokenization import Tokenizer

SHARD_BYTES = 2**24  # Of text. A shard is the unit of parallel work, and the most that an interruption loses.
WINDOW_BYTES = 2**18
# Shuffled rows soon touch every shard, so of a larger source in a bucket a host fetches rows and keeps no copy.
COPIED_TOKENS = 2**31
SIDES = ("kept", "held_out")


def write_tokens(text: TextShard, start: int, split: Split, tokenizer: Tokenizer, name: str, folder: Path) -> Facts:
    """Tokenises a shard's worth of text from `start`, into the tokens and the document starts of each side."""
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    facts: Facts = {side: {"dtype": dtype, "tokens": 0, "documents": 0, "bytes": 0, "lost_bytes": 0} for side in SIDES}
    bos, eos = (np.array([] if token is None else [token], np.int64) for token in (tokenizer.bos, tokenizer.eos))
    for offset in range(start, min(start + SHARD_BYTES, text.size), WINDOW_BYTES):
        pieces = list(split.pieces(text.window(offset, offset + WINDOW_BYTES)))
        for held_out, side in enumerate(SIDES):
            counts, arrays, starts = facts[side], [bos[:0]], []
            for piece in (piece for piece in pieces if piece.held_out == held_out):
                starts += [counts["tokens"]] * piece.opens
                framed = [bos] * piece.opens + [_encode(tokenizer, piece.text, name)] + [eos] * piece.closes
                arrays += framed
                counts["tokens"] += sum(map(len, framed))
                counts["bytes"] += len(piece.text.encode())
                counts["lost_bytes"] += tokenizer.lost_bytes(piece.text)
            counts["documents"] += len(starts)
            with (folder / f"{side}.tokens").open("ab") as file:
                file.write(checked_ids(np.concatenate(arrays), tokenizer.vocab_size, name).astype(dtype).tobytes())
            with (folder / f"{side}.starts").open("ab") as file:
                file.write(np.array(starts, "<i8").tobytes())
    return facts


def _encode(tokenizer: Tokenizer, text: str, name: str) -> np.ndarray:
    try:
        return np.asarray(tokenizer.encode(text))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def checked_ids(ids: np.ndarray, vocab_size: int, name: str) -> np.ndarray:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{name} has the token id {outside[0]}, outside the vocabulary of {vocab_size} (ids 0 to {vocab_size - 1})."
            " Correct the data, or raise tokenizer.vocab_size."
        )
    return ids


@dataclass(frozen=True)
class TokenShard:
    stem: Path
    dtype: str
    tokens: int
    documents: int
    bytes: int
    lost_bytes: int

    @cached_property
    def token_file(self) -> Path:
        return self.stem.parent / f"{self.stem.name}.tokens"

    @cached_property
    def start_file(self) -> Path:
        return self.stem.parent / f"{self.stem.name}.starts"


class Stream:
    """Shards end to end. A document may run on from one into the next."""

    def __init__(self, shards: Sequence[TokenShard]) -> None:
        self.shards = [shard for shard in shards if shard.tokens]
        self.offsets = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self.offsets[-1]
        self.documents = sum(shard.documents for shard in self.shards)
        self.bytes = sum(shard.bytes for shard in self.shards)
        self.lost_bytes = sum(shard.lost_bytes for shard in self.shards)
        self.remote = any(storage.in_bucket(shard.stem) for shard in self.shards[:1])

    def read(self, start: int, stop: int, maps: "Maps") -> tuple[np.ndarray, np.ndarray]:
        """The tokens of a span, and the places in it where a document starts."""
        tokens, starts = [], []
        for index in range(bisect.bisect_right(self.offsets, start) - 1, bisect.bisect_left(self.offsets, stop)):
            shard, first, last = self.shards[index], start - self.offsets[index], stop - self.offsets[index]
            tokens.append(self._tokens(shard, max(first, 0), min(last, shard.tokens), maps))
            table = maps.array(shard.start_file, "<i8")
            starts.append(table[table.searchsorted(first) : table.searchsorted(last)] - first)
        return np.concatenate(tokens), np.concatenate(starts)

    def _tokens(self, shard: TokenShard, first: int, last: int, maps: "Maps") -> np.ndarray:
        if self.remote and self.tokens > COPIED_TOKENS:
            size = np.dtype(shard.dtype).itemsize
            return np.frombuffer(storage.read_range(shard.token_file, first * size, last * size), shard.dtype)
        return maps.array(shard.token_file, shard.dtype)[first:last]

    def document_ends(self) -> Iterator[int]:
        for offset, shard in zip(self.offsets, self.shards, strict=False):
            yield from filter(None, (np.fromfile(storage.fetched(shard.start_file), "<i8") + offset).tolist())
        yield self.tokens


class Maps:
    """The files mapped for one batch. They are unmapped with it, so the pages that it touched do not stay resident."""

    MOST = 128  # Each holds a file descriptor.

    def __init__(self) -> None:
        self._arrays: dict[Path, np.ndarray] = {}

    def array(self, path: Path, dtype: str) -> np.ndarray:
        if (array := self._arrays.get(path)) is None:
            if len(self._arrays) >= self.MOST:
                self._arrays.clear()
            array = np.zeros(0, dtype)
            with storage.fetched(path).open("rb") as file, contextlib.suppress(ValueError):  # It may be empty.
                array = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
            self._arrays[path] = array
        return array
