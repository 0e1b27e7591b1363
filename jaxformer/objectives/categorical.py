"""Objectives whose loss is a cross-entropy. Any of them can learn from a teacher too."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.core.settings import setting
from jaxformer.data.task import Task
from jaxformer.kernels.cross_entropy import Readout, cross_entropy, divergence
from jaxformer.layers.scores import Scores, Term
from jaxformer.models.config import ModelConfig
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.objective import Objective
from jaxformer.training.config import Config

IMPOSSIBLE = -1e9  # A logit. With -inf, a teacher's divergence would be NaN.


class Prediction(NamedTuple):
    """Some distributions for each row."""

    hidden: Float[Array, "batch places width"]
    readout: Readout | None = None  # None: `hidden` holds the logits themselves.

    def logits(self) -> Float[Array, "batch places classes"]:
        return self.readout(self.hidden) if self.readout else self.hidden


class Categorical(Objective):
    """Its features hold "targets" and "weights", both of [batch, places]."""

    regularisers: ClassVar[tuple[str, ...]] = ("label_smoothing", "z_loss")

    def predict(self, model: Model, features: Features) -> Prediction:
        raise NotImplementedError

    def __call__(self, model: Model, features: Features) -> Scores:
        return self.score(self.predict(model, features), features)

    def score(self, prediction: Prediction, features: Features) -> Scores:
        targets: Int[Array, "batch places"] = features["targets"]
        extras = {name: getattr(self, name) for name in Categorical.regularisers if hasattr(self, name)}
        total, sums = cross_entropy(prediction.readout, prediction.hidden, targets, features["weights"], **extras)
        count = features["weights"].sum()
        losses = {name: Term(getattr(sums, name), count) for name in extras}
        # Over a whole language model's logits, finding the largest would slow the step for a number of little use.
        metrics = {} if self.lookahead else {"accuracy": Term(sums.correct, count)}
        return Scores({"loss": Term(sums.nats, count).following(total)} | losses, metrics)


class OverVocabulary(Categorical):
    """It predicts tokens: at every place of a row, or at those that the feature "places" lists."""

    def predict(self, model: Model, features: Features) -> Prediction:
        output = model.read(features)
        if "places" not in features:
            return Prediction(output.hidden, output.readout)
        return Prediction(jnp.take_along_axis(output.hidden, features["places"][..., None], axis=1), output.readout)

    def describe(self, row: Features, task: Task) -> dict[str, str]:
        places = row.get("places", range(len(row["targets"])))
        counted = [
            (int(place), id_)
            for place, id_, weight in zip(places, row["targets"], row["weights"], strict=True)
            if weight
        ]
        runs = itertools.groupby(enumerate(counted), lambda item: item[1][0] - item[0])
        texts = [task.tokenizer.show([id_ for _, (_, id_) in run]) for _, run in runs]
        return super().describe(row, task) | {"targets": " ".join(f"[[{text}]]" for text in texts)}


@dataclass(frozen=True)
class Distillation(Objective):
    """(1 - weight) x the task's loss + weight x temperature^2 x KL(teacher || student). "loss" reports the first."""

    task: Categorical
    weight: float = setting(0.5, traced=True)
    temperature: float = setting(1.0, traced=True)

    def extra_head(self, config: ModelConfig) -> nn.Module | None:
        return self.task.extra_head(config)

    def extra_head_inputs(self, config: ModelConfig) -> tuple[Any, ...]:
        return self.task.extra_head_inputs(config)

    def __call__(self, model: Model, features: Features) -> Scores:
        ours, theirs = (self.task.predict(each, features) for each in (model, model.others["teacher"]))
        scores = self.task.score(ours, features)
        if ours.readout and theirs.readout:  # Either table may have spare rows beyond the tokenizer's.
            size = min(len(ours.readout.table), len(theirs.readout.table))
            ours, theirs = (each._replace(readout=each.readout and each.readout.first(size)) for each in (ours, theirs))
        apart = divergence(
            ours.readout, ours.hidden, (theirs.readout, theirs.hidden), features["weights"], self.temperature
        )
        loss = scores.losses["loss"]
        mixed = (1 - self.weight) * loss.sum + self.weight * self.temperature**2 * apart
        metrics = scores.metrics | {"teacher_divergence": Term(apart, loss.weight)}
        return Scores(scores.losses | {"loss": loss.following(mixed)}, metrics)


def as_trained(config: Config) -> Objective:
    """What the step calls: the config's objective, with its teacher if it has one."""
    settings = config.objective
    if settings.teacher and isinstance(settings.name, Categorical):
        return Distillation(settings.name, settings.teacher_weight, settings.teacher_temperature)
    return settings.name
