"""Making some classes count for more in the loss, as PyTorch's `weight` and `pos_weight` do."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxformer.core.errors import UserError
from jaxformer.layers.scores import Term
from jaxformer.objectives.model import Features
from jaxformer.objectives.task import Task

WEIGHTED = "weighted_loss"  # The term that is trained on, while "loss" is only reported.
_MODES = ("none", "balanced")


def named_weights(entries: Sequence[str], field: str) -> dict[str, float]:
    """The weights that are given as NAME=WEIGHT."""
    if len(entries) == 1 and entries[0] in _MODES:
        return {}
    weights = {}
    for entry in entries:
        name, _, number = (part.strip() for part in entry.rpartition("="))
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not (name and 0 < weight < math.inf) or name in weights:
            raise UserError(
                f"{field} is none, balanced, or a weight above 0 for some labels, once each, as in spam=5,ham=0.5."
                f" It has {entry!r}."
            )
        weights[name] = weight
    return weights


def class_weights(entries: Sequence[str], field: str, task: Task) -> Float[np.ndarray, "places classes"]:
    """Under model.multi_label each label is a place with two classes, and its weight is that of the second."""
    weights, shares, several = np.ones(len(task.labels)), np.array(task.label_shares), task.config.model.multi_label
    if len(shares):  # `plan` reads no data, and needs only the shape.
        if tuple(entries) == ("balanced",):
            seen = (shares > 0) & (shares < 1)
            weights[seen] = 1 / shares[seen] - 1 if several else 1 / (shares[seen] * seen.sum())
        for name, weight in named_weights(entries, field).items():
            try:
                weights[task.label_id(name)] = weight
            except UserError:
                raise UserError(f"{field} names {name!r}, and the labels are: {', '.join(task.labels[:30])}.") from None
    return (np.stack([np.ones_like(weights), weights], -1) if several else weights[None]).astype(np.float32)


def weighted_loss(logits: Float[Array, "batch places classes"], features: Features, smoothing: float) -> Term:
    """CrossEntropyLoss divides by the targets' weights, and BCEWithLogitsLoss by their number."""
    targets, real = jax.nn.one_hot(features["targets"], logits.shape[-1]), features["weights"]
    weights = real[..., None] * features["class_weights"]
    nats = -(weights * optax.smooth_labels(targets, smoothing) * jax.nn.log_softmax(logits)).sum()
    return Term(nats, real.sum() if "graded" in features else (weights * targets).sum())
