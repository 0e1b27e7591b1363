"""What an objective knows of its run when it turns records into features."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from jaxformer.core.errors import UserError, suggestion
from jaxformer.data.config import DataConfig, EncodingSections
from jaxformer.data.tokens import checked_ids
from jaxformer.models.config import ModelConfig
from jaxformer.tokenization.tokenizer import Tokenizer

MAX_LABELS = 10_000


class TaskSections(Protocol):
    """What turning text into a model's rows needs of a config."""

    @property
    def data(self) -> DataConfig: ...
    @property
    def model(self) -> ModelConfig: ...
    @property
    def objective(self) -> Any: ...  # An ObjectiveConfig, whose `name` is the objective itself.


class RunSections(TaskSections, EncodingSections, Protocol):
    """What objectives read of a run's config. They are given the root config, which satisfies this protocol."""

    @property
    def train(self) -> Any: ...  # A TrainConfig, for `batch_size` and `microbatches`.


Sections = TypeVar("Sections", bound=TaskSections)


@dataclass(frozen=True)
class Task(Generic[Sections]):
    """A config, with the tokenizer and the labels that its data decided."""

    config: Sections
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()
    label_shares: tuple[float, ...] = ()  # Of the training records, those that have each label.
    has_pairs: bool | None = None  # Whether the training records have a second text, if that is known.

    @property
    def seq_len(self) -> int:
        return self.config.data.seq_len

    @cached_property
    def model(self) -> ModelConfig:
        """The config's model, with what only the data could tell."""
        rows = max(self.config.model.vocab_size or 0, self.tokenizer.vocab_size)
        longest = self.config.objective.name.lengths(self.config).longest + self.config.model.prompt_tokens
        positions = self.config.model.max_positions or longest
        return dataclasses.replace(self.config.model, vocab_size=rows, labels=self.labels, max_positions=positions)

    def encode(self, text: str) -> np.ndarray:
        return checked_ids(self.tokenizer.encode(text), self.tokenizer.vocab_size, "it")

    def label_id(self, label: str) -> int:
        found = self._ids.get(label, self._ids.get(label.casefold()))
        if found is None:
            origin = "model.labels" if self.config.model.labels else "the training data"
            raise UserError(
                f"the label {label!r} is not in {origin}, which has: {', '.join(self.labels[:30])}."
                f"{suggestion(label, self.labels)} Correct it, or list every label in model.labels. If the"
                " data set gave a number this name, data.label_names=False reads the number."
            )
        return found

    @cached_property
    def _ids(self) -> dict[str, int]:
        return label_ids(self.labels, bool(self.config.model.labels))


def label_ids(labels: Sequence[str], listed: bool = False) -> dict[str, int]:
    """Each label's id, in any letter case. With model.labels=neg,pos (`listed`), the label "1" also means pos."""
    placed = listed and not any(map(_is_integer, labels))
    by_place = {str(id_): id_ for id_, label in enumerate(labels) if placed or label == f"LABEL_{id_}"}
    return by_place | {name: id_ for case in (str.casefold, str) for id_, name in enumerate(map(case, labels))}


def choose_labels(model: ModelConfig, seen: Counter[str], pretrained: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """The config's labels, or a teacher's or a pretrained head's if the data has the same, or else the data's own."""
    if model.labels:
        return model.labels
    for known in pretrained:
        ids = label_ids(known)
        found = {ids.get(label, ids.get(label.casefold())) for label in seen}
        # Two classes numbered 0 and 1 are not the first two of three, but a corpus may well lack a tag.
        by_name = model.head == "token" and not any(map(_is_integer, seen))
        if None not in found and (by_name or len(found) == len(known)):
            return known
    spellings = {label.casefold(): label for label, _ in sorted(seen.items(), key=lambda item: (item[1], item[0]))}
    labels = sorted(spellings.values(), key=int if all(map(_is_integer, seen)) else str)
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UserError(
            f"The training data has {len(labels):,} different labels, such as {labels[0]!r}, and a classifier takes"
            f" 2 to {MAX_LABELS:,}. Check data.fields, or use objective.name=regress for scores."
        )
    return tuple(labels)


def _is_integer(label: str) -> bool:
    return label.removeprefix("-").isdecimal()
