"""`data show`: a few training rows as the model will see them."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike
from jaxformer.objectives.model import Features
from jaxformer.objectives.online import is_online
from jaxformer.objectives.preferences import SIDES, Pairwise, of_side
from jaxformer.objectives.task import Task
from jaxformer.reporting.inspection.data import training_features
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve

MAX_ROWS = 1000


def show_data(config: ConfigLike, *, rows: int = 3, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The first rows of training as text, with the tokens that carry loss in [[brackets]]."""
    if not 1 <= rows <= MAX_ROWS:
        raise UserError(f"rows must be from 1 to {MAX_ROWS:,}, not {rows}.")
    typed, opened = resolve(config, overrides)
    corpus, size, shown = corpus_of(typed, opened), typed.train.batch_size, []
    for first in range(0, rows, size):
        features = training_features(corpus, first)
        for place in range(min(size, rows - first)):
            shown.append(_shown({name: x[place] for name, x in features.items()}, corpus.task))
    return {"rows": shown, "warnings": corpus.warnings, "online": is_online(typed)}


def _shown(row: Features, task: Task) -> dict[str, str]:
    objective = task.config.objective.name
    described = objective.describe(row, task)
    if isinstance(objective, Pairwise):
        return {side: _marked(of_side(side, row), task) or described[side] for side in SIDES}
    if text := _marked(row, task):
        return {name: x for name, x in described.items() if name not in ("inputs", "targets")} | {"text": text}
    return described


def _marked(row: Features, task: Task) -> str | None:
    """The row as one text, if its targets are its own next tokens. Packed documents get a line each."""
    if task.model.head != "vocabulary" or "source" in row or not row.keys() >= {"inputs", "targets", "weights"}:
        return None
    if row["weights"].ndim != 1 or not (counted := row["weights"] != 0).any():
        return None
    places = 1 + (row["places"][counted] if "places" in row else np.flatnonzero(counted))
    length = len(inputs := row["inputs"][row.get("padding_mask", slice(None))])
    ids = np.append(inputs, row["targets"][counted][places == length])
    if places.max() > length or not np.array_equal(ids[places], row["targets"][counted]):
        return None
    documents = row.get("segment_ids", np.zeros(length))[np.minimum(np.arange(len(ids)), length - 1)]
    is_scored, lines = np.isin(np.arange(len(ids)), places), []
    for _, document in groupby(range(len(ids)), documents.__getitem__):
        line = ""
        for scored, run in groupby(document, is_scored.__getitem__):
            text = (task.tokenizer.show_after if line else task.tokenizer.show)(ids[list(run)])
            line += f"[[{text}]]" if scored else text
        lines.append(line)
    return "\n".join(lines)
