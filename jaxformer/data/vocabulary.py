"""Learning a tokenizer from the training side of a split."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformer import storage
from jaxformer.core import user_code
from jaxformer.core.record import to_flat
from jaxformer.data import cache, user_entries
from jaxformer.data.config import EncodingSections
from jaxformer.data.examples import records_of
from jaxformer.data.records import Reading, Record, texts_of
from jaxformer.data.split import Split
from jaxformer.data.text import TextShard
from jaxformer.data.tokens import WINDOW_BYTES

SAMPLE_WINDOW_BYTES = 2**13


class Needed(NamedTuple):
    """What the model must read or write for a record, beside the record's own texts."""

    texts: Callable[[Record], list[str]]
    key: Any  # All else that they depend on.


def learn_tokenizer(
    config: EncodingSections, shards: list[TextShard], split: Split, reading: Reading, needed: Needed | None = None
) -> bytes:
    """The tokenizer's model, learnt from a sample of the text that is not held out.

    It learns from the `needed` texts too, unless it can spell them anyway. Then stored runs keep their ids.
    """
    total = sum(shard.size for shard in shards)

    def text(limit: int | None, more: Needed | None = None) -> Iterator[str]:
        rng, share = np.random.default_rng(config.data.split_seed), min((limit or total) / total, 1)
        if reading.keys:
            chosen = (record for record in records_of(shards, split, False) if rng.random() < share)
            for record in chosen:
                yield from texts_of(record, reading.roles)
                yield from more.texts(record) if more else ()
            return
        size = WINDOW_BYTES if share == 1 else SAMPLE_WINDOW_BYTES
        firsts = np.cumsum([0] + [-(-shard.size // size) for shard in shards])
        count = firsts[-1] if limit is None or share == 1 else -(-limit // size)
        for window in np.sort(rng.choice(firsts[-1], count, replace=False)):
            index = np.searchsorted(firsts, window, "right") - 1
            start = int(window - firsts[index]) * size
            yield from (p.text for p in split.pieces(shards[index].window(start, start + size)) if not p.held_out)

    def build(folder: Path) -> cache.Facts:
        kind = config.tokenizer.kind
        model = kind.train(config.tokenizer, text)
        if needed and (tokenizer := kind.load(model)).unknown is not None:
            texts = (each for record in records_of(shards, split, False) for each in needed.texts(record))
            if any(tokenizer.unknown in tokenizer.encode(each) for each in texts):
                model = kind.train(config.tokenizer, partial(text, more=needed))
        (folder / "tokenizer.model").write_bytes(model)
        return {}

    learnt_from = [shard.digest for shard in shards], split.training_key, config.data.split_seed
    how = (
        reading.keys and (reading.keys, reading.roles),
        to_flat(config.tokenizer),
        user_code.code_of(type(config.tokenizer.kind)),
        *([needed.key] if needed else []),
    )
    inputs = user_code.inputs_of(type(config.tokenizer.kind))
    folder, recorded = user_entries.tracked(
        inputs, cache.entry_path(config.cache, "tokenizers", learnt_from, how), build
    )
    cache.ensure(folder, recorded)
    return storage.read_bytes(folder / "tokenizer.model")
