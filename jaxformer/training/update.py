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
    """The optimizer's state under optim.average_decay, or if it has `eval_params`.

    The average takes the weights' place in `TrainState.params`, so whatever evaluates, saves or loads a run gets it.
    """

    inner: Tree
    params: Tree  # The weights that updates are added to.
    averaged_steps: Any = None  # In optim.average_decay's average, which a branch may have begun.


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
        if self.optimizer.averages:
            return Averaging(state, params)
        return Averaging(state, params, jnp.int32(0)) if self.static.averages else state

    def gradient_params(self, params: Tree, state: Tree) -> Tree:
        """The weights at which the gradient is taken."""
        return self.optimizer.gradient_params(state.params, params) if self.static.averages else params

    def apply(self, gradients: Tree, params: Tree, state: Tree, lr: Array, step: Array) -> tuple[Tree, Tree, Tree]:
        """The new weights, the new state, and the updates."""
        at = self.gradient_params(params, state)
        state, raw, count = state if self.static.averages else Averaging(state, params)
        updates, state = self.optimizer.build(lr).update(gradients, state, at)
        updates = map_by_path(lambda path, update, weight: self._scaled(path, update, weight, lr), updates, at)
        raw = optax.apply_updates(raw, updates)
        if not self.static.averages:
            return raw, state, updates
        if self.optimizer.averages:
            return self.optimizer.eval_params(raw, params, state, step + 1), Averaging(state, raw), updates
        return self._moving_average(raw, params, count + 1), Averaging(state, raw, count + 1), updates

    def _moving_average(self, params: Tree, previous: Tree, count: Array) -> Tree:
        decay = self.hyperparams["average_decay"]
        # 1 at the first step, so the random start is no part of the average.
        share = jnp.where(decay < 1, (1 - decay) / -jnp.expm1(count * jnp.log(decay)), 1 / count)
        return jax.tree.map(lambda new, old: old + share * (new - old), params, previous)

    def advance(self, running: Tree, statistics: dict[str, Any]) -> Tree:
        """Each `RunningState` after a step. One that observed nothing stays as it is."""
        infos: dict[str, Any] = self.static.layout.infos
        if lost := statistics.keys() - infos.keys():
            raise UserError(
                f"A RunningState observed statistics as {min(lost)}, which is not its path among the parameters. Call"
                " its module as a submodule, and not through `apply`."
            )
        return map_by_path(
            lambda path, x: infos[path].update(x, statistics[path]) if path in statistics else x, running
        )

    def _scaled(self, path: str, update: Array, weight: Array, lr: Array) -> Array:
        static, hyperparams, info = self.static, self.hyperparams, self.infos[path]
        if static.model.base_width:  # Before the decay, whose share of a weight should stay as it was tuned.
            update *= static.model.width_mult ** self.optimizer.width_power(path)
        if info.role != "vector" and not matches(path, static.no_decay):
            decayed = jnp.where(update * weight <= 0, weight, 0) if static.cautious_decay else weight
            update -= lr * hyperparams["weight_decay"] * decayed
        scales = zip(static.lr_patterns, hyperparams["lr_scales"], strict=True)
        factor: Any = math.prod(scale for pattern, scale in scales if matches(path, [pattern]))
        if static.layer_decay:
            factor *= hyperparams["layer_decay"] ** (static.layout.num_layers + 1 - info.depth)
        return factor * update


def _is_schedule_free(state: Any) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)
