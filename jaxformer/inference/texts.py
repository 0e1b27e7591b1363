"""Texts through a model with a head, framed as its objective frames them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxformer.data.config import DataConfig
from jaxformer.data.records import Record
from jaxformer.inference.heads import head_outputs
from jaxformer.inference.model import LoadedModel
from jaxformer.models.config import ModelConfig
from jaxformer.objectives.framing import framed
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import Task

ScoredWindow = tuple[dict[str, Any], np.ndarray]  # A row's arrays, and its logits.


@dataclass(frozen=True)
class _Framing:
    """The sections that an objective reads to make rows."""

    data: DataConfig
    model: ModelConfig
    objective: Any = None


def framing_of(model: LoadedModel, max_tokens: int | None = None) -> Task:
    """What an objective needs to make this model's rows, of its usual length unless `max_tokens` says otherwise."""
    return Task(_Framing(DataConfig(seq_len=max_tokens or model.usual_tokens), model.config), model.text, model.labels)


def pooled_outputs(
    model: LoadedModel, framing: Task, texts: Sequence[tuple[str, str | None]], batch_size: int
) -> tuple[np.ndarray, list[int]]:
    """The head's output for each text or pair, and the places of those that were cut."""
    examples = [framed(framing, *each) for each in texts]
    outputs = np.array(head_outputs(model, [example.arrays for example in examples], batch_size), np.float64)
    return outputs, [place for place, example in enumerate(examples) if example.cut]


def window_outputs(
    model: LoadedModel, framing: Task, objective: Objective, records: Sequence[Record], batch_size: int
) -> tuple[list[list[ScoredWindow]], list[int]]:
    """For each record, its rows as training makes them. And the places of those that were cut."""
    each = [list(objective.examples(record, framing)) for record in records]
    logits = iter(head_outputs(model, [example.arrays for rows in each for example in rows], batch_size))
    cut = [place for place, rows in enumerate(each) if any(example.cut for example in rows)]
    return [[(example.arrays, next(logits)) for example in rows] for rows in each], cut


def best_span(arrays: dict[str, Any], logits: np.ndarray, longest: int) -> tuple[float, int, int]:
    """The best answer span's score, and its first and last token within the whole context."""
    starts, ends = logits[slice(*arrays["window"])].T
    extra = np.arange(len(ends)) - np.arange(len(starts))[:, None]
    scores = np.where((extra >= 0) & (extra < longest), starts[:, None] + ends, -np.inf)
    first, last = divmod(int(scores.argmax()), len(ends))
    return scores[first, last], arrays["skipped"] + first, arrays["skipped"] + last
