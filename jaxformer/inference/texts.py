"""Texts through a model with a head, framed as its objective frames them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxformer.data.records import Record
from jaxformer.inference.heads import head_outputs
from jaxformer.inference.model import LoadedModel
from jaxformer.objectives.framing import prompted
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import Task

ScoredWindow = tuple[dict[str, Any], np.ndarray]  # A row's arrays, and its logits.


def pooled_outputs(
    model: LoadedModel,
    framing: Task,
    texts: Sequence[tuple[str, str | None]],
    batch_size: int,
    prompt: str | None = None,
) -> tuple[np.ndarray, list[int]]:
    """The head's output for each text or pair, and the places of those that were cut.

    `prompt` is the text to put before each. None: an embedding model's default one.
    """
    examples = [prompted(framing, model.prompt_named(None) if prompt is None else prompt, *each) for each in texts]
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
