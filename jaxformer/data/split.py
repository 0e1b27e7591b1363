"""Holding documents out by their content, so that no document, and no copy of one, is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data import cache
from jaxformer.data.config import DataConfig, DataSections
from jaxformer.data.records import Reading
from jaxformer.data.strata import Stratum, strata_of, stratified_buckets
from jaxformer.data.text import TextShard, TextWindow
from jaxformer.data.unlabelled import has_classes

BUCKETS = 2**16


class Piece(NamedTuple):
    text: str
    held_out: bool
    opens: bool  # It is the start of a document.
    closes: bool
    document: int  # Its hash.
    offset: int  # Its bytes before the piece.


@dataclass(frozen=True)
class Split:
    """Which documents are held out. `Split()` holds out none."""

    seed: int = 0
    buckets: Sequence[int] = ()
    cuts: Sequence[tuple[int, int]] = ()  # (hash, bytes to train on) of each document that is cut at its tail.
    # What would be held out, but has a copy on the training side. It is on neither side.
    dropped: Sequence[int] = ()  # Hashes.
    dropped_passages: Sequence[tuple[int, int, int]] = ()  # Sorted (hash, first byte, stop).

    @property
    def training_key(self) -> tuple[object, ...]:
        """All that decides what is trained on."""
        return self.seed, self.buckets, self.cuts

    def has(self, hash_: int, held_out: bool) -> bool:
        """Whether the record is on that side."""
        return self.holds(hash_) == held_out and hash_ not in self._dropped

    def holds(self, hash_: int) -> bool:
        """Whether the whole document is kept out of training."""
        return (hash_ * self._multiplier) % 2**64 >> 48 in self._held

    @cached_property
    def _multiplier(self) -> int:
        return int(_multiplier(self.seed)[0])

    @cached_property
    def _held(self) -> frozenset[int]:
        return frozenset(self.buckets)

    @cached_property
    def _dropped(self) -> frozenset[int]:
        return frozenset(self.dropped)

    @cached_property
    def _passages(self) -> dict[int, list[tuple[int, int]]]:
        passages: dict[int, list[tuple[int, int]]] = {}
        for hash_, first, stop in self.dropped_passages:
            passages.setdefault(hash_, []).append((first, stop))
        return passages

    @cached_property
    def _is_held(self) -> np.ndarray:
        return np.isin(np.arange(BUCKETS), self.buckets)

    def side(
        self, hashes: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, held_out: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """For stretches of documents, in bytes: whether each is on that side, and whether only `pieces` can tell."""
        held, touched = self._is_held[bucket_of(hashes, self.seed)], np.zeros(len(hashes), bool)
        for hash_, cut in self.cuts:
            is_cut = hashes == np.uint64(hash_)
            held[is_cut] = offsets[is_cut] >= cut
            touched |= is_cut & (offsets <= cut) & (cut <= offsets + sizes)
        if not held_out:
            return ~held, touched
        dropped, shortened = (np.isin(hashes, np.array(list(x), np.uint64)) for x in (self.dropped, self._passages))
        return held & ~dropped, touched | (held & shortened)

    def pieces(self, window: TextWindow) -> Iterator[Piece]:
        held = self._is_held[bucket_of(window.hashes, self.seed)].tolist()
        cuts = dict(self.cuts)
        stop = window.start + len(window.text)
        columns = window.starts.tolist(), window.ends.tolist(), window.hashes.tolist(), held
        for start, end, hash_, held_out in zip(*columns, strict=True):
            spans = [] if hash_ in self._dropped else [(start, end, held_out)]
            if hash_ in cuts:
                spans = [(start, start + cuts[hash_], False), (start + cuts[hash_], end, True)]
            for first, last, side in spans:
                if (at := max(first, window.start)) < min(last, stop):
                    text = self._without_passages(
                        window.text[at - window.start : last - window.start], hash_, at - start
                    )
                    yield Piece(text.decode(), side, first >= window.start, last <= stop, hash_, at - start)

    def _without_passages(self, text: bytes, hash_: int, offset: int) -> bytes:
        for first, stop in reversed(self._passages.get(hash_, ())):
            text = text[: max(first - offset, 0)] + text[max(stop - offset, 0) :]
        return text


def bucket_of(hashes: np.ndarray, seed: int) -> np.ndarray:
    return (hashes * _multiplier(seed) >> np.uint64(48)).astype(np.int64)


def _multiplier(seed: int) -> np.ndarray:
    # Multiply-shift hashing: each seed draws another odd multiplier.
    return np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)


def choose_split(config: DataSections, sources: Sequence[Sequence[TextShard]], reading: Reading) -> Split:
    """Holds out about data.holdout of the text, and leaves every source something to train on."""
    data, content = config.data, [[shard.digest for shard in shards] for shards in sources]
    settings = data.holdout, data.holdout_max_bytes, data.split_seed, reading.ids, reading.keys
    folder = cache.entry_path(config.cache, "splits", content, settings, data.stratify and has_classes(reading))
    chosen = cache.ensure(folder, lambda _: asdict(_choose(data, sources, reading)))
    # Its repr is part of cache keys, so it has one form, whether it was just made or read from JSON.
    return Split(chosen["seed"], chosen["buckets"], [tuple(cut) for cut in chosen["cuts"]])


def _choose(data: DataConfig, sources: Sequence[Sequence[TextShard]], reading: Reading) -> Split:
    total = sum(shard.size for shards in sources for shard in shards)
    share = min(data.holdout, data.holdout_max_bytes / total)
    cuts = {}
    for name, shards in zip(data.train, sources, strict=True):
        if only := _only_document(shards):
            if reading.keys:
                what = reading.medium.name if reading.medium else "record"
                raise UserError(f"{name} has one distinct {what}, too few to hold any out. Add data, or set data.eval.")
            cuts[only[0]] = _tail_cut(shards[0], only[1], share, name, not reading.ids)

    if (
        data.stratify
        and has_classes(reading)
        and (held := stratified_buckets(_strata(sources, data.split_seed), share))
    ):
        return Split(data.split_seed, held, [])

    sizes = np.zeros((len(sources), BUCKETS), np.int64)
    for row, shards in zip(sizes, sources, strict=True):
        for starts, ends, hashes in (chunk for shard in shards for chunk in shard.table()):
            whole = ~np.isin(hashes, np.array(list(cuts), np.uint64))
            np.add.at(row, bucket_of(hashes[whole], data.split_seed), (ends - starts)[whole])

    bucket_sizes, left = sizes.sum(0), sizes.sum(1)
    bytes_needed, buckets = share * bucket_sizes.sum(), []
    filled = np.flatnonzero(bucket_sizes)
    for bucket in filled:
        if bucket_sizes[bucket] < 2 * bytes_needed and np.all((sizes[:, bucket] < left) | (left == 0)):
            buckets.append(int(bucket))
            bytes_needed -= bucket_sizes[bucket]
            left -= sizes[:, bucket]
    rest = np.setdiff1d(filled, buckets)
    if len(rest) and bytes_needed > share * bucket_sizes.sum() / 2:
        # A few large documents. Too much held-out text is better than next to none, as long as most is left.
        smallest = rest[bucket_sizes[rest].argmin()]
        spare = 2 * bucket_sizes[smallest] <= left.sum() and np.all((sizes[:, smallest] < left) | (left == 0))
        if spare or not (buckets or cuts):
            buckets.append(int(smallest))
    return Split(data.split_seed, buckets, sorted(cuts.items()))


def _strata(sources: Sequence[Sequence[TextShard]], seed: int) -> dict[int, Counter[Stratum]]:
    """For each bucket, its records of each class and of each source."""
    contents = defaultdict[int, Counter[Stratum]](Counter)
    for number, shards in enumerate(sources):
        for shard in shards:
            buckets = (bucket for _, _, hashes in shard.table() for bucket in bucket_of(hashes, seed).tolist())
            for bucket, (document, _) in zip(buckets, shard.whole_documents(), strict=True):
                contents[bucket].update([number, *strata_of(document)])
    return contents


def _only_document(shards: Sequence[TextShard]) -> tuple[int, int] | None:
    """The hash and size of a source's document, if it has just one, in however many copies."""
    _, ends, first = next(shards[0].table())
    alike = all(np.all(hashes == first[0]) for shard in shards for _, _, hashes in shard.table())
    return (int(first[0]), int(ends[0])) if alike else None


def _tail_cut(shard: TextShard, size: int, share: float, name: str, is_text: bool) -> int:
    exact = max(int(size * (1 - share)), 1)
    cut = shard.character_boundary(exact) if is_text else shard.boundary(exact)
    if cut >= size:
        raise UserError(f"{name} has {size} bytes, too few to hold any out. Add data, or set data.eval.")
    return cut
