"""The contract of an evaluation task: from records to a row for each prediction, and from rows to metrics."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option, register
from jaxformer.data import media
from jaxformer.data.records import TEXT, Role
from jaxformer.data.task import Task
from jaxformer.evaluation.metrics import Row, Statistic, means
from jaxformer.evaluation.records import Item, Records, read_records
from jaxformer.inference.generation import with_defaults, write
from jaxformer.inference.images import image_outputs
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import require_writer
from jaxformer.inference.scoring import Likelihood, likelihoods
from jaxformer.inference.texts import framing_of, pooled_outputs
from jaxformer.models.config import Head
from jaxformer.objectives.seq2seq import Pair
from jaxformer.tokenization.tokenizer import Ids
from jaxformer.training.config import Config


@dataclass
class Job:
    """A model with the records to score it on."""

    model: LoadedModel
    config: Config
    records: Records
    examples: Records | None = None  # Those of prompt.examples.
    cut: set[Any] = field(default_factory=set)  # Something for each text that lost tokens.
    warnings: list[str] = field(default_factory=list)

    @property
    def items(self) -> list[Item]:
        return self.records.items[: self.config.eval.limit]

    @property
    def batch_size(self) -> int:
        return self.config.eval.batch_size

    @property
    def max_tokens(self) -> int:
        model, asked = self.model, self.config.eval.max_tokens
        if asked and asked > model.context:
            raise UserError(f"eval.max_tokens={asked} is past the {model.context:,} tokens of {model.name}'s context.")
        return asked or model.usual_tokens

    def framing(self) -> Task:
        return framing_of(self.model, self.config, self.max_tokens)

    def likelihoods(self, pairs: Sequence[Pair], items: Sequence[Item] = ()) -> list[Likelihood]:
        """`items` are the pairs' records, for an error to name."""
        for (_, target), item in zip(pairs, items, strict=False):
            if not 0 < len(target) <= self.max_tokens:
                raise item.wrong(
                    f"the text to score has {len(target):,} tokens, and a row takes 1 to {self.max_tokens:,}."
                )
        results = likelihoods(self.model, pairs, self.batch_size, self.max_tokens)
        self.cut |= {items[index].place if items else index for index, result in enumerate(results) if result.cut}
        return results

    def outputs(self, texts: Sequence[tuple[str, str | None]]) -> np.ndarray:
        """A pooled head's output for each text or pair."""
        outputs, cut = pooled_outputs(self.model, self.framing(), texts, self.batch_size)
        self.cut |= {texts[place] for place in cut}
        return outputs

    def image_outputs(self, items: Sequence[Item]) -> np.ndarray:
        """The same for each record's image."""
        files = [media.file_of(item.fields["image"]) for item in items]
        return image_outputs(self.model, files, self.batch_size).astype(np.float64)

    def room_before(self, answers: Iterable[str]) -> int:
        """Tokens that a prompt may have, if each of these is to be scored after it."""
        return self._room(max(len(self.model.text.encode(f" {answer}")) for answer in answers))

    def room_to_write(self, usual_tokens: int) -> int:
        """The same beside an output, which is given at most half of the row."""
        return self._room(min(self.config.decode.max_new_tokens or usual_tokens, self.max_tokens // 2))

    def _room(self, taken: int) -> int:
        if trained := self.model.usage.source_tokens:
            return self.config.eval.max_tokens or trained
        return self.max_tokens - taken * (not self.model.config.family.has_source)

    def write(self, prompts: Sequence[Ids], usual_tokens: int, usual_stops: Sequence[str] = ()) -> list[dict[str, Any]]:
        config, model = self.config, self.model
        settings = with_defaults(config.decode, usual_tokens, usual_stops)
        return self.watching(write(model, prompts, settings, config.seed, self.batch_size, replies=config.prompt.chat))

    def watching(self, outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if short := sum(output["stop_reason"] in ("length", "context") for output in outputs):
            self.warnings.append(
                f"{short:,} of {len(outputs):,} outputs were cut short, by the model's context or by"
                " decode.max_new_tokens."
            )
        return outputs


class EvalTask(Option):
    """A row's "record" is the index of its item. Rows with one "unit", or else one record, are resampled together."""

    # Each with whether higher is better, or None. The first is the one that tables show.
    metrics: ClassVar[dict[str, bool | None]] = {}
    heads: ClassVar[tuple[Head, ...]] = ("vocabulary",)
    modality: ClassVar[tuple[str | None, ...]] = (None,)  # "image" or "audio", or None for text alone.
    plain_text: ClassVar[str | None] = None  # If it reads text files: what a record is, unless data.text_unit says.
    reads: ClassVar[tuple[str, ...]] = ()  # Of "prompt.", "decode." and "rag.", the sections that it uses.
    libraries: ClassVar[tuple[str, ...]] = ()  # From the eval extra.
    slices: ClassVar[tuple[str, ...]] = ()  # Keys of its rows.
    methods: ClassVar[tuple[str, ...]] = ()  # Settings in which results may differ and still be compared.
    per_token: ClassVar[tuple[str, ...]] = ()  # Metrics whose scale depends on the tokenizer.

    def roles(self, config: Config) -> tuple[Role, ...]:
        """The fields that it reads from a record."""
        return (TEXT,)

    def all_roles(self, config: Config) -> tuple[Role, ...]:
        own = self.roles(config)
        return *own, *(Role(name, (name,), "any") for name in config.eval.slices if name not in [r.name for r in own])

    def read(self, sources: Sequence[str], config: Config) -> Records:
        if self.plain_text and config.data.text_unit == "file":
            config = dataclasses.replace(config, data=dataclasses.replace(config.data, text_unit=self.plain_text))  # type: ignore[arg-type]
        return read_records(sources, config, self.all_roles(config), bool(self.plain_text))

    def gathered(self, records: Records) -> Records:
        """With the records that make one item joined."""
        return records

    def check_model(self, model: LoadedModel, config: Config) -> None:
        """Raises UserError if the model cannot do this task. It must not need the weights."""
        family = model.config.family
        if family.modality not in self.modality and not (family.takes_text_alone and None in self.modality):
            wanted = " or ".join(each or "text" for each in self.modality)
            raise UserError(
                f"The task {self.option_name} reads {wanted}, and {model.name} reads {family.modality or 'text'}."
            )
        if model.config.head not in self.heads:
            raise UserError(
                f"The task {self.option_name} needs a {' or '.join(self.heads)} head, and {model.name} has a"
                f" {model.config.head} head. Fine-tune it for the task, or choose another model."
            )
        if model.config.head == "vocabulary":
            require_writer(model, f"The task {self.option_name}")

    def other_models(self, config: Config) -> tuple[str, ...]:
        return ()

    def predict(self, job: Job) -> list[Row]:
        """Rows that JSON can hold."""
        raise NotImplementedError

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        """The metrics of any selection of the rows. By default, each is the mean of the rows' key of its name."""
        return means(rows, list(self.metrics))

    def details(self, rows: Sequence[Row]) -> dict[str, Any]:
        """More for the result to hold."""
        return {}

    def files(self, rows: Sequence[Row]) -> dict[str, list[Row]]:
        """More files of JSON lines, by name."""
        return {}


@register("task", "loss")
class NoTask(EvalTask):
    """Nothing but the objective's own loss."""
