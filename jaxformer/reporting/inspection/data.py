"""`data check`: what a config would train on."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxformer.core.load import ConfigLike
from jaxformer.data.batches import TrainingBatches
from jaxformer.objectives.model import Features
from jaxformer.objectives.online import is_online
from jaxformer.objectives.task import Task
from jaxformer.training.corpus import Corpus
from jaxformer.training.held_out_sets import corpora_of_sets
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve

QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def check_data(config: ConfigLike, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Counts, lengths in tokens before any are cut, the labels' balance, and the first batch, decoded."""
    typed, opened = resolve(config, overrides)
    corpus = corpus_of(typed, opened)
    parts = {"train": corpus.train} | {part: [data] for part, data in corpus.held_out.items()}
    sets = {f"eval/{name}": each for name, each in corpora_of_sets(corpus).items() if each.held_out}
    parts |= {part: [each.held_out["eval"]] for part, each in sets.items()}
    lengths = {
        part: _quantiles(sum((data.lengths() for data in sources), Counter[int]())) for part, sources in parts.items()
    }
    rows = described(training_features(corpus, 0), corpus.task)
    counts = corpus.counts | {part: each.counts["eval"] for part, each in sets.items()}
    return counts | {
        "seq_len": typed.data.seq_len,
        "lengths": lengths,
        "warnings": corpus.warnings,
        "batch": rows,
        "online": is_online(typed),
    }


def training_features(corpus: Corpus, first_row: int) -> Features:
    config = corpus.task.config
    batches = TrainingBatches(corpus.train, corpus.weights, config.seed, config.train.batch_size)
    return config.objective.name.features(batches.at(first_row), corpus.task)


def described(features: Features, task: Task) -> list[dict[str, Any]]:
    """Each row as text, with how many of its places carry loss. An online run's are yet to be sampled."""
    rows = [{name: array[place] for name, array in features.items()} for place in range(task.config.train.batch_size)]
    return [
        task.config.objective.name.describe(row, task)
        | ({"weight": float(row["weights"].sum())} if "weights" in row and not is_online(task.config) else {})
        for row in rows
    ]


def _quantiles(counts: Counter[int]) -> dict[str, float]:
    lengths, weights = np.array(sorted(counts.items())).T
    values = np.quantile(lengths, list(QUANTILES.values()), weights=weights, method="inverted_cdf")
    return dict(zip(QUANTILES, values.tolist(), strict=True)) | {"mean": float(np.average(lengths, weights=weights))}
