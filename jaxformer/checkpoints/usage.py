"""How a trained model expects its rows, beyond what its architecture and its tokenizer say."""

from typing import Any, NamedTuple

from jaxformer.checkpoints.migration import REGRESSIONS
from jaxformer.data.records import ABSENT
from jaxformer.models.config import ModelConfig
from jaxformer.objectives import kinds
from jaxformer.objectives.kinds import (
    MediaObjective,
    as_kind,
)
from jaxformer.objectives.seq2seq import Seq2SeqObjective
from jaxformer.objectives.speech import Transcribe
from jaxformer.objectives.task import Task
from jaxformer.tokenization.chat import end_token


class Usage(NamedTuple):
    ends_source: bool = False  # A separator closes the prompt.
    reads_source: bool = False  # It has learnt to read a prompt apart from what it writes.
    stop_tokens: tuple[int, ...] = ()  # They end an output, as the tokenizer's separator does.
    max_tokens: int | None = None  # The length that texts were cut to.
    source_tokens: int | None = None  # The same for sources, if the model has learnt to write from one.
    piece: str = "first"  # Of a word, the one that carries its tag.
    class_caption: str | None = None  # What a dual encoder has learnt to pair an image of a class with.
    sampler: str | None = None  # The sampler that its objective asks for, which decode.sampler=auto then means.
    numbered_labels: bool = False  # model.labels gave its labels, so a number in the data is a place among them.
    chats: bool = False  # It has learnt to reply through its chat template.
    translates: bool = False  # It has learnt to write speech down in English.
    language: str | None = None  # The code of what was spoken where a record named nothing.
    columns: tuple[tuple[str, str], ...] = ()  # The data.fields that it was trained with, as (role, column).
    label_names: bool = True  # False if it has learnt a data set's numbers, whatever names the set gave them.
    decoding: tuple[tuple[str, Any], ...] = ()  # The fields under `decode` that a Hugging Face model comes with.
    regresses: bool = False  # If it gives one score, that is a quantity and not a logit.
    generation: str = "{}"  # The generation settings that it or its base came with, as JSON. Only export reads them.
    hf_keys: str = "{}"  # Likewise, what export keeps of the config.json of a model that was not trained here.
    # What sentence-transformers saved that no config field holds, such as further prompts. An export passes it on.
    sentence_settings: tuple[tuple[str, Any], ...] = ()
    reads_pairs: bool | None = None  # Whether its sequence head has learnt from pairs of texts. None: not known.
    chat_date: str | None = None  # The day that its chat template gave it in training.
    # It has learnt from texts that a separator opens, even if its tokenizer's template adds none, as GPT-2's does not.
    opens_texts: bool = True

    def trained_columns(self) -> dict[str, str]:
        """By role. A model that has learnt single texts reads no second one, whatever columns a file has."""
        return ({"pair": ABSENT} if self.reads_pairs is False else {}) | dict(self.columns)

    def usual_tokens(self, model: ModelConfig) -> int:
        """The length of the rows that the model was made for."""
        context = (model.max_positions or 2**31) - model.prompt_tokens
        return min(self.max_tokens or model.max_positions or 512, context)

    def hashed(self) -> tuple[Any, ...]:
        """What an evaluation's identity takes from it. Stored evaluations predate the fields from `sampler` on."""
        first = self[: self._fields.index("sampler") + bool(self.sampler)]
        return (*first, self.language) if self.language else first

    @classmethod
    def of_run(cls, task: Task, stop_tokens: tuple[int, ...] = ()) -> "Usage":
        """After training on the task. `stop_tokens` are those of the model that training started from."""
        config, objective = task.config, task.config.objective.name
        chats, modality = kinds.chats(config), as_kind(objective, MediaObjective).modality
        templated = (chats or modality) and task.tokenizer.chat_template
        legacy = config.data.chat_rules == "legacy"
        if templated and (end := end_token(task.tokenizer, legacy)) not in (None, task.tokenizer.eos, *stop_tokens):
            stop_tokens = (*stop_tokens, end)  # type: ignore[arg-type]
        apart = chats and config.model.family.has_source
        ends_source = isinstance(objective, Seq2SeqObjective) and objective.ends_source
        cut = None if objective.head == "vocabulary" else config.data.seq_len
        source = config.data.seq_len if ends_source or apart else None
        is_multilingual = getattr(config.model.family, "multilingual", False)
        speech = objective if isinstance(objective, Transcribe) and is_multilingual else None
        return cls(
            ends_source or apart,
            isinstance(objective, Seq2SeqObjective) or apart,
            stop_tokens,
            cut,
            source,
            getattr(objective, "piece", "first"),
            config.data.class_caption if modality == "image" else None,
            objective.sampler,
            bool(config.model.labels),
            chats=chats and objective.head == "vocabulary",
            translates=bool(speech and speech.translate),
            language=speech.language if speech else None,
            columns=tuple((role, name) for role, name in vars(config.data.fields).items() if name),
            label_names=config.data.label_names,
            regresses=objective.option_name in REGRESSIONS,
            reads_pairs=task.has_pairs if objective.head == "sequence" else None,
            chat_date=config.data.chat_date if chats else None,
        )

    @classmethod
    def stored(cls, facts: dict[str, Any]) -> "Usage":
        usage = cls(**{name: facts[name] for name in cls._fields if name in facts})
        passed_on = [(key, tuple(map(tuple, x)) if isinstance(x, list) else x) for key, x in usage.sentence_settings]
        usage = usage._replace(sentence_settings=tuple(passed_on))
        columns = tuple((role, name) for role, name in usage.columns)
        decoding = tuple((name, value) for name, value in usage.decoding)
        return usage._replace(stop_tokens=tuple(usage.stop_tokens), columns=columns, decoding=decoding)
