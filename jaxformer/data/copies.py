"""Which held-out text the training text has too: whole, nearly, or in passages.

The held-out text is indexed and the training text streams past, so memory does not grow with the training text.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from jaxformer import storage
from jaxformer.data import cache
from jaxformer.data.alignment import SeedIndex
from jaxformer.data.config import EncodingSections
from jaxformer.data.messages import text_of
from jaxformer.data.records import Reading, texts_of
from jaxformer.data.split import Split
from jaxformer.data.text import TextShard
from jaxformer.data.values import Record
from jaxformer.data.word_hashes import Words, hash_words
from jaxformer.data.workers import BuildJob, build_all

WINDOW_BYTES = 2**19
JOB_BYTES = 2**26  # Of training text.
INDEX_CHARACTERS = 2**25  # Held-out text beyond this takes another pass over the training text.
LEAST_LEFT = 20  # Characters. Less is only the edge of a passage that was dropped.
Window = tuple[TextShard, int]  # A shard, and about where in it the window starts.
T = TypeVar("T")


class Excerpt(NamedTuple):
    """A text that is compared: a document, a part of a long one, or a record's input or output."""

    document: int  # Its hash.
    text: str
    offset: int = 0  # Bytes of the document before it.
    is_whole: bool = True  # If it is a near copy, so is the document.
    is_input: bool = True  # If it equals another input, it is a copy however short or common. An output is not.
    is_tail: bool = False  # The split trains on the document's start, so its hash is on both sides.
    pair_start: int = 0  # The character at which a pair's second text starts.


class Copies(NamedTuple):
    """Held-out documents by their hashes."""

    whole: Sequence[int]  # Copies and near copies.
    passages: Sequence[tuple[int, int, int]]  # In the others: (hash, first byte, stop).

    @property
    def documents(self) -> set[int]:
        return {*self.whole, *(passage[0] for passage in self.passages)}


@dataclass(frozen=True)
class Side:
    """One side of a split of some text."""

    shards: Sequence[TextShard]
    reading: Reading
    split: Split
    held_out: bool = False

    @property
    def key(self) -> list[object]:
        split = repr(self.split) if self.held_out else self.split.training_key
        return [[shard.digest for shard in self.shards], repr(self.reading), split, self.held_out]

    def windows(self) -> list[Window]:
        return [(shard, start) for shard in self.shards for start in range(0, shard.size, WINDOW_BYTES)]

    def excerpts(self, windows: Iterable[Window] | None = None) -> Iterator[Excerpt]:
        cut = dict(self.split.cuts)
        for shard, start in self.windows() if windows is None else windows:
            window = shard.between(self._edge(shard, start), self._edge(shard, start + WINDOW_BYTES))
            for piece in (piece for piece in self.split.pieces(window) if piece.held_out == self.held_out):
                if self.reading.keys:
                    yield from excerpts_of(json.loads(piece.text), piece.document, self.reading)
                else:
                    is_whole = piece.opens and piece.closes and not piece.offset
                    is_tail = piece.held_out and piece.document in cut
                    yield Excerpt(piece.document, piece.text, piece.offset, is_whole, is_whole, is_tail)

    def count(self, config: EncodingSections, documents: set[int]) -> int:
        """How often these documents occur. It is cached, so that a warm start reads no table."""
        if not documents:
            return 0
        hashes = np.array(sorted(documents), np.uint64)

        def add_up(_: Path) -> cache.Facts:
            chunks = (chunk for shard in self.shards for chunk in shard.table())
            return {"count": sum(int(np.isin(chunk[2], hashes).sum()) for chunk in chunks)}

        return cache.ensure(cache.entry_path(config.cache, "counts", self.key, hashes.tolist()), add_up)["count"]

    def _edge(self, shard: TextShard, offset: int) -> int:
        """Windows meet between documents, unless a text is longer than a window."""
        if not 0 < offset < shard.size:
            return min(offset, shard.size)
        (start,), (end,) = (window := shard.between(offset, offset + 1)).starts, window.ends
        return int(start) if self.reading.keys or end - start <= WINDOW_BYTES else shard.boundary(offset)


def excerpts_of(record: Record, document: int, reading: Reading) -> list[Excerpt]:
    """A record's input and its output, without a system prompt. An image or a clip is known by its hash alone."""
    if reading.medium:
        return [Excerpt(document, "")]
    inputs = texts_of(record, [role for role in reading.roles if role.name in reading.keys])
    outputs = texts_of(record, [role for role in reading.roles if role.name not in (*reading.keys, "messages")])
    if opening := record.get("opening"):
        inputs.append(opening)
        said = (text_of(each) for each in record["messages"] if each["role"] != "system")
        outputs += [text for text in said if text != opening]
    pair_start = len(inputs[0]) if inputs[1:] else 0
    return [
        Excerpt(document, "\n".join(inputs), pair_start=pair_start),
        Excerpt(document, "\n".join(outputs), is_input=False),
    ]


def without_copies(config: EncodingSections, training: Side, workers: int | None) -> Split:
    """The split, holding out nothing that its training side has too. What is trained on stays as it was.

    If that would leave next to nothing to score, it is the split as it was, and the run counts the copies.
    """
    held_out = replace(training, held_out=True)
    if not (copies := copies_in(config, held_out, training, workers)).documents:
        return training.split
    if training.reading.keys:
        copies = Copies(sorted(copies.documents), [])
    split = replace(training.split, dropped=copies.whole, dropped_passages=copies.passages)

    def measure(_: Path) -> cache.Facts:
        sizes = itertools.accumulate(map(_size, replace(held_out, split=split).excerpts()))
        return {"is_enough": any(size >= LEAST_LEFT for size in sizes)}

    left = cache.ensure(cache.entry_path(config.cache, "left", held_out.key), measure)
    return split if left["is_enough"] else training.split


def copies_in(config: EncodingSections, held_out: Side, training: Side, workers: int | None = None) -> Copies:
    def find(_: Path) -> cache.Facts:
        return copies_among(config, held_out.excerpts(), training, workers)._asdict()

    found = cache.ensure(cache.entry_path(config.cache, "copies", held_out.key, training.key), find)
    return Copies(found["whole"], [tuple(passage) for passage in found["passages"]])


def copies_among(
    config: EncodingSections, held_out: Iterable[Excerpt], training: Side, workers: int | None = None
) -> Copies:
    whole, passages = set[int](), list[tuple[int, int, int]]()
    for batch in _batches(held_out, _size, INDEX_CHARACTERS):
        found = _search(config, list(dict.fromkeys(batch)), training, workers)
        whole.update(found.whole)
        passages += found.passages
    return Copies(sorted(whole), sorted(passage for passage in passages if passage[0] not in whole))


def _search(config: EncodingSections, excerpts: list[Excerpt], training: Side, workers: int | None) -> Copies:
    parts = [hash_words([each.text for each in some]) for some in _batches(excerpts, _size, WINDOW_BYTES)]
    words = Words(*map(np.concatenate, zip(*parts, strict=True)))
    index, fingerprints = SeedIndex.of(words), _fingerprints(excerpts, words)

    def write_index(folder: Path) -> cache.Facts:
        np.savez(folder / "index.npz", *index, fingerprints)
        return {}

    content = hashlib.sha256(b"".join(each.tobytes() for each in (words.hashes, words.counts, fingerprints)))
    cache.ensure(stored := cache.entry_path(config.cache, "seeds", content.hexdigest()), write_index)
    key, groups = training.key, _batches(training.windows(), _window_size, JOB_BYTES)
    jobs = [
        BuildJob(
            cache.entry_path(config.cache, "chains", stored.name, key, number),
            partial(_scan, stored, training, windows),
            sum(map(_window_size, windows)),
        )
        for number, windows in enumerate(groups)
    ]
    build_all(jobs, workers, config, "Looking for held-out text")
    depths, is_copy = np.zeros(len(words.hashes), np.int64), np.zeros(len(excerpts), bool)
    for job in jobs:
        with np.load(storage.fetched(job.folder / "found.npz")) as found:
            depths[found["places"]] += found["depths"]
            is_copy |= found["is_copy"]

    in_pair = words.starts >= np.array([each.pair_start for each in excerpts])[index.text_of]
    is_near, runs = index.verdicts(depths, in_pair)
    is_copy |= is_near & np.array([each.is_whole for each in excerpts])
    return Copies([excerpts[at].document for at in np.flatnonzero(is_copy)], _spans(excerpts, words, index, runs))


def _scan(stored: Path, training: Side, windows: list[Window], folder: Path) -> cache.Facts:
    with np.load(storage.fetched(stored / "index.npz")) as arrays:
        *columns, fingerprints = arrays.values()
    index, known = SeedIndex(*columns), np.unique(fingerprints[fingerprints > 0])
    depths, seen = np.zeros(len(index.text_of), np.int64), np.zeros(len(known) + 1, bool)
    for excerpts in _batches(training.excerpts(windows), _size, WINDOW_BYTES):
        words = hash_words([each.text for each in excerpts])
        # A passage may have been cut into lines, but two records that follow each other are unrelated.
        np.add.at(depths, index.chained(words, across_texts=not training.reading.keys), 1)
        found = known.searchsorted(trained := _fingerprints(excerpts, words).ravel())
        seen[found[np.append(known, np.uint64(0))[found] == trained]] = True
    is_copy = np.isin(fingerprints, known[seen[:-1]]).any(0)
    np.savez(folder / "found.npz", places=np.flatnonzero(depths), depths=depths[depths > 0], is_copy=is_copy)
    return {}


def _fingerprints(excerpts: Sequence[Excerpt], words: Words) -> np.ndarray:
    """For each excerpt, the hash of its document and that of an input's words. Either marks a copy, unless it is 0."""
    documents = np.array([0 if each.is_tail else each.document for each in excerpts], np.uint64)
    return np.stack([documents, words.of_texts() * np.array([each.is_input for each in excerpts])])


def _spans(
    excerpts: list[Excerpt], words: Words, index: SeedIndex, runs: Iterator[np.ndarray]
) -> list[tuple[int, int, int]]:
    """In bytes of its document, each run of words with what follows it up to the next word."""
    spans, ends = [], words.counts.cumsum()
    for run in runs:
        excerpt = excerpts[number := index.text_of[run[0]]]
        stop = words.starts[run[-1] + 1] if run[-1] + 1 < ends[number] else len(excerpt.text)
        first, last = (excerpt.offset + len(excerpt.text[:at].encode()) for at in (words.starts[run[0]], stop))
        spans.append((excerpt.document, first, last))
    return spans


def _size(excerpt: Excerpt) -> int:
    return len(excerpt.text) + 1


def _window_size(window: Window) -> int:
    return min(window[0].size - window[1], WINDOW_BYTES)


def _batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items, each of which ends with the item that brings its size to the limit."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
