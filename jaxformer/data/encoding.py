"""Encoding every source once, whatever is held out, and giving any side of a split from that."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxformer.core.record import digest, to_flat
from jaxformer.data import cache, examples, fingerprint, tokens
from jaxformer.data.examples import Examples, ExampleShard
from jaxformer.data.rows import Packed
from jaxformer.data.split import Split
from jaxformer.data.stream import Stream, TokenShard, write_index
from jaxformer.data.task import Task
from jaxformer.data.text import TextShard
from jaxformer.data.vocabulary import specials_of, tokenizer_of
from jaxformer.data.workers import Job, build_all
from jaxformer.tokenization.config import load_tokenizer
from jaxformer.training.config import Config


class Encoded:
    """Token shards for an objective that reads a stream, or example shards for one that reads records."""

    def __init__(
        self, task: Task, model: bytes, sources: Sequence[tuple[str, list[TextShard]]], workers: int | None
    ) -> None:
        self._task, self._model = task, model
        config, kind = task.config, task.config.tokenizer.kind
        self._of_records = bool(config.objective.name.keys)
        key = [repr(kind), fingerprint.of_class(type(kind)), hashlib.sha256(model).hexdigest()]
        self._key = digest([key, _examples_key(task)] if self._of_records else key)
        self._jobs = {(name, text): self._jobs_of(name, text) for name, texts in sources for text in texts}
        # Only this process knows where the images and clips lie.
        workers = 1 if config.objective.name.modality else workers
        build_all([job for jobs in self._jobs.values() for job, _ in jobs], workers, config, "Tokenising")

    def side(self, sources: Mapping[str, list[TextShard]], split: Split, held_out: bool) -> Packed | Examples:
        config = self._task.config
        each = [[shard for text in texts for _, shard in self._jobs[name, text]] for name, texts in sources.items()]
        if self._of_records:
            return Examples(config, each, split, held_out)
        shards = [shard for own in each for shard in own]
        folders, tokenizer = [shard.folder for shard in shards], load_tokenizer(config.tokenizer.kind, self._model)
        key = [folder.name for folder in folders], dataclasses.astuple(split), held_out
        folder = cache.entry_path(config.cache, "streams", *key)
        facts = cache.ensure(folder, partial(write_index, shards, split, held_out, tokenizer))
        return Packed(Stream(folder, folders, facts), config, self._task.tokenizer.lossless)

    def _jobs_of(self, name: str, text: TextShard) -> list[tuple[Job, Any]]:
        """Each job, with the shard that it makes."""
        config, root = self._task.config, self._task.config.cache
        jobs: list[tuple[Job, Any]] = []
        if self._of_records:
            for records in examples.records_in(text):
                folder = cache.entry_path(root, "examples", self._key, text.digest, repr(records))
                build = partial(_write_examples, config, self._model, self._task.labels, text, records, name)
                size = text.size * len(records) // text.documents
                jobs.append((Job(folder, build, size), ExampleShard(folder, name, text, records)))
            return jobs
        for windows in tokens.windows_of(text):
            folder = cache.entry_path(root, "tokens", self._key, text.digest, repr(windows))
            build = partial(tokens.write_tokens, text, windows, config.tokenizer.kind, self._model, name)
            jobs.append(
                (Job(folder, build, windows.stop - windows.start), TokenShard(folder, name, text, windows.start))
            )
        return jobs


def _examples_key(task: Task) -> Any:
    """All that an objective's examples depend on, beside the records and the tokenizer's model."""
    config, objective = task.config, task.config.objective.name
    return (
        objective.option_name,
        fingerprint.of_objective(config, "examples", "changes", "lengths"),  # The last two decide `task.model`.
        objective.making(task),
        {path: value for path, value in to_flat(config).items() if path.startswith("tokenizer.")},
        specials_of(config),
        objective.chats and (task.tokenizer.chat_template, config.model.family.has_source),
        task.labels,
        config.model.labels,
        task.seq_len,
        objective.packed_size(config),
    )


def _write_examples(
    config: Config, model: bytes, labels: tuple[str, ...], text: TextShard, records: range, name: str, folder: Path
) -> cache.Facts:
    """A worker gets the tokenizer's model, since a loaded tokenizer need not be one that can be pickled."""
    return examples.write_examples(Task(config, tokenizer_of(config, model), labels), text, records, name, folder)
