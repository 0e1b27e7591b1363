"""Packing: a row is a span of a token stream, found by its number alone."""

import bisect
import itertools
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformer.data import cache
from jaxformer.data.config import DataSections
from jaxformer.data.maps import MemoryMaps
from jaxformer.data.stream import TokenStream

TRAINING, EVALUATION = range(2)  # Independent streams of the rows' randomness.


class Rows(NamedTuple):
    """Arrays of [batch, the objective's row_tokens + its lookahead]. Padding comes last."""

    tokens: np.ndarray
    documents: np.ndarray  # Counts a row's documents from 1. Padding is 0.
    positions: np.ndarray  # Restarts with each document.
    isolated: bool  # A row may hold several documents, which must not see each other.
    seeds: np.ndarray | None = None  # For each row: a function of the seed and its place in the order of rows.

    @classmethod
    def of(cls, tokens: np.ndarray, documents: np.ndarray, isolated: bool) -> "Rows":
        columns, opens = np.arange(tokens.shape[1], dtype=np.int32), np.diff(documents, prepend=0) != 0
        positions = columns - np.maximum.accumulate(columns * opens, axis=1)
        return cls(tokens, documents, positions * (documents != 0), isolated)

    def each(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.random.Generator]]:
        """Each row's real tokens, their documents, and its own randomness."""
        for place, length in enumerate((self.documents != 0).sum(1)):
            rng = np.random.default_rng(0 if self.seeds is None else self.seeds[place])
            yield self.tokens[place, :length], self.documents[place, :length], rng


class Packed:
    """A stream cut into rows. Those that cut a document overlap by the lookahead, so each token is a target once."""

    def __init__(
        self, config: DataSections, stream: TokenStream, row_tokens: int, lookahead: int, in_bytes: bool
    ) -> None:
        """`in_bytes` says that the loss on these rows converts to bits per byte of the text."""
        self.stream, self.seed, self.stride, packing = stream, config.data.split_seed, row_tokens, config.data.packing
        self.size = self.stride + lookahead
        self.isolated = config.data.mask_documents and packing != "none" and stream.documents > 1
        self.text_bytes = stream.bytes if in_bytes else None
        self.index: Path | None = None
        self.count = max(-(-(stream.tokens - lookahead) // self.stride), 0)
        if packing != "concat":
            entry = cache.entry_path(config.cache, "rows", stream.folder.name, self.size, self.stride, packing)
            self.count = cache.ensure(entry, partial(self._write_index, packing == "whole"))["rows"]
            self.index = entry / "spans.bin"

    @property
    def counts(self) -> dict[str, int]:
        return {key: getattr(self.stream, key) for key in ("documents", "bytes", "tokens")} | {"rows": self.count}

    def lengths(self) -> Counter[int]:
        return Counter(
            end - start for start, end in itertools.pairwise(itertools.chain([0], self.stream.document_ends()))
        )

    def batch(self, picks: Sequence[tuple[Any, int]], batch_size: int, isolated: bool) -> Rows:
        return gather(picks, batch_size, self.size, isolated)

    def held_out_row(self, number: int) -> int:
        return number

    def spans(self, rows: np.ndarray) -> np.ndarray:
        """Each row's start and stop in the stream."""
        if self.index is None:
            return np.stack([rows * self.stride, np.minimum(rows * self.stride + self.size, self.stream.tokens)], 1)
        return MemoryMaps().array(self.index, "<i8").reshape(-1, 2)[rows]

    def _write_index(self, share_rows: bool, folder: Path) -> cache.Facts:
        count = 0
        with (folder / "spans.bin").open("wb") as file:
            for span in whole_document_spans(self.stream.document_ends(), self.size, self.stride, share_rows):
                file.write(struct.pack("<qq", *span))
                count += 1
        return {"rows": count}


def whole_document_spans(ends: Iterable[int], size: int, stride: int, share_rows: bool) -> Iterator[tuple[int, int]]:
    """Rows that cut only the documents that are longer than a row."""
    start = filled = 0
    for end in ends:
        if filled > start and (end - start > size or not share_rows):
            yield start, filled
            start = filled
        while end - start > size:
            yield start, start + size
            start += stride
        filled = end
    if filled > start:
        yield start, filled


def share_rows(sizes: Sequence[int], room: Callable[[int], int]) -> Iterator[list[int]]:
    """Items by index. The longest that is left opens a row of room(its size), and the longest that fit fill it."""
    left = sorted(range(len(sizes)), key=sizes.__getitem__)
    while left:
        row = [left.pop()]
        free = room(sizes[row[0]]) - sizes[row[0]]
        while free > 0 and (fitting := bisect.bisect_right(left, free, key=sizes.__getitem__)):
            row.append(left.pop(fitting - 1))
            free -= sizes[row[-1]]
        yield row


def gather(picks: Sequence[tuple[Packed, int]], batch_size: int, size: int, isolated: bool) -> Rows:
    """The picked rows, then rows of padding up to `batch_size`."""
    tokens = np.zeros((batch_size, size), np.int32)
    opens, lengths = np.zeros((batch_size, size), bool), np.zeros((batch_size, 1), np.int32)
    by_source: dict[Packed, list[tuple[int, int]]] = {}
    for place, (packed, row) in enumerate(picks):
        by_source.setdefault(packed, []).append((place, row))
    for packed, picked in by_source.items():
        places, rows = np.array(picked).T
        spans = packed.spans(rows)
        tokens[places], opens[places] = packed.stream.read(spans, size)
        lengths[places] = np.diff(spans)
    real = np.arange(size, dtype=np.int32) < lengths
    opens[:, 0] = True
    return Rows.of(tokens, opens.cumsum(axis=1, dtype=np.int32) * real, isolated)
