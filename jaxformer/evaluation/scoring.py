"""Scoring a task: the same code for `eval`, for training and for a sweep's benchmarks."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxformer.core import record
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.registry import is_builtin
from jaxformer.core.used_code import ANY_OPTION, Choices
from jaxformer.core.validate import Flat
from jaxformer.data.folders import for_use
from jaxformer.evaluation.metrics import Row, Statistic, library
from jaxformer.evaluation.records import Records, as_known, labelled
from jaxformer.evaluation.scale import Scale
from jaxformer.evaluation.sets import SETS
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.summary import Sample
from jaxformer.evaluation.task import EvalJob, EvalTask
from jaxformer.inference.constraints import read_schema
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import date_used
from jaxformer.inference.request import identity_of
from jaxformer.objectives.online import is_online
from jaxformer.parallel.config import Precision
from jaxformer.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MAX_SLICES = 100
READING = (  # The fields that say how files are read.
    *("data.fields.", "data.columns", "data.format", "data.encoding", "data.quoting", "data.text_unit"),
    *("data.media_dir", "data.name_pattern", "data.class_caption"),
)
SECTIONS = ("eval.", "prompt.", "decode.", "reward.", "rag.")
OF_SELECTION = ("eval.every", "eval.metric", "eval.choose", "eval.patience")
OF_TRAINING = (*OF_SELECTION, "eval.data", "eval.test_data")


class Scored(NamedTuple):
    result: dict[str, Any]
    rows: list[Row]


@dataclass(frozen=True)
class Evaluation:
    """A task with its data read, ready for any model."""

    config: EvalSettings
    sources: tuple[str, ...]
    records: Records
    examples: Records | None
    held_out: bool = False  # The records are those that a run holds out of the sources.

    @classmethod
    def of(cls, config: EvalSettings, sources: Sequence[str], split: Records | None = None) -> "Evaluation":
        """Reads the sources, unless it is given the `split` that a run holds out of them."""
        task = config.eval.task
        check_fields(config)
        for name in task.libraries:
            library(name)
        sources = sources if split else [for_use(source, "score", config) for source in sources]
        examples = task.read(config.prompt.examples, config) if config.prompt.examples else None
        with _offering_validation(sources, config):
            records = task.from_split(split) if split else task.read(sources, config)
        evaluation = cls(config, tuple(sources), records, examples, split is not None)
        for name in config.eval.slices:
            if len({str(item.fields[name]) for item in evaluation.records.items}) > MAX_SLICES:
                raise UserError(f"eval.slices names {name}, which has more than the limit of {MAX_SLICES} values.")
        return evaluation

    @property
    def task(self) -> EvalTask:
        return self.config.eval.task

    @property
    def is_legacy(self) -> bool:
        """Whether it belongs to a run that began under the former chat rules, and goes on being scored by them."""
        return self.config.data.chat_rules == "legacy"

    def settings(self) -> Flat:
        """The config fields that differ from their defaults and decide the result."""
        config = self.config
        prefixes = (*SECTIONS, *READING, "seed") if draws(config) else (*SECTIONS, *READING)
        changed = record.changed_fields(config, prefixes)
        return {path: value for path, value in changed.items() if path not in OF_TRAINING and not path.startswith(SETS)}

    def hashes(self, rebuilt: bool = True) -> dict[str, Any]:
        """Hashes of what else decides the result, apart from the scored model. `rebuilt` is as in `identity_of`."""
        rebuilt, others = rebuilt and not self.is_legacy, _other_models(self.config)
        schema, inputs = self.config.decode.schema or "{", self.task.other_inputs(self.config)
        return {
            "data": self.records.sha256,
            "examples": self.examples and self.examples.sha256,
            "schema": not schema.lstrip().startswith("{") and record.digest(read_schema(schema)),
            "models": [identity_of(spec, self.config.cache, rebuilt=rebuilt) for spec in others],
            "source": record.digest(self.config.user_source),
        } | ({} if inputs is None else {"task_inputs": record.digest(inputs)})

    def scale(self, tokenizer: Tokenizer | None) -> Scale:
        """What a result must share with another to be compared. Prompts and ways to decode are free to differ."""
        prefix = f"eval.{self.task.option_name}."
        fixed = record.changed_fields(self.config, ("eval.task", "eval.limit", prefix, *READING))
        fixed = {path: value for path, value in fixed.items() if path.removeprefix(prefix) not in self.task.methods}
        fixed.pop("data.media_dir", None)  # The files' hashes say what was found there.
        meanings = {name: record.digest(x) for name, x in self.task.meanings(self.config).items()}
        some_pieces = record.digest(
            tokenizer and [tokenizer.vocab_size, tokenizer.pieces(range(0, tokenizer.vocab_size, 97))]
        )
        return {
            "fixed": fixed | {"data": self.records.sha256},
            "per_token": list(self.task.per_token),
            "tokenizer": some_pieces,
        } | ({"meanings": meanings} if meanings else {})

    def limited(self, limit: int | None) -> "Evaluation":
        settings = dataclasses.replace(self.config.eval, limit=limit)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, eval=settings))

    def _labelled(self, model: LoadedModel) -> "Evaluation":
        """Whether a label such as -1 is a class depends on the model, so this cannot be done on reading."""
        config = self.config
        how = self.task.roles(config), self.task.known_labels(model), config.data
        known = self.task.label_spellings(model), model.usage.label_names
        examples = self.examples and labelled(as_known(self.examples, *known), *how, "prompt.examples")
        with _offering_validation(self.sources, config):
            records = labelled(as_known(self.records, *known), *how, ", ".join(self.sources))
        return dataclasses.replace(self, records=records, examples=examples)

    def score(self, model: LoadedModel, intervals: bool = True) -> Scored:
        config, task = self.config, self.task
        task.check_model(model, config)
        kept = self._labelled(model)
        job = EvalJob(model.metered(), config, kept.records, kept.examples)
        if unlabelled := len(self.records.items) - len(kept.records.items):
            job.warnings.append(f"Records that have no label are left out: {unlabelled:,}.")
        if intervals and (unreadable := job.unreadable(task.roles(config))):
            job.warnings.append(f"Records with text that is not in the model's vocabulary: {unreadable:,}.")
        rows, cost = task.predict(job), job.model.meter.report(model.config, model.params)
        rows = _placed(rows, job)
        sample = Sample.of(task, rows)
        result: dict[str, Any] = {"task": task.option_name, "model": model.name, "data": list(self.sources)}
        result |= {"held_out": True} if self.held_out else {}
        result |= {"count": len({row["record"] for row in rows}) if "record" in rows[0] else len(sample.units)}
        result |= sample.summary(config.eval.resamples if intervals else None)
        result |= {"truncated": len(job.cut)}
        result |= {"unlabelled": unlabelled} if unlabelled else {}
        if not result["metrics"]:
            raise UserError(
                f"The rows of the task {task.option_name} have none of its metrics: {', '.join(task.metrics)}."
            )
        if "draw" in rows[0]:
            result |= {"draws": _spread(rows, sample.statistic)}
        warnings = [*job.warnings, *_warnings(job, result)]
        for warning in warnings if intervals else ():
            warn_once(logger, warning)
        more: dict[str, Any] = {
            "cost": cost,
            "warnings": warnings,
            "settings": self.settings(),
            "scale": kept.scale(model.tokenizer),
        }
        more |= date_used(model, config.prompt.date) if config.prompt.chat and not self.is_legacy else {}
        more["precision"] = Precision.of(model.config)._asdict()
        return Scored(result | task.details(rows) | more, rows)


@contextlib.contextmanager
def _offering_validation(sources: Sequence[str], config: EvalSettings) -> Iterator[None]:
    """Published test splits often lack their answers."""
    try:
        yield
    except UserError as error:
        for folder in (source.removesuffix(":test") for source in sources if source.endswith(":test")):
            with contextlib.suppress(UserError):
                if (other := for_use(folder, "eval", config)) not in (folder, *sources):
                    error.args = (f"{error} If the test split has no labels, score {other}.",)
        raise


def _other_models(config: EvalSettings) -> tuple[str, ...]:
    """A draft model counts too, since it decides which samples a seed gives."""
    draft = config.decode.draft_model
    return (*config.eval.task.other_models(config), *([draft] if draft else []))


def choices_of_judges(config: EvalSettings) -> Choices:
    """A model that a task runs beside the scored one may be made of any option."""
    return ANY_OPTION if _other_models(config) else frozenset()


def draws(config: EvalSettings) -> bool:
    """Whether the task's result may depend on the seed."""
    samples = config.decode.resolved().sampler.stochastic
    return bool(config.prompt.shots) or samples or not is_builtin(type(config.eval.task))


def check_fields(config: EvalSettings) -> None:
    """A prompt or a way of decoding that the task would not use is a mistake, not something to pass over."""
    task = config.eval.task
    usable = ("eval.", *task.reads) if task.metrics else (*OF_SELECTION, SETS)
    usable += ("reward.",) if is_online(config) else ()  # A held-out set with another task keeps the run's.
    for path in record.changed_fields(config, SECTIONS):
        if not path.startswith(usable):
            raise UserError(f"{path} has no effect under eval.task={task.option_name}. Leave it out.")


def _placed(rows: list[Row], job: EvalJob) -> list[Row]:
    """Adds to each row its record's file and line, and its values of the slices. Every record must have a row."""
    items, task, fields = job.items, job.config.eval.task, job.config.eval.slices
    made_up = bool(rows) and all("unit" in row and "record" not in row for row in rows)
    if made_up and fields:
        raise UserError(f"The task {task.option_name} makes its own examples, so eval.slices has nothing to go by.")
    if not made_up and (missing := set(range(len(items))) - {row.get("record") for row in rows}):
        raise items[min(missing)].wrong(
            f'the task gave no row whose "record" is {min(missing)}, the index of this one.'
        )
    for row in rows:
        item = None if made_up else items[row["record"]]
        slices = {name: row[name] for name in task.slices if name in row}
        slices |= {name: item.fields[name] for name in fields if item}
        row |= ({"place": item.place} if item else {}) | ({"slices": slices} if slices else {})
    return rows


def _spread(rows: list[Row], statistic: Statistic) -> dict[str, Any]:
    """Each metric under each draw of few-shot examples, with its standard deviation."""
    draws = np.array([row["draw"] for row in rows])
    each = [statistic(np.flatnonzero(draws == draw)) for draw in np.unique(draws)]
    values = {name: [float(of_draw[name]) for of_draw in each] for name in each[0]}
    return {name: {"values": series, "std": float(np.std(series, ddof=1))} for name, series in values.items()}


def _warnings(job: EvalJob, result: dict[str, Any]) -> list[str]:
    undefined = [name for name, value in result["metrics"].items() if math.isnan(value)]
    checks = {
        f"Texts that were too long for the model's rows, and were cut: {len(job.cut):,}.": job.cut,
        f"These are undefined on these examples: {', '.join(undefined)}.": undefined,
        "eval.limit counts records, and this text is one.": job.config.eval.limit and len(job.records.items) == 1,
    }
    return [warning for warning, applies in checks.items() if applies]
