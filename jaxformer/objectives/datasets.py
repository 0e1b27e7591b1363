"""From cached text to the rows or examples that a config's objective reads."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from jaxformer.core import registry, user_code
from jaxformer.core.errors import UserError
from jaxformer.core.record import to_flat
from jaxformer.core.settings import fields_of
from jaxformer.core.used_code import choices_of, used_code
from jaxformer.core.user_inputs import UserInputs
from jaxformer.data import cache, media, user_entries
from jaxformer.data.batches import AnyRows, Dataset
from jaxformer.data.encoding import NamedText, encode_examples, encode_tokens, stream_of, tokenizer_key
from jaxformer.data.examples import Batch, Example, Examples, records_of
from jaxformer.data.records import Reading, Record, with_several_labels
from jaxformer.data.row_source import source_of
from jaxformer.data.rows import Packed, gather
from jaxformer.data.split import Split
from jaxformer.data.text import TextShard
from jaxformer.objectives.kinds import MediaObjective, RecordObjective, StreamObjective, as_kind, chats
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.online import is_online
from jaxformer.objectives.tagging import Tag, untagged
from jaxformer.objectives.task import RunSections, Task
from jaxformer.tokenization.chat import end_token, plain_template
from jaxformer.tokenization.config import TokenizerKind, load_tokenizer
from jaxformer.tokenization.tokenizer import Tokenizer


def reading_of(config: RunSections) -> Reading:
    """How the config's objective reads a source."""
    objective = config.objective.name
    roles = with_several_labels(objective.roles) if config.model.multi_label else objective.roles
    reading = Reading.of(config.data, objective.option_name, roles, objective.keys)
    return dataclasses.replace(reading, ids=not config.tokenizer.kind.reads_text)


def specials_of(config: RunSections) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*config.tokenizer.specials, *config.objective.name.specials(config))))


def tokenizer_of(config: RunSections, model: bytes) -> Tokenizer:
    """The tokenizer, with the special tokens that the config and objective add. Only those grow the embedding table."""
    kind, rows = config.tokenizer.kind, config.model.vocab_size
    if rows and rows < (ids := load_tokenizer(kind, model).vocab_size):
        raise UserError(
            f"The tokenizer has {ids} ids, so some are outside the vocabulary of model.vocab_size={rows}."
            " Raise it, or set it to None."
        )
    tokenizer = load_tokenizer(kind, model, specials_of(config), config.tokenizer.chat_template)
    if not chats(config):
        return tokenizer
    if not tokenizer.chat_template:
        return load_tokenizer(
            kind, model, specials_of(config), plain_template(tokenizer, config.model.family.has_source)
        )
    end_token(tokenizer, config.data.chat_rules == "legacy")  # It checks the template.
    return tokenizer


def blank_batch(config: RunSections, isolated: bool) -> AnyRows:
    """A batch of padding. It shows the features' shapes with no data read."""
    stream, size = as_kind(config.objective.name, StreamObjective), config.train.batch_size
    if config.data.is_generated:
        return source_of(config.data).probe.take(slice(0)).padded_to(size)
    if stream.keys:
        return Batch([{}] * size)
    return gather([], size, stream.row_tokens(config) + stream.lookahead, isolated)


def count_labels(config: RunSections, shards: Sequence[TextShard], split: Split, held_out: bool) -> Counter[str]:
    """How often each label occurs on one side of a split."""

    def count(folder: Path) -> cache.Facts:
        return Counter(label for each in records_of(shards, split, held_out) for label in objective.labels_of(each))

    objective = config.objective.name
    key = [shard.digest for shard in shards], repr(split), held_out, _objective_key(objective)
    inputs = user_code.inputs_of(type(objective))
    folder, build = user_entries.tracked(inputs, cache.entry_path(config.cache, "labels", key), count)
    counts = cache.ensure(folder, build)
    user_entries.adopt(inputs, [folder])
    marks = untagged(config.data) if isinstance(objective, Tag) else ()
    return Counter({label: number for label, number in counts.items() if label not in marks})


class Encoded:
    """Some sources, each encoded once. `side` gives any side of any split from that."""

    def __init__(self, task: Task, tokenizer_model: bytes, texts: Sequence[NamedText], workers: int | None) -> None:
        self._task, self._tokenizer_model, config = task, tokenizer_model, task.config
        self._shards: Mapping[NamedText, Sequence[Any]]
        if not config.objective.name.keys:
            self._shards = encode_tokens(config, tokenizer_model, texts, workers)
            return
        if as_kind(config.objective.name, MediaObjective).modality:
            workers = 1  # Only this process knows where the images and clips lie.
        # Trials that differ in their seed or their rate should share examples. So `examples` first sees only the few
        # fields that it usually reads, and those are the key. If it asks for another, all fields are the key.
        try:
            self._shards = encode_examples(
                config, _Maker.of(task, tokenizer_model, _usual_fields(config)), texts, workers
            )
        except TypeError:  # From `_Maker.examples`, or from a call such as dataclasses.replace(task.config).
            self._shards = encode_examples(config, _Maker.of(task, tokenizer_model, config), texts, workers)

    def side(self, sources: Mapping[str, list[TextShard]], split: Split, held_out: bool) -> Dataset:
        config, objective = self._task.config, self._task.config.objective.name
        each = [[shard for text in texts for shard in self._shards[name, text]] for name, texts in sources.items()]
        if objective.keys:
            size = as_kind(objective, RecordObjective).packed_size(config)
            return Examples(config, each, split, held_out, size, objective.couples_examples)
        stream = stream_of(config, self._tokenizer_model, [x for shards in each for x in shards], split, held_out)
        objective = as_kind(objective, StreamObjective)
        in_bytes = objective.covers_text and config.tokenizer.kind.reads_text and self._task.tokenizer.lossless
        return Packed(config, stream, objective.row_tokens(config), objective.lookahead, in_bytes)


_OF_PROMPTS = ("query_prompt", "document_prompt", "default_prompt", "pool_prompt")


class _NeedsAllFields(BaseException):
    """Not an Exception, so that neither `getattr` with a default nor the user's `except` hides it."""


class _SomeFields:
    """Stands in for a config or a section, and has only the given fields."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("__") else _NeedsAllFields)(name)


def _usual_fields(config: RunSections) -> _SomeFields:
    prompts = {name: getattr(config.model, name) for name in _OF_PROMPTS}
    model = _SomeFields(
        **prompts, family=config.model.family, first_token=config.model.first_token, labels=config.model.labels
    )
    of_prompts = {"prompt": cast(Any, config).prompt} if is_online(config) else {}
    data = {name: getattr(config.data, name) for name in ("seq_len", "unlabelled", "chat_date", "chat_rules")}
    return _SomeFields(data=_SomeFields(**data), model=model, **of_prompts)


@dataclass(frozen=True)
class _Maker:
    """Makes examples, in this process or in a worker. Its fields are all that `Objective.examples` can read."""

    objective: Objective
    config: Any
    labels: tuple[str, ...]
    tokenizer: tuple[TokenizerKind, bytes, tuple[str, ...], str | None]  # To load it, since not all can be pickled.

    @classmethod
    def of(cls, task: Task, tokenizer_model: bytes, fields: Any) -> "_Maker":
        config = task.config
        tokenizer = config.tokenizer.kind, tokenizer_model, specials_of(config), task.tokenizer.given_template
        return cls(config.objective.name, fields, task.labels, tokenizer)

    def cache_key(self) -> Any:
        config, family, (kind, model, *additions) = self.config, self.config.model.family, self.tokenizer
        if isinstance(config, _SomeFields):
            family_code = cache.code_hash("models/*.py"), user_code.code_of(type(family))
            fields: Any = vars(config.data), config.model.labels, config.model.first_token, repr(family), family_code
            fields += tuple(getattr(config.model, name) for name in _OF_PROMPTS)
            fields += (repr(vars(config).get("prompt")),)
        else:
            code = used_code(user_code.source_behind((), config), choices_of(config))
            fields = to_flat(config), code, cache.code_hash("**/*.py")
        return _objective_key(self.objective), fields, self.labels, tokenizer_key(kind, model), additions

    def user_inputs(self) -> UserInputs:
        return user_code.inputs_of(type(self.objective), type(self.tokenizer[0]), type(self.config.model.family))

    def examples(self, record: Record, source: str) -> list[Example]:
        try:
            return list(self.objective.examples(record, self._task))
        except _NeedsAllFields as field:
            raise TypeError(f"{field} is not among the usual fields.") from None
        except UserError as error:
            start = str(next(iter(record.values())))
            if as_kind(self.objective, MediaObjective).modality:
                name = str(media.file_of(start).path)
                raise UserError(str(error) if name in str(error) else f"{name}: {error}") from None
            raise UserError(f"{source}, in the record that starts {start[:50]!r}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_task"}

    @cached_property
    def _task(self) -> Task:
        return Task(self.config, load_tokenizer(*self.tokenizer), self.labels)


def _objective_key(objective: Objective) -> Any:
    """A key of the objective's code and settings. Built-in objectives read their traced settings only in the loss."""
    cls = type(objective)
    names = [field.name for field in fields_of(cls) if not (field.traced and registry.is_builtin(cls))]
    code = cache.code_hash("objectives/*.py"), user_code.code_of(cls)
    return objective.option_name, {name: getattr(objective, name) for name in names}, code
