"""Checks on what a user's loop or callbacks hand to a step: its state, its batch, and what the callbacks keep."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxformer.checkpoints.metrics import Metrics
from jaxformer.core.errors import UserError
from jaxformer.models.weights import Tree, by_path, map_by_path
from jaxformer.objectives.model import Features
from jaxformer.parallel import spanning
from jaxformer.training.callbacks import Callback, Step, add_metrics
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.step import TrainState


class Diverged(RuntimeError):
    """`Trainer.step` refused an update. `state` has the weights and the optimizer's state from before it."""

    def __init__(self, reason: str, state: TrainState) -> None:
        super().__init__(reason)
        self.state = state


class EditWatch:
    """Under an optimizer that averages, `params` is the average. An edit of it alone would not reach what trains."""

    def __init__(self, averages: bool) -> None:
        self._averages = averages
        self._seen: list[list[weakref.ref[Any]]] = [[], []]

    def check(self, state: TrainState) -> None:
        """Compares the state with the one from the call before."""
        if not self._averages:
            return
        leaves = [[x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for tree in state[:2]]
        same_params, same_optimizer = (
            [id(ref()) for ref in seen] == list(map(id, now)) for seen, now in zip(self._seen, leaves, strict=True)
        )
        if same_optimizer and not same_params:
            raise UserError(
                "This optimizer averages, so state.params is the average, and changing it alone would not change what"
                " is trained. Change the training weights in state.optimizer.params too."
            )
        self._seen = [list(map(weakref.ref, now)) for now in leaves]


class UserCallbacks(Callback):
    """Runs the callbacks of train.callbacks as one, and checks what they leave behind."""

    def __init__(self, trainer: Any, state: TrainState) -> None:
        self._callbacks, self._compiled, self._extra = trainer.callbacks, trainer.compiled, shapes_of_extra(state.extra)
        self._edits: EditWatch = trainer.edits

    def before_step(self, step: Step) -> None:
        self._edits.check(step.state)
        for callback in self._callbacks:
            callback.before_step(step)
        step.batch = _checked_batch(step.batch, self._compiled)
        self._check_state(step, step.number - 1)

    def after_step(self, step: Step) -> None:
        self._edits.check(step.state)
        if not step.divergence:
            for callback in self._callbacks:
                callback.after_step(step)
            self._check_state(step, step.number)

    def _check_state(self, step: Step, steps_taken: int) -> None:
        if int(live(step.state).step) != steps_taken:
            raise UserError(f"A callback changed state.step at step {step.number}. Only an update may count it up.")
        self._edits.check(step.state)
        step.state = _with_checked_extra(step.state, self._extra)


def live(state: TrainState) -> TrainState:
    """The state, unless a step has consumed it."""
    if not isinstance(state, TrainState):
        raise UserError(f"A state comes from trainer.init() or trainer.step(), but this is a {type(state).__name__}.")
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(state)):
        raise UserError(
            "This state was given to a step, which reuses its memory. Go on with the one that came back, as in"
            " `state, metrics = trainer.step(state)`. To keep a state, copy it first: jax.tree.map(jnp.copy, state)."
        )
    return state


def with_first_extra(trainer: Any, state: TrainState) -> TrainState:
    """The state with what each callback's `init` returns."""
    if not trainer.callbacks:
        return state
    extra: dict[str, Tree] = {}
    for callback in trainer.callbacks:
        kept = callback.init(trainer, state)
        if not isinstance(kept, Mapping) or extra.keys() & kept.keys():
            raise UserError(f"{callback.option_name}'s init must return a dict, with names that no other callback has.")
        extra |= kept

    def placed(path: str, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            on_mesh = isinstance(leaf.sharding, NamedSharding)
            return leaf if on_mesh else spanning.from_each_host(leaf, trainer.compiled.replicated)
        if isinstance(leaf, jax.Array) or np.asarray(leaf).dtype.kind not in "biuf" or not np.size(leaf):
            raise UserError(
                f"A callback keeps {path}, which no checkpoint can hold. Keep numbers and arrays that are not empty."
                " For random numbers, use step.seed."
            )
        return np.array(leaf)

    extra = map_by_path(placed, extra)
    return _with_checked_extra(state._replace(extra=extra), shapes_of_extra(extra))


def with_evaluation(metrics: Metrics, callback: Callback, trainer: Any, state: TrainState) -> Metrics:
    """Adds what the callback's `evaluate` returns. It gets a copy of `extra`, so eval.every changes no result."""
    added = callback.evaluate(trainer, state._replace(extra=jax.tree.map(copy.copy, state.extra)))
    if not isinstance(added, Mapping) or not all(str(name).startswith("eval/") for name in added):
        raise UserError(f'{callback.option_name}\'s evaluate must return a dict such as {{"eval/reward": 0.5}}.')
    return add_metrics(metrics, added)


def shapes_of_extra(extra: Tree) -> Tree:
    """A NumPy array stands for itself, so that it is restored as one."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) if isinstance(x, jax.Array) else x, extra
    )


def _with_checked_extra(state: TrainState, like: Tree) -> TrainState:
    """Each array gets the type and the place that a checkpoint would give it, so a resumed run computes the same."""
    if jax.tree.structure(state.extra) != jax.tree.structure(like):  # type: ignore[operator]
        raise UserError(
            f"The callbacks keep {list(by_path(state.extra))}, but their init returned {list(by_path(like))}."
            " Return everything from init, in the same containers, so that a checkpoint can restore it."
        )
    donated = {id(leaf) for leaf in jax.tree.leaves(state._replace(extra=None))}

    def checked(path: str, leaf: Any, expected: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        _check_array(f"The callbacks' {path}", leaf, expected, "init returned")
        if not isinstance(expected, jax.ShapeDtypeStruct):
            return spanning.whole(leaf).astype(expected.dtype, copy=False)
        # The next step consumes the weights, and with them any that a callback has kept without copying.
        leaf = jnp.copy(leaf) if id(leaf) in donated else leaf
        return jax.device_put(jax.lax.convert_element_type(leaf, expected.dtype), expected.sharding)

    return state._replace(extra=map_by_path(checked, state.extra, like))


def _checked_batch(batch: Any, compiled: CompiledSteps) -> Features:
    """A whole batch as the compiled step takes it. Each host keeps the rows that its devices hold."""
    expected, model = compiled.abstract_inputs[0], compiled.static.model
    if not isinstance(batch, Mapping) or batch.keys() != expected.keys():
        given = f"has {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise UserError(
            f"The batch {given}, but this run takes a dict of {', '.join(expected)}. Start from trainer.batch(0)."
            " To add a feature, return it from the objective's `features` too."
        )
    arrays = {name: spanning.whole(array) for name, array in batch.items()}
    for name, array in arrays.items():
        _check_array(f"The batch's {name}", array, expected[name], "this run's step takes")
        # JAX would read an id that is out of range as another, and say nothing.
        are_ids = name in ("inputs", "source") or (name == "targets" and model.head == "vocabulary")
        if are_ids and array.dtype.kind in "iu" and not 0 <= array.min() <= array.max() < (model.vocab_size or 0):
            raise UserError(
                f"The batch's {name} has ids from {array.min()} to {array.max()}, but the vocabulary has"
                f" {model.vocab_size}. Pad with id 0, and leave a target out by giving it the weight 0."
            )
    size = len(next(iter(arrays.values())))
    rows = spanning.own_rows(compiled.by_rows, size)
    local = {name: array[rows].astype(expected[name].dtype) for name, array in arrays.items()}
    return spanning.from_own_rows(local, compiled.by_rows, size)


def _check_array(name: str, array: Any, expected: Any, source: str) -> None:
    """Another width is converted. A float is never made an integer, nor a number a truth value."""

    def rank(dtype: Any) -> int:
        kinds: Any = (jnp.bool_, jnp.integer, jnp.floating, jnp.generic)
        return next(place for place, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))

    if array.shape != expected.shape or rank(array.dtype) > rank(expected.dtype):
        raise UserError(
            f"{name} is {array.dtype}{list(array.shape)}, but {source} {expected.dtype}{list(expected.shape)}."
            " Neither may change during a run."
        )
