"""Learning from a teacher's distributions, on top of any objective whose loss is a cross-entropy."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from jaxformer.core.settings import setting
from jaxformer.kernels.cross_entropy import divergence
from jaxformer.layers.scores import Scores, Term
from jaxformer.models.config import ModelConfig
from jaxformer.objectives.categorical import Categorical
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.objectives.class_weights import WEIGHTED
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.multi_token import MultiTokenPrediction
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import RunSections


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
        model = model.sharing_a_pass(features)
        student, teacher = (self.task.predict(each, features) for each in (model, model.frozen_models["teacher"]))
        adds_terms = type(self.task).__call__ is not Categorical.__call__
        scores = self.task(model, features) if adds_terms else self.task.score(student, features)
        if student.readout and teacher.readout:  # Either table may have spare rows beyond the tokenizer's.
            size = min(len(student.readout.table), len(teacher.readout.table))
            student, teacher = (
                each._replace(readout=each.readout and each.readout.first(size)) for each in (student, teacher)
            )
        kl = divergence(
            student.readout, student.hidden, (teacher.readout, teacher.hidden), features["weights"], self.temperature
        )
        loss = scores.losses["loss"]
        mixed = (1 - self.weight) * loss.sum + self.weight * self.temperature**2 * kl
        metrics = scores.metrics | {"teacher_divergence": Term(kl, loss.weight)}
        losses = scores.losses | {"loss": loss.following(mixed)}
        if WEIGHTED in losses:  # Then that term carries the task's gradient.
            losses[WEIGHTED] = losses[WEIGHTED].following((1 - self.weight) * losses[WEIGHTED].sum)
        return Scores(losses, metrics)


def as_trained(config: RunSections) -> Objective:
    """What the step calls: the config's objective, with its teacher and its multi-token prediction if it has them."""
    settings = config.objective
    objective = settings.name
    if settings.teacher and isinstance(objective, Categorical):
        objective = Distillation(objective, settings.teacher_weight, settings.teacher_temperature)
    if isinstance(settings.name, CausalLm) and settings.name.mtp_depth:
        return MultiTokenPrediction(settings.name, objective)
    return objective
