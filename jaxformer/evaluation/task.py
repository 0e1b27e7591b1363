"""The contract of an evaluation task: from records to a row for each prediction, and from rows to metrics."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option, register
from jaxformer.data.records import ABSENT, TEXT, Record, Role
from jaxformer.evaluation.kinds import Bounds
from jaxformer.evaluation.metrics import Row, Statistic, means
from jaxformer.evaluation.records import Item, Records, read_records
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.inference.generation import generate_from_ids, settings_for, with_defaults
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import require_autoregressive
from jaxformer.inference.scoring import Likelihood, likelihoods
from jaxformer.inference.texts import ScoredWindow, pooled_outputs, window_outputs
from jaxformer.models.config import Head
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.seq2seq import Pair
from jaxformer.tokenization.tokenizer import Ids


@dataclass
class EvalJob:
    """What `predict` is given: the model, the records, and batched ways to run the one on the other."""

    model: LoadedModel
    config: EvalSettings
    records: Records
    examples: Records | None = None  # Those of prompt.examples.
    cut: set[Any] = field(default_factory=set)  # The place of each record that was truncated, or the text itself.
    warnings: list[str] = field(default_factory=list)

    @property
    def items(self) -> list[Item]:
        """The records to score: all, or the first eval.limit."""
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

    def unreadable(self, roles: Sequence[Role]) -> int:
        """How many records have text that the model's vocabulary lacks."""
        if (unknown := self.model.unknown_id) is None:
            return 0
        names = [role.name for role in roles if role.holds in ("text", "turns")]
        texts = ([text for name in names if isinstance(text := item.fields.get(name), str)] for item in self.items)
        return sum(any(unknown in self.model.text.encode(text) for text in own) for own in texts)

    def likelihoods(self, pairs: Sequence[Pair], items: Sequence[Item] = ()) -> list[Likelihood]:
        """The log-probability of each (context ids, target ids). `items` are the pairs' records, for errors to name."""
        for (_, target), item in zip(pairs, items, strict=False):
            if not 0 < len(target) <= self.max_tokens:
                raise item.wrong(
                    f"the text to score has {len(target):,} tokens, and a row takes 1 to {self.max_tokens:,}."
                )
        results = likelihoods(self.model, pairs, self.batch_size, self.max_tokens)
        self.cut |= {items[index].place if items else index for index, result in enumerate(results) if result.cut}
        return results

    def outputs(
        self, texts: Sequence[tuple[str, str | None]], items: Sequence[Item] = (), prompt: str | None = None
    ) -> np.ndarray:
        """A classifier's logits, or an embedding, for each (text, second text or None). `items` are their records."""
        if items and any(second is None for _, second in texts):
            check_single_texts(self.model, self.config, items[[second for _, second in texts].index(None)].place)
        outputs, cut = pooled_outputs(self.model, self.model.framing(self.max_tokens), texts, self.batch_size, prompt)
        self.cut |= {items[index].place if items else texts[index] for index in cut}
        return outputs

    def windows(self, objective: Objective, dummy_targets: Callable[[Record], Record]) -> list[list[ScoredWindow]]:
        """The logits for each record, cut into windows as in training. `dummy_targets` fills in its answers."""
        records = [item.fields | dummy_targets(item.fields) for item in self.items]
        framing = self.model.framing(self.max_tokens)
        windows, cut = window_outputs(self.model, framing, objective, records, self.batch_size)
        self.cut |= {self.items[index].place for index in cut}
        return windows

    def generate(
        self, prompts: Sequence[Ids], usual_tokens: int, usual_stops: Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """Generates after each prompt. The usual length and stops apply unless the fields under `decode` set them."""
        config, model = self.config, self.model
        settings = with_defaults(config.decode, usual_tokens, usual_stops)
        return self.warn_if_cut_short(
            generate_from_ids(model, prompts, settings, config.seed, self.batch_size, replies=config.prompt.chat)
        )

    def warn_if_cut_short(self, outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if short := sum(output["stop_reason"] in ("length", "context") for output in outputs):
            self.warnings.append(
                f"{short:,} of {len(outputs):,} outputs were cut short, by the model's context or by"
                " decode.max_new_tokens."
            )
        return outputs


def check_single_texts(model: LoadedModel, config: EvalSettings, place: str) -> None:
    """Refuses a text with no second one for a model that has learnt from pairs, unless the user asks for that."""
    column = dict(model.usage.columns).get("pair", ABSENT)
    if (
        model.config.head == "sequence"
        and (model.usage.reads_pairs or column != ABSENT)
        and config.data.fields.pair != ABSENT
    ):
        named = "" if column == ABSENT else f' "{column}"'
        raise UserError(
            f"{model.name} was trained on pairs, and {place} has no column{named} for the second text. Name it with"
            " --config.data.fields.pair=NAME, or read single texts with --config.data.fields.pair=-."
        )


class NumbersForNames(UserError):
    """Data sets and models order the same labels differently, so a number is never taken for a place unasked."""


def numbers_for_names(job: EvalJob, labels: Sequence[str], field: str) -> NumbersForNames:
    in_order = ",".join(f"{place}={label}" for place, label in enumerate(labels[:40])) + ",..." * (len(labels) > 40)
    return NumbersForNames(
        f"The data's labels are numbers, and those of {job.model.name} are names. Say what each number means. If the"
        f" data has the model's order, that is {field}={in_order}"
    )


class EvalTask(Option):
    """A way to score a model: `predict` gives a row for each prediction, and `statistic` turns rows into metrics.

    A row's "record" is the index of its item. Intervals take records as independent, or else the rows' "unit".
    """

    # Each name with whether higher is better, or None if neither way is. Tables show the first.
    metrics: ClassVar[dict[str, bool | None]] = {}
    # The least and the most that a metric can be. A mean of values from 0 to 1 needs no entry.
    metric_bounds: ClassVar[dict[str, Bounds]] = {}
    per_token: ClassVar[tuple[str, ...]] = ()  # Metrics that cannot be compared between tokenizers.
    slices: ClassVar[tuple[str, ...]] = ()  # Keys of its rows, each of whose values is also scored apart.
    heads: ClassVar[tuple[Head, ...]] = ("vocabulary",)  # The model must have one of these.
    modality: ClassVar[tuple[str | None, ...]] = (None,)  # And read one of these: "image", "audio", or None for text.
    plain_text: ClassVar[str | None] = None  # If it reads text files: what a record is, unless data.text_unit says.
    reads: ClassVar[tuple[str, ...]] = ()  # The config fields beside eval.* that it uses, as in ("prompt.", "decode.").
    settings_class: ClassVar[type[EvalSettings]] = EvalSettings  # What `eval` builds for it. A subclass adds sections.
    methods: ClassVar[tuple[str, ...]] = ()  # Its settings in which two results may differ and still be compared.
    libraries: ClassVar[
        tuple[str, ...]
    ] = ()  # Modules from the eval extra that it needs. Results record their versions.

    def roles(self, config: EvalSettings) -> tuple[Role, ...]:
        """The fields that it reads from a record."""
        return (TEXT,)

    def all_roles(self, config: EvalSettings) -> tuple[Role, ...]:
        """With the fields of eval.slices."""
        roles = self.roles(config)
        names = {role.name for role in roles}
        return *roles, *(Role(name, (name,), "any") for name in config.eval.slices if name not in names)

    def read(self, sources: Sequence[str], config: EvalSettings) -> Records:
        if self.plain_text and config.data.text_unit == "file":
            config = dataclasses.replace(config, data=dataclasses.replace(config.data, text_unit=self.plain_text))  # type: ignore[arg-type]
        return read_records(sources, config, self.all_roles(config), bool(self.plain_text))

    def from_split(self, records: Records) -> Records:
        """Takes the place of `read` when a run scores the records that it holds out of its training data."""
        return records

    def check_model(self, model: LoadedModel, config: EvalSettings) -> None:
        """Raises UserError if the model cannot do this task. It must not need the weights."""
        family = model.config.family
        if family.modality not in self.modality and not (family.takes_text_alone and None in self.modality):
            modalities = " or ".join(each or "text" for each in self.modality)
            raise UserError(
                f"The task {self.option_name} reads {modalities}, and {model.name} reads {family.modality or 'text'}."
            )
        if model.config.head not in self.heads:
            raise UserError(
                f"The task {self.option_name} needs a {' or '.join(self.heads)} head, and {model.name} has a"
                f" {model.config.head} head. Fine-tune it for the task, or choose another model."
            )
        if model.config.head == "vocabulary" and "decode." in self.reads:
            settings_for(model, config.decode, f"The task {self.option_name}")
        elif model.config.head == "vocabulary":
            require_autoregressive(model, f"The task {self.option_name}")

    def metrics_of(self, model: LoadedModel) -> list[str]:
        """Those of `metrics` that it can give for this model. It must not need the weights."""
        return list(self.metrics)

    def metrics_under(self, model: LoadedModel, config: EvalSettings) -> list[str]:
        """`metrics_of`, for a task whose metrics depend on other sections of the config too."""
        return self.metrics_of(model)

    def known_labels(self, model: LoadedModel) -> tuple[str, ...]:
        """Labels that are classes, even if they look like the mark of a record that has none."""
        return model.labels

    def label_spellings(self, model: LoadedModel) -> tuple[str, ...]:
        """All that the model and the settings call labels. They decide between a data set's numbers and its names."""
        return model.labels

    def other_models(self, config: EvalSettings) -> tuple[str, ...]:
        """The names of the other models that it runs. A stored result is stale once one of them changes."""
        return ()

    def other_inputs(self, config: EvalSettings) -> Any:
        """Whatever else it reads, as JSON can hold it. A stored result is stale once this changes."""
        return None

    def meanings(self, config: EvalSettings) -> dict[str, Any]:
        """By metric, the settings that define it. Two results are compared on a metric only if these agree."""
        return {}

    def predict(self, job: EvalJob) -> list[Row]:
        """A dict that JSON can hold for each prediction. Every item needs at least one."""
        raise NotImplementedError

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        """The metrics of any selection of the rows. By default, each is the mean of the rows' key of its name."""
        return means(rows, list(self.metrics))

    def unit_keys(self, rows: Sequence[Row]) -> list[Any]:
        """Each row's unit. A question that is asked several times is still one."""
        return [row.get("unit", row.get("record")) for row in rows]

    def details(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Further entries of evaluation.json, such as a reliability diagram."""
        return {}

    def files(self, rows: Sequence[Row]) -> dict[str, list[Row]]:
        """Further files of JSON lines for the folder, by name. It is first asked with no rows, for the names."""
        return {}


@register("task", "loss")
class NoTask(EvalTask):
    """Only the objective's loss."""
