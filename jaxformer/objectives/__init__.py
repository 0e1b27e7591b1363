"""Objectives: from rows or records to features, and from a model's output to named loss terms."""

from jaxformer.layers.scores import Scores, Term
from jaxformer.objectives import (  # noqa: F401 (they register themselves)
    causal_lm,
    corruption,
    embeddings,
    images,
    masked_lm,
    preferences,
    sentence_order,
    seq2seq,
    sequences,
    sft,
    span_qa,
    speech,
    tagging,
)
from jaxformer.objectives.categorical import Categorical, Prediction
from jaxformer.objectives.objective import Model, Objective

__all__ = ["Categorical", "Model", "Objective", "Prediction", "Scores", "Term"]
