"""A config's tokenizer: the pretrained model's, a file's, or one learnt from the training part."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.record import to_flat
from jaxformer.data import cache, fingerprint
from jaxformer.data.examples import records_of
from jaxformer.data.records import texts_of
from jaxformer.data.split import Split
from jaxformer.data.text import TextShard
from jaxformer.data.tokens import WINDOW_BYTES
from jaxformer.tokenization.chat import end_token, plain_template
from jaxformer.tokenization.config import load_tokenizer
from jaxformer.tokenization.tokenizer import Tokenizer
from jaxformer.training.config import Config

SAMPLE_WINDOW_BYTES = 2**13


def specials_of(config: Config) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*config.tokenizer.specials, *config.objective.name.specials(config))))


def tokenizer_of(config: Config, model: bytes) -> Tokenizer:
    """With the special tokens that the config and its objective add. The embedding table grows for those alone."""
    kind, rows = config.tokenizer.kind, config.model.vocab_size
    if rows and rows < (ids := load_tokenizer(kind, model).vocab_size):
        raise UserError(
            f"The tokenizer has {ids} ids, so some are outside the vocabulary of model.vocab_size={rows}."
            " Raise it, or set it to None."
        )
    tokenizer = load_tokenizer(kind, model, specials_of(config), config.tokenizer.chat_template)
    if config.objective.name.chats and tokenizer.chat_template:
        end_token(tokenizer)  # It checks the template.
    elif config.objective.name.chats:
        return load_tokenizer(
            kind, model, specials_of(config), plain_template(tokenizer, config.model.family.has_source)
        )
    return tokenizer


def learn_tokenizer(config: Config, shards: list[TextShard], split: Split) -> bytes:
    objective, total = config.objective.name, sum(shard.size for shard in shards)

    def text(limit: int | None) -> Iterator[str]:
        rng, share = np.random.default_rng(config.data.split_seed), min((limit or total) / total, 1)
        if objective.keys:
            chosen = (record for record in records_of(shards, split, False) if rng.random() < share)
            yield from (text for record in chosen for text in texts_of(record, objective.roles))
            return
        size = WINDOW_BYTES if share == 1 else SAMPLE_WINDOW_BYTES
        firsts = np.cumsum([0] + [-(-shard.size // size) for shard in shards])
        count = firsts[-1] if limit is None or share == 1 else -(-limit // size)
        for window in np.sort(rng.choice(firsts[-1], count, replace=False)):
            index = np.searchsorted(firsts, window, "right") - 1
            start = int(window - firsts[index]) * size
            yield from (p.text for p in split.pieces(shards[index].window(start, start + size)) if not p.held_out)

    def build(folder: Path) -> cache.Facts:
        (folder / "tokenizer.model").write_bytes(config.tokenizer.kind.train(config.tokenizer, text))
        return {}

    settings = {path: value for path, value in to_flat(config).items() if path.startswith("tokenizer.")}
    learnt_from = [shard.digest for shard in shards], dataclasses.astuple(split), config.data.split_seed
    reading = objective.keys and (objective.keys, objective.roles)
    code = fingerprint.of_class(type(config.tokenizer.kind))
    folder = cache.entry_path(config.cache, "tokenizers", learnt_from, reading, settings, code)
    cache.ensure(folder, build)
    return storage.read_bytes(folder / "tokenizer.model")
