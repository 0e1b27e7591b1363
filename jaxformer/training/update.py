"""From gradients to new weights: the optimizer, and around it what means the same under every optimizer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.core.settings import join_traced
from jaxformer.models.weights import Tree, map_by_path, matches, nested
from jaxformer.training.static_config import Hyperparams, StaticConfig


class Averaging(NamedTuple):
    """The state of an optimizer that has `eval_params`.

    Those take the place of the weights in `TrainState.params`, so whatever evaluates, saves or loads a run gets them.
    """

    inner: Tree
    params: Tree  # The weights that updates are added to.


class UpdateRule:
    """The optimizer's update, then muP, weight decay, optim.lr_scales and layer decay, then any averaging."""

    def __init__(self, static: StaticConfig, hyperparams: Hyperparams) -> None:
        self.static, self.hyperparams = static, hyperparams
        self.infos = {path: info for path, info in static.layout.infos.items() if path in static.layout.trained}
        self.optimizer = join_traced(static.optimizer, hyperparams["optimizer"]).for_params(nested(self.infos))

    def init(self, params: Tree) -> Tree:
        state = self.optimizer.build(jnp.zeros(())).init(params)
        if any(map(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free))):
            raise UserError(
                f"optim.name={self.optimizer.option_name} builds optax.contrib.schedule_free, whose averaged weights"
                " would be neither evaluated nor decayed. Use eval_params, as docs/optimizers.md does."
            )
        return Averaging(state, params) if self.optimizer.averages else state

    def gradient_params(self, params: Tree, state: Tree) -> Tree:
        """The weights at which the gradient is taken."""
        return self.optimizer.gradient_params(state.params, params) if self.optimizer.averages else params

    def apply(self, gradients: Tree, params: Tree, state: Tree, lr: Array, step: Array) -> tuple[Tree, Tree, Tree]:
        """The new weights, the new state, and the updates."""
        at = self.gradient_params(params, state)
        state, raw = state if self.optimizer.averages else (state, params)
        updates, state = self.optimizer.build(lr).update(gradients, state, at)
        updates = map_by_path(lambda path, update, weight: self._scaled(path, update, weight, lr), updates, at)
        raw = optax.apply_updates(raw, updates)
        if not self.optimizer.averages:
            return raw, state, updates
        return self.optimizer.eval_params(raw, params, state, step + 1), Averaging(state, raw), updates

    def _scaled(self, path: str, update: Array, weight: Array, lr: Array) -> Array:
        static, hyperparams, info = self.static, self.hyperparams, self.infos[path]
        if static.model.base_width:  # Before the decay, whose share of a weight should stay as it was tuned.
            update *= static.model.width_mult ** self.optimizer.width_power(path)
        if info.role != "vector" and not matches(path, static.no_decay):
            update -= lr * hyperparams["weight_decay"] * weight
        scales = zip(static.lr_patterns, hyperparams["lr_scales"], strict=True)
        factor: Any = math.prod(scale for pattern, scale in scales if matches(path, [pattern]))
        if static.layer_decay:
            factor *= hyperparams["layer_decay"] ** (static.layout.num_layers + 1 - info.depth)
        return factor * update


def _is_schedule_free(state: Any) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)
