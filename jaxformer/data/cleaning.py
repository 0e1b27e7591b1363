"""Leaving training records out by their length, by a pattern, or because they repeat."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jaxformer.core.errors import UserError
from jaxformer.data import cache
from jaxformer.data.config import DataConfig, DataSections
from jaxformer.data.records import Document, Keyed, Reading, texts_of
from jaxformer.data.text import TextShard, write_text

REASONS = ("too_short", "too_long", "matching_pattern", "duplicates")


def clean(
    config: DataSections, sources: list[list[TextShard]], reading: Reading
) -> tuple[list[list[TextShard]], dict[str, int]]:
    """The training sources without what the config leaves out, and how many records went for each reason."""
    data = config.data
    settings = data.min_chars, data.max_chars, data.drop_pattern, data.deduplicate
    if not any(settings):
        return sources, {}
    digests = [[shard.digest for shard in shards] for shards in sources]
    folder = cache.entry_path(config.cache, "cleaned", digests, settings, reading.keys, reading.roles)
    facts = cache.ensure(folder, partial(_write, data, sources, reading))
    for name, shard in zip(data.train, facts["shards"], strict=True):
        if not shard["size"]:
            removed = ", ".join(
                f"{count:,} {why.replace('_', ' ')}" for why, count in facts["removed"].items() if count
            )
            raise UserError(f"The filters leave nothing of {name} (in all: {removed}). Loosen them.")
    return [[TextShard(folder, **shard)] for shard in facts["shards"]], facts["removed"]


def _write(data: DataConfig, sources: list[list[TextShard]], reading: Reading, folder: Path) -> cache.Facts:
    removed, seen = dict.fromkeys(REASONS, 0), set()

    def reason(document: str) -> str | None:
        texts = texts_of(json.loads(document), reading.roles) if reading.keys else [document]
        size = sum(map(len, texts))
        if size < data.min_chars:
            return "too_short"
        if size > (data.max_chars or size):
            return "too_long"
        if data.drop_pattern and any(re.search(data.drop_pattern, text) for text in texts):
            return "matching_pattern"
        if data.deduplicate:
            if (digest := hashlib.blake2b(document.encode(), digest_size=16).digest()) in seen:
                return "duplicates"
            seen.add(digest)
        return None

    def kept(shards: list[TextShard]) -> Iterator[Document]:
        for document, _ in (each for shard in shards for each in shard.whole_documents()):
            if why := reason(document):
                removed[why] += 1
            else:
                yield Keyed.of(json.loads(document), reading.keys) if reading.keys else document

    shards = [write_text(partial(kept, shards), folder, f"{index}.") for index, shards in enumerate(sources)]
    return {"shards": shards, "removed": removed}
