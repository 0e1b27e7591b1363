"""Rules for `vmap`, which a stacked sweep puts around attention with other documents in each trial."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_batching.custom_vmap
def in_any_trial(flags: Array) -> Array:
    """The flags themselves. Under `vmap`, one array for all trials, which is true where any trial's is."""
    return flags


@in_any_trial.def_vmap
def _(trials: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_trial(flags.any(0)), False


def trials_as_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, one call with the rows of all trials. Every array, in and out, has the rows as its first axis."""
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(trials: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        def as_rows(x: Array, has_trials: bool) -> Array:
            return jax.lax.collapse(x if has_trials else jnp.broadcast_to(x, (trials, *x.shape)), 0, 2)

        results = mapped(*jax.tree.map(as_rows, list(arguments), batched))
        by_trial = jax.tree.map(lambda x: x.reshape(trials, -1, *x.shape[1:]), results)
        return by_trial, jax.tree.map(lambda _: True, results)

    return mapped
