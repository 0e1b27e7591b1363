"""A config in two halves: the static part that is compiled in, and the hyperparameters that the compiled step takes."""

import dataclasses
import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxformer.adaptation.config import AdaptConfig
from jaxformer.adaptation.layout import Layout, freezes
from jaxformer.core.settings import split_traced
from jaxformer.models.checks import with_verified_bias
from jaxformer.models.config import ModelConfig
from jaxformer.models.precision import resolved
from jaxformer.objectives.distillation import as_trained
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import Task
from jaxformer.parallel.target import Target
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.config import Config
from jaxformer.training.frozen_models import other_model
from jaxformer.training.optimizers import Optimizer

Hyperparams = dict[str, Any]  # The numbers, and under "base_params" and "frozen_models" the unchanging weights.


class KeyStream(enum.IntEnum):
    """The independent random streams of a run's seed."""

    INIT, DROPOUT, ADAPTATION, EXTRA_HEAD = range(4)


def key_of(hyperparams: Hyperparams, stream: KeyStream) -> jax.Array:
    return jax.random.fold_in(jax.random.key(hyperparams["seed"]), int(stream))


@dataclass(frozen=True)
class StaticConfig:
    """Trials in which this is equal share their executables."""

    model: ModelConfig
    adapt: AdaptConfig
    supplied: frozenset[tuple[str, tuple[int, ...]]]  # The pretrained model's shapes, if any weight is frozen.
    frozen_models: tuple[tuple[str, ModelConfig], ...]  # Those that the objective consults, such as a teacher.
    objective: Objective
    optimizer: Optimizer
    microbatches: int
    no_decay: tuple[str, ...]
    lr_patterns: tuple[str, ...]
    layer_decay: bool
    cautious_decay: bool
    averages: bool
    layer_norms: bool
    attention_logits: bool
    expert_load: bool
    deterministic: bool
    user_source: tuple[tuple[str, str], ...]  # An option's class may stay while a global that it reads changes.

    @cached_property
    def layout(self) -> Layout:
        extra_head = extra_head_of(self.objective, resolved(self.model))
        return Layout.of(self.model, self.adapt, dict(self.supplied), extra_head)

    def on(self, device: Target) -> "StaticConfig":
        """This config with the precision that "auto" means on the device."""
        model = resolved(self.model, device)
        frozen = tuple((name, resolved(other, device)) for name, other in self.frozen_models)
        optimizer = self.optimizer.for_dtype(model.dtype)
        settled = dataclasses.replace(self, model=model, frozen_models=frozen, optimizer=optimizer)
        return self if settled == self else settled  # Its layout takes a trace to work out.


def extra_head_of(objective: Objective, model: ModelConfig) -> tuple[nn.Module, tuple[Any, ...]] | None:
    """The module that the objective owns, if any, with the arguments to initialise it on."""
    module = objective.extra_head(model)
    return None if module is None else (module, objective.extra_head_inputs(model))


def separate(task: Task, opened: OpenedModels, borrows: bool = True) -> tuple[StaticConfig, Hyperparams]:
    """Unless it `borrows`, the pretrained weights are not looked at, and the frozen ones are part of the state."""
    config = task.config
    method = split_traced(config.adapt.method)[0]
    supplied = (
        opened.base.offers(task.model.head, task.labels) if opened.base and borrows and freezes(config.adapt) else {}
    )
    objective, optimizer = split_traced(as_trained(config))[0], split_traced(config.optim.name)[0]
    # Of the dropout rate, only whether it is zero is static.
    model = dataclasses.replace(
        with_verified_bias(task.model), pretrained=None, dropout=float(config.model.dropout > 0)
    )
    frozen = {name: other_model(name, other, task, other is opened.base) for name, other in opened.frozen.items()}
    static = StaticConfig(
        model,
        dataclasses.replace(config.adapt, method=method),
        frozenset(supplied.items()),
        tuple((name, with_verified_bias(other)) for name, other in frozen.items()),
        objective,
        optimizer,
        config.train.microbatches,
        config.optim.no_decay,
        tuple(pattern for pattern, _ in config.optim.scales),
        config.optim.layer_decay != 1,
        config.optim.cautious_decay,
        config.optim.averages,
        config.log.layer_norms,
        config.log.attention_logits,
        config.log.expert_load,
        config.train.deterministic,
        config.user_source,
    )
    return static, hyperparams_of(config)


def hyperparams_of(config: Config) -> Hyperparams:
    hyperparams = {
        "objective": split_traced(as_trained(config))[1],
        "optimizer": split_traced(config.optim.name)[1],
        "method": split_traced(config.adapt.method)[1],
        "lr_scales": [factor for _, factor in config.optim.scales],
        "layer_decay": config.optim.layer_decay,
        "dropout": config.model.dropout,
        "weight_decay": config.optim.weight_decay,
        "average_decay": config.optim.average_decay,
        "clip_norm": config.optim.clip_norm or math.inf,
        "max_loss": config.train.max_loss or math.inf,
    }
    return jax.tree.map(np.float32, hyperparams) | {"seed": np.uint32(config.seed)}
